"""`Accelerator.save_state` and `load_state`, with a zeroshard checkpoint for each unit.

The users' hooks, the schedulers and the random states go the stock way.
"""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import torch

from .. import _hosting, _lone_calls
from .._checkpoints import load_weights
from .._error import Error
from .._hosting import Unit
from .._patches import Call, Patch, require
from ._host import Host

FOLDER = "zeroshard"


def _units(accelerator: Any) -> dict[str, Unit]:
    """By the names of their folders."""
    found = (unit for model in require(accelerator, "_models") for unit in _hosting.units_of(model))
    return {
        f"{FOLDER}_{index}" if index else FOLDER: unit
        for index, unit in enumerate(dict.fromkeys(found))
    }


def _local_optimizers(optimizers: list[Any]) -> list[Any]:
    return [each for each in optimizers if getattr(each.optimizer, "unit", None) is None]


def _module() -> Any:
    return importlib.import_module("accelerate.accelerator")


def save(call: Call, host: Host) -> Any:
    accelerator = call["self"]
    bare = [each for each in accelerator._models if not _hosting.units_of(each)]

    def write(inner: Call) -> Any:
        folder = Path(inner["output_dir"]).absolute()
        for name, unit in _units(accelerator).items():
            _lone_calls.on_all_ranks(unit.name, "save", str(folder / name))
        # A model with no optimizer and no unit is rare, and is saved whole.
        for index, model in enumerate(bare if accelerator.is_main_process else ()):
            torch.save(model.state_dict(), folder / f"{FOLDER}_model_{index}.pt")
        return inner.run(model_states=[], optimizers=_local_optimizers(inner["optimizers"]))

    arguments = ["output_dir", "model_states", "optimizers"]
    with Patch(_module(), "save_accelerator_state", arguments, write).in_this_thread():
        return call.run()


def _load_stock_files(inner: Call, folder: Path) -> Any:
    """A folder that DDP has written."""
    for index, model in enumerate(inner["models"]):
        ending = f"_{index}" if index else ""
        files = (folder / f"model{ending}.safetensors", folder / f"pytorch_model{ending}.bin")
        if not any(each.exists() for each in files):
            raise Error(
                f"{folder} has neither `{FOLDER}` nor {files[0].name}. Give a folder that "
                "save_state has written under zeroshard or DDP."
            )
        load_weights(model, next(each for each in files if each.exists()))
    return inner.run(models=[])


def load(call: Call, host: Host) -> Any:
    accelerator = call["self"]
    bare = [each for each in accelerator._models if not _hosting.units_of(each)]

    def read(inner: Call) -> Any:
        folder = Path(inner["input_dir"])
        if not any(folder.glob(f"{FOLDER}*")):
            return _load_stock_files(inner, folder)
        for name, unit in _units(accelerator).items():
            unit.sharded.load_checkpoint(folder / name)
        for index, model in enumerate(bare):
            load_weights(model, folder / f"{FOLDER}_model_{index}.pt")
        return inner.run(models=[], optimizers=_local_optimizers(inner["optimizers"]))

    arguments = ["input_dir", "models", "optimizers"]
    with Patch(_module(), "load_accelerator_state", arguments, read).in_this_thread():
        return call.run()
