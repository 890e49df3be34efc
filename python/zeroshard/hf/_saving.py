"""Writes and reads Hugging Face folders for a sharded model."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._checkpoints import load_weights, save_weights
from .._config import StrPath
from .._error import Error
from .._job import Mesh, rank
from .._parameters import GatheredParameters


def on_rank_0(write: Callable[[], object]) -> None:
    """Collective. Returns when the files are there, and fails on every rank if rank 0 fails."""
    try:
        if rank() == 0:
            write()
    except Exception:
        Mesh().any(True)
        raise
    if Mesh().any(False):
        raise Error("rank 0 could not write its files. See the error that rank 0 has raised.")


def _has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def _save_adapters(model: Any, folder: StrPath) -> None:
    from peft import get_peft_model_state_dict

    adapters = [get_peft_model_state_dict(model, adapter_name=name) for name in model.peft_config]
    with GatheredParameters(tensor for state in adapters for tensor in state.values()):
        on_rank_0(lambda: model.save_pretrained(str(folder), state_dict=model.state_dict()))


def save_pretrained(model: nn.Module, folder: StrPath, *, dtype: torch.dtype | None = None) -> None:
    """Collective. Writes a folder that `from_pretrained` opens, without gathering the model.

    For a model with PEFT's adapters, the folder holds the adapters alone. All ranks must see the
    same file system.

    Args:
        model: A model of transformers or PEFT, which may be sharded and may belong to an engine.
        folder: The folder to write into.
        dtype: The dtype of a whole model's weights in the files. The default is the model's.
    """
    model = getattr(model, "_orig_mod", model)
    if _has_adapters(model):
        _save_adapters(model, folder)
        return
    dtype = dtype or next(model.parameters()).dtype
    config = copy.deepcopy(getattr(model, "config", None))
    if config is None or not hasattr(config, "to_json_string"):
        on_rank_0(lambda: Path(folder).mkdir(parents=True, exist_ok=True))
        save_weights(model, Path(folder, "model.safetensors"), dtype=dtype)
        return
    config.dtype, config.architectures = dtype, [type(model).__name__]
    save_weights(model, folder, config.to_json_string(), dtype=dtype)
    if getattr(model, "generation_config", None) is not None:
        on_rank_0(lambda: model.generation_config.save_pretrained(folder))


def load_saved(model: Any, folder: Path) -> None:
    """Collective. Reads what `save_pretrained` has written."""
    if not _has_adapters(model):
        load_weights(model, folder)
        return
    # The file's names lack the name of the adapter.
    inserted = re.compile(rf"(\.modules_to_save)?\.{re.escape(model.active_adapters[0])}(?=\.|$)")
    names = {inserted.sub("", name): name for name in model.state_dict()}
    load_weights(
        model,
        folder / "adapter_model.safetensors",
        allow_missing=True,
        allow_unexpected=False,
        rename=lambda name: names.get(name, name),
    )
