"""Writes and reads Hugging Face folders for a sharded model."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from .._checkpoints import load_weights, save_weights
from .._config import StrPath
from .._error import Error
from .._job import Mesh, rank
from .._lora import load_lora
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


def _source_of(model: Any) -> str:
    """The folder that the model was loaded from, or "" if there is none."""
    name = model.config.name_or_path
    if not name or Path(name).is_dir():
        return str(name)
    if folder := getattr(model, "_zeroshard_folder", ""):
        return folder if Path(folder).is_dir() else ""
    try:
        found = try_to_load_from_cache(name, "config.json")
    except ValueError:  # The name is that of a folder that has been deleted.
        return ""
    return str(Path(found).parent) if isinstance(found, str) else ""


def _save_adapters(model: Any, folder: StrPath) -> None:
    from peft import get_peft_model_state_dict

    adapters = [get_peft_model_state_dict(model, adapter_name=name) for name in model.peft_config]
    with GatheredParameters(tensor for state in adapters for tensor in state.values()):
        on_rank_0(lambda: model.save_pretrained(str(folder), state_dict=model.state_dict()))


def save_pretrained(
    model: nn.Module, folder: StrPath, *, dtype: torch.dtype | None = None, merge: bool = False
) -> None:
    """Collective. Writes a folder that `from_pretrained` opens, without gathering the model.

    The folder gets the tokenizer and the chat template of the folder that the model came from. For
    a model with adapters, it holds the adapters alone. All ranks must see the same file system.

    Args:
        model: A model of transformers or PEFT, which may be sharded and may belong to an engine.
        folder: The folder to write into.
        dtype: The dtype of a whole model's weights in the files. The default is the model's.
        merge: Whether the adapters of `add_lora` are added to their weights, so that the folder
            holds the whole model.
    """
    model = getattr(model, "_orig_mod", model)
    if _has_adapters(model):
        if merge:
            raise Error(
                "only the adapters of zs.add_lora can be merged here. "
                "Save PEFT's adapters, and give their folder to zs.load_lora."
            )
        _save_adapters(model, folder)
        return
    has_own_adapters = any(name.endswith(".lora_A.weight") for name, _ in model.named_parameters())
    dtype = dtype or (
        torch.float32 if has_own_adapters and not merge else next(model.parameters()).dtype
    )
    config = copy.deepcopy(getattr(model, "config", None))
    if config is None or not hasattr(config, "to_json_string"):
        on_rank_0(lambda: Path(folder).mkdir(parents=True, exist_ok=True))
        save_weights(model, Path(folder, "model.safetensors"), dtype=dtype, merge=merge)
        return
    config.dtype, config.architectures = dtype, [type(model).__name__]
    save_weights(
        model, folder, config.to_json_string(), dtype=dtype, merge=merge, base=_source_of(model)
    )
    if getattr(model, "generation_config", None) is not None:
        on_rank_0(lambda: model.generation_config.save_pretrained(folder))


def load_saved(model: Any, folder: Path) -> None:
    """Collective. Reads what `save_pretrained` has written."""
    if not _has_adapters(model):
        (load_lora if (folder / "adapter_config.json").exists() else load_weights)(model, folder)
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
