"""Reduces a module to what the library needs: its parameters and buffers, by name."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from . import _C
from ._error import Error

NamedTensors = list[tuple[str, torch.Tensor]]

# These wrappers' own names are no part of the model, so a checkpoint opens with or without them.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def _modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields a shared module under each of its prefixes."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from _modules(child, prefix if name in _WRAPPERS else f"{prefix}{name}.")


def _parameters(model: nn.Module) -> NamedTensors:
    found = [
        (prefix + name, parameter)
        for prefix, module in _modules(model)
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]
    for name, parameter in found:
        if type(parameter) is nn.Parameter:
            continue
        if nn.parameter.is_lazy(parameter):
            raise Error(f"{name} has no shape yet. Run one forward pass of the lazy module first.")
        if type(parameter).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Error(
                f"{name} is a {type(parameter).__name__}, whose data zeroshard cannot shard. "
                "Build the model with plain tensors, and with no other sharding library."
            )
    return found


def _buffers(model: nn.Module, *, saved: bool) -> NamedTensors:
    return [
        (prefix + name, buffer)
        for prefix, module in _modules(model)
        for name, buffer in module._buffers.items()
        if buffer is not None and saved != (name in module._non_persistent_buffers_set)
    ]


def view_of(model: nn.Module) -> _C.ModelView:
    """The view keeps `model` alive."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model)}")
    return _C.ModelView(
        lambda: _parameters(model),
        lambda: _buffers(model, saved=True),
        lambda: _buffers(model, saved=False),
    )
