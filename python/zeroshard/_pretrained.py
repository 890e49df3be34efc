"""Makes transformers' `from_pretrained` load only this rank's shards inside a scope.

transformers builds the model on the meta device, and then assigns it the tensors that it reads.
Here each of those tensors is deferred. transformers' renaming, casting and merging of tensors are
recorded, and in the end each rank reads only its own range of the mapped file.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import _C
from ._block import Block
from ._error import Error
from ._model import view_of


class _Loading(threading.local):
    assigns = False  # This thread is assigning parameters, in an order that may differ by rank.
    reads_files = False
    is_quantized = False  # bitsandbytes has quantized the folder that is being loaded.
    folder = ""


_loading = _Loading()
_installed = False


def is_loading() -> bool:
    """Whether a parameter that is registered now will be declared later, in the model's order."""
    return _loading.assigns


@contextlib.contextmanager
def _assigning(*, reads_files: bool) -> Iterator[None]:
    _loading.assigns, _loading.reads_files = True, reads_files
    try:
        yield
    finally:
        _loading.assigns = _loading.reads_files = False


def _in_scope_only(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Inside a scope, `replacement` runs in place of a function, which is its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def either(*arguments: Any, **options: Any) -> Any:
        if _C.in_scope():
            return replacement(original, *arguments, **options)
        return original(*arguments, **options)

    is_static = isinstance(vars(owner)[name], staticmethod)
    setattr(owner, name, staticmethod(either) if is_static else either)


def _read(
    original: Any, pool: Any, stored: Any, device: Any = None, dtype: torch.dtype | None = None
) -> Callable[[], torch.Tensor]:
    """The pool's threads are outside the scope, so the pool is not used."""

    def read() -> torch.Tensor:
        with Block(_C.pause):
            mapped = stored[...]
        # A dict that the user gave may differ between ranks, so rank 0's values are sent instead.
        values = _C.read_later(mapped) if _loading.reads_files else mapped
        return values if dtype is None else values.to(dtype)

    return read


def _choose_quantizer(original: Any, config: Any, *arguments: Any, **options: Any) -> Any:
    """The library decodes bitsandbytes' files itself, so transformers is shown a plain model."""
    stored = getattr(config, "quantization_config", None)
    _loading.is_quantized = (
        isinstance(stored, dict) and stored.get("quant_method") == "bitsandbytes"
    )
    if _loading.is_quantized:
        del config.quantization_config
    return original(config, *arguments, **options)


def _load(
    original: Any,
    model: nn.Module,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    if load_config.hf_quantizer is not None:
        raise Error(
            "from_pretrained cannot use one of transformers' quantizers inside a zs.ZeroInit. "
            "Load the plain weights, and set zeroshard.quantize_frozen in the config."
        )
    if load_config.device_map is not None or load_config.device_mesh is not None:
        raise Error(
            "from_pretrained was given a device_map or a tp_plan inside a zs.ZeroInit, which "
            "places the weights itself. Remove the argument, and any torch.set_default_device."
        )
    from_files = state_dict is None and checkpoint_files
    _loading.folder = os.path.dirname(os.path.abspath(checkpoint_files[0])) if from_files else ""
    if from_files and _loading.is_quantized:
        state_dict = dict(_C.read_quantized_later(_loading.folder, load_config.dtype))
    with _assigning(reads_files=state_dict is None):
        return original(model, state_dict, checkpoint_files, load_config, *arguments, **options)


def _fill_gaps(original: Any, model: nn.Module, *arguments: Any, **options: Any) -> None:
    """transformers makes the tensors that the files lack in the order of a set of strings."""
    with _assigning(reads_files=False):
        original(model, *arguments, **options)
    for parameter in model.parameters():
        _C.declare_parameter(parameter)


def _finish(original: Any, model: nn.Module, *arguments: Any, **options: Any) -> Any:
    report = original(model, *arguments, **options)
    _C.finish_loading(view_of(model), _loading.folder)
    return report


def install_early() -> None:
    """from_pretrained chooses its quantizer before it makes its first parameter."""
    if "transformers" in sys.modules:
        importlib.import_module("transformers.modeling_utils")
    install()


def install() -> None:
    """Does nothing until the program has imported transformers' models."""
    global _installed
    models = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if _installed or models is None:
        return
    replacements = (
        (sys.modules.get("transformers.core_model_loading"), "spawn_materialize", _read),
        (sys.modules.get("transformers.modeling_utils"), "get_hf_quantizer", _choose_quantizer),
        (models, "_load_pretrained_model", _load),
        (models, "_move_missing_keys_from_meta_to_device", _fill_gaps),
        (models, "_finalize_model_loading", _finish),
    )
    _installed = True
    _refuse_sharded_saves(models)
    # Under another version, each tensor is read whole and then sharded as it is registered.
    if all(hasattr(owner, name) for owner, name, _ in replacements):
        for replacement in replacements:
            _in_scope_only(*replacement)


def _refuse_sharded_saves(models: Any) -> None:
    """The stock method writes the config before it finds that it cannot read the weights."""
    original = models.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: nn.Module, *arguments: Any, **options: Any) -> Any:
        sharded = (_C.prepare_access(each) == _C.Access.SHARDED for each in model.parameters())
        if options.get("state_dict") is None and any(sharded):
            raise Error(
                "save_pretrained needs whole weights, and this model's are sharded. "
                "Call zeroshard.hf.save_pretrained(model, folder) on every rank."
            )
        return original(model, *arguments, **options)

    models.save_pretrained = save_pretrained
