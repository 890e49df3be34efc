"""Reduces a module to what the library needs: its tensors, its layers and its files."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from . import _C, _extra_state, _linear_layers, _names, _origins, _publishing, _stock


def managed_among(values: Iterable[Any], depth: int = 3) -> list[torch.Tensor]:
    """The tensors whose storage is zeroshard's, also inside lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found += [value] if _C.is_intercepted(value) else []
        elif depth > 0 and isinstance(value, (list, tuple, dict, nn.ParameterList)):
            found += managed_among(value.values() if isinstance(value, dict) else value, depth - 1)
    return found


def _library_of(model: nn.Module, publish: _publishing.Publisher | None) -> _C.ModelLibrary:
    has_adapters = _stock.has_peft_adapters(model)
    if publish is None and (has_adapters or _stock.saves_itself(model)):
        publish = _publishing.Publisher(model)
    convert = functools.partial(_origins.convert, model) if _stock.is_transformer(model) else None
    return _C.ModelLibrary(publish, convert, lambda: _origins.describe(model), has_adapters)


def view_of(model: nn.Module, publish: _publishing.Publisher | None = None) -> _C.ModelView:
    """The view keeps `model` alive. `publish` replaces the model's usual way to be saved."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model)}")
    return _C.ModelView(
        lambda: _names.parameters(model),
        lambda: _names.buffers(model, saved=True),
        lambda: _names.buffers(model, saved=False),
        lambda: _linear_layers.find(model),
        lambda dtype: _names.kept_in_fp32(model, dtype),
        lambda: _extra_state.encode(model),
        functools.partial(_extra_state.restore, model) if _extra_state.owners(model) else None,
        _library_of(model, publish),
        type(next(iter(_stock.pretrained_in(model)), model)).__name__,
    )
