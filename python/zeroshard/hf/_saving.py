"""Writes and reads Hugging Face folders for a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _C, _names, _stock, _twin
from .._checkpoints import load_weights
from .._config import StrPath
from .._error import Error
from .._job import Mesh, enter_library, rank
from .._lora import load_lora
from .._model import view_of
from .._parameters import GatheredParameters
from .._publishing import Publisher
from .._saving import save_folder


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


def publish(publisher: Publisher, folder: StrPath, *, merge: bool = False) -> None:
    """Collective, even for a model that is not sharded."""
    enter_library()
    if _C.is_plain(view_of(publisher.model)):
        on_rank_0(lambda: save_folder(publisher, folder, merge=merge))
    else:
        save_folder(publisher, folder, merge=merge)


def save_pretrained(
    model: nn.Module, folder: StrPath, *, dtype: torch.dtype | None = None, merge: bool = False
) -> None:
    """Collective. Writes what the model's own `save_pretrained` would, without gathering it.

    Unless the folder has a tokenizer, it also gets the one that the model came with. For a model
    with adapters, it holds the adapters alone.

    Args:
        model: A model of transformers, PEFT or diffusers, which may be sharded and may belong to
            an engine. Of any other module, the state dict is written.
        folder: The folder that rank 0 writes into.
        dtype: The dtype of a whole model's weights, except those that it pins to fp32. By default
            each tensor has the dtype that it had before any engine.
        merge: Whether the adapters are added to their weights, so that the folder holds the whole
            model.
    """
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise Error(f"cannot save weights as {dtype!r}. Give a dtype such as torch.bfloat16.")
    publish(Publisher(model, dtype=dtype, output=Path(folder)), folder, merge=merge)


def _load_peft_adapters(model: Any, folder: Path) -> None:
    import peft

    for name in model.peft_config:
        # PEFT keeps every other adapter than "default" in a subfolder. transformers saves only the
        # active one.
        is_wrapped = _stock.is_peft_model(model)
        if not is_wrapped and name not in model.active_adapters():
            continue
        place = folder / name if is_wrapped and name != "default" else folder
        if not (place / "adapter_config.json").exists():
            raise Error(f"{folder} has no adapter {name!r}. Resume with the adapters that it has.")
        state = peft.load_peft_weights(str(place), device="cpu")
        if not is_wrapped:
            state = {key.removeprefix("base_model.model."): each for key, each in state.items()}
        # A trial on the twin shows which parameters PEFT will write to.
        with torch.no_grad():
            twin = _twin.twin_of(model)
            before = [each.now().node for each in twin.parameters()]
            peft.set_peft_model_state_dict(twin, dict(state), name)
        pairs = zip(twin.parameters(), before, strict=True)
        written = {node.name for each, node in pairs if each.now().node is not node}
        chosen = [each for key, each in _names.parameters(model) if key in written]
        with GatheredParameters(chosen, source_rank=0):
            peft.set_peft_model_state_dict(model, state, name)


def load_saved(model: Any, folder: Path) -> None:
    """Collective. Reads what `save_pretrained` has written."""
    if not (folder / "model.safetensors").exists() and hasattr(model, "peft_config"):
        _load_peft_adapters(_names.unwrapped(model), folder)
    elif (folder / "adapter_config.json").exists():
        load_lora(model, folder)
    else:
        load_weights(model, folder)
