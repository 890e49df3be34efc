"""Reduces a module to what the library needs: its parameters and buffers, by name."""

from __future__ import annotations

import contextlib
import functools
import weakref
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


def _add_weight(layer: nn.Module, name: str, values: torch.Tensor) -> torch.Tensor:
    holder, parameter = nn.Module(), nn.Parameter(values)
    holder.register_parameter("weight", parameter)
    layer.add_module(name, holder)
    return parameter


def _is_training(layer: weakref.ref[nn.Module]) -> bool:
    return bool(getattr(layer(), "training", False))


def _linear_layers(model: nn.Module) -> list[_C.LinearLayer]:
    head = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = model.get_output_embeddings()
    found = []
    for prefix, module in _modules(model):
        name, weight = prefix[:-1], module._parameters.get("weight")
        # transformers' Conv1D is a linear layer whose weight is [in, out].
        transposed = type(module).__name__ == "Conv1D"
        is_linear = isinstance(module, nn.Linear) or transposed
        if weight is None or not name or not is_linear or ".lora_" in name:
            continue
        is_head = module is head or name.rpartition(".")[2] in ("lm_head", "classifier", "score")
        add_weight = functools.partial(_add_weight, module)
        is_training = functools.partial(_is_training, weakref.ref(module))
        found.append(_C.LinearLayer(name, weight, transposed, is_head, add_weight, is_training))
    return found


def view_of(model: nn.Module) -> _C.ModelView:
    """The view keeps `model` alive."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model)}")
    return _C.ModelView(
        lambda: _parameters(model),
        lambda: _buffers(model, saved=True),
        lambda: _buffers(model, saved=False),
        lambda: _linear_layers(model),
    )
