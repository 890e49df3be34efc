"""Saving, loading and consolidating without an engine."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import _C, _stock, _user_state
from ._config import StrPath, to_json
from ._job import enter_library
from ._model import view_of
from ._publishing import Publisher

# A long call passes this the number of bytes that are done, and the total number of bytes.
Progress = Callable[[int, int], object]
# The text of a Hugging Face config.json, or its contents.
ModelConfig = str | Mapping[str, Any]


@dataclass(frozen=True)
class LoadReport:
    """The tensors that `load_weights` did not load.

    Attributes:
        missing: The module's tensors that the source lacks.
        unexpected: The source's tensors that the module lacks.
        mismatched: The tensors whose shapes differ.
    """

    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]


@dataclass(frozen=True)
class LoadedCheckpoint:
    """Describes the checkpoint that `Engine.load_checkpoint` loaded.

    Attributes:
        path: The checkpoint's own folder.
        steps: The value of `Engine.steps()` at the save.
        user_state: What was saved as `user_state`.
    """

    path: Path
    steps: int
    user_state: Any


@contextlib.contextmanager
def integers_of_any_size() -> Iterator[None]:
    """Python limits the digits of an integer that is converted to or from text."""
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        yield
    finally:
        sys.set_int_max_str_digits(limit)


def _config_text(config: ModelConfig) -> str:
    return config if isinstance(config, str) else to_json(dict(config), "model_config")


def save_options(
    tag: str,
    user_state: Any,
    model_config: ModelConfig,
    keep_last: int | None,
    asynchronous: bool,
    permanent: bool,
) -> _C.SaveOptions:
    with integers_of_any_size():
        state = _user_state.encode(user_state)
    return _C.SaveOptions(
        tag, state, _config_text(model_config), keep_last, asynchronous, permanent
    )


def load_weights(
    module: nn.Module,
    source: StrPath,
    *,
    allow_missing: bool = False,
    allow_unexpected: bool = True,
    allow_mismatched: bool = False,
    rename: Callable[[str], str] | None = None,
    tag: str = "",
    progress: Progress | None = None,
    lazy: bool = False,
) -> LoadReport:
    """Loads weights and buffers. Collective if the module is sharded.

    Each rank reads only the data of its own shards.

    Args:
        module: The module to fill.
        source: A zeroshard or DeepSpeed checkpoint, a Hugging Face folder, the name of a model in
            the local Hugging Face cache, a safetensors file or a `torch.save` file.
        allow_missing: Whether a tensor that the source lacks may keep its values.
        allow_unexpected: Whether a tensor that the module lacks may be skipped.
        allow_mismatched: Whether a tensor of another shape may keep its values.
        rename: Maps a name in the source to the name in the module, or to "" to skip the tensor.
        tag: Selects one checkpoint of a folder. The default is the latest.
        progress: Is called with the bytes done so far and the total.
        lazy: Whether a sharded parameter is read only when its values are first needed. The files
            must not change until then.
    """
    enter_library()
    options = _C.LoadWeightsOptions(
        allow_missing, allow_unexpected, allow_mismatched, rename, tag, progress, lazy
    )
    report = _C.load_weights(view_of(module), source, options)
    return LoadReport(report.missing, report.unexpected, report.mismatched)


def full_tensors(
    module: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    merge: bool = False,
    bucket_bytes: int = 64 << 20,
    device: torch.device | str | None = None,
    rank0_only: bool = False,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the name and a whole copy of each weight and buffer. Collective if it is sharded.

    The tensors are gathered a bucket at a time, so the model is never whole unless you keep them
    all. A model of transformers, PEFT or diffusers gives the tensors that its `save_pretrained`
    would write, under those names. Do not train or load the module during the loop.

    Args:
        module: Any module.
        dtype: The dtype of the floating-point tensors, except those that the model pins to fp32.
            By default each has the dtype that it had before any engine.
        merge: Whether adapters are added to their weights, and do not appear themselves.
        bucket_bytes: How much is gathered at once. A larger tensor is gathered alone.
        device: The device of the tensors. The default is that of the shards.
        rank0_only: Whether the other ranks get no tensors. They must still run the loop.
    """
    enter_library()
    place = None if device is None else torch.device(device)
    options = _C.FullTensorOptions(dtype, merge, bucket_bytes, place, rank0_only)
    is_published = _stock.saves_itself(module) or (merge and _stock.has_peft_adapters(module))
    publisher = Publisher(module, inherits_tokenizer=False, with_own_adapters=True)
    view = view_of(module, publisher if is_published else None)
    return iter(_C.full_tensors(view, options, "").next, None)


def save_weights(
    module: nn.Module,
    output: StrPath,
    model_config: ModelConfig = "",
    *,
    dtype: torch.dtype | None = None,
    nested: bool = False,
    max_file_bytes: int | None = None,
    progress: Progress | None = None,
    merge: bool = False,
    base: StrPath = "",
    source_dtype: bool = False,
) -> None:
    """Writes the module's weights and buffers whole. Collective if the module is sharded.

    The formats and options are those of `consolidate`. In a Hugging Face folder, `model_config`
    becomes config.json. Rank 0 writes the files, a bucket of tensors at a time.
    """
    enter_library()
    options = _C.ConsolidateOptions(
        "", dtype, nested, max_file_bytes, progress, merge, base, source_dtype
    )
    publisher = Publisher(module, output=Path(output)) if _stock.saves_itself(module) else None
    _C.save_weights(view_of(module, publisher), output, _config_text(model_config), options)


def save_checkpoint(
    module: nn.Module,
    folder: StrPath,
    *,
    tag: str = "",
    user_state: Any = None,
    model_config: ModelConfig = "",
    keep_last: int | None = None,
    permanent: bool = False,
) -> Path:
    """Collective. Like `Engine.save_checkpoint`, but saves only the weights and buffers."""
    enter_library()
    options = save_options(tag, user_state, model_config, keep_last, False, permanent)
    return _C.save_checkpoint(view_of(module), folder, options)


def consolidate(
    checkpoint: StrPath,
    output: StrPath,
    *,
    tag: str = "",
    dtype: torch.dtype | None = None,
    nested: bool = False,
    max_file_bytes: int | None = None,
    progress: Progress | None = None,
    merge: bool = False,
    base: StrPath = "",
    source_dtype: bool = False,
) -> None:
    """Not collective. Merges a checkpoint's shards into full weights, piece by piece.

    Args:
        checkpoint: A zeroshard or DeepSpeed checkpoint, or a folder of them.
        output: A `.safetensors` file, a `torch.save` file (`.pt`, `.pth`, `.bin` or `.ckpt`) or,
            under any other name, a Hugging Face folder.
        tag: Selects one checkpoint of a folder. The default is the latest.
        dtype: The dtype in which floating-point tensors are written, except those that the model
            pins to fp32. The default is fp32. But the folder of a model from transformers, PEFT or
            diffusers has the dtypes that its `save_pretrained` would write.
        nested: Whether a `.pt` file holds the weights under "state_dict", as Lightning's does.
        max_file_bytes: The most bytes of tensors in one file of a Hugging Face folder. The default
            is 5 GB, or the limit of the model's `save_pretrained`.
        progress: Is called with the bytes done so far and the total.
        merge: Whether LoRA adapters are added to their weights, so that the output is the whole
            model. Otherwise the output of a model with adapters is a folder for PEFT.
        base: The model from which training started, if it has moved or the checkpoint does not
            name it. It supplies the frozen weights, and the tokenizer and generation config.
        source_dtype: Whether the dtype in the model's config replaces `dtype`.
    """
    _C.consolidate(
        checkpoint,
        output,
        _C.ConsolidateOptions(
            tag, dtype, nested, max_file_bytes, progress, merge, base, source_dtype
        ),
    )


def list_checkpoints(folder: StrPath) -> list[Path]:
    """Returns the complete checkpoints in `folder`, oldest first."""
    return _C.list_checkpoints(folder)


def inspect_checkpoint(
    checkpoint: StrPath, *, tag: str = "", verify: bool = True, progress: Progress | None = None
) -> dict[str, Any]:
    """Not collective. Returns the manifest. With `verify`, checks all files' checksums first."""
    report = _C.inspect_checkpoint(checkpoint, _C.InspectOptions(tag, verify, progress))
    with integers_of_any_size():
        return dict(json.loads(report))


def read_model_config(source: StrPath) -> str:
    """Returns the text of the config.json that belongs to `source`, or "" if there is none."""
    return _C.read_model_config(source)
