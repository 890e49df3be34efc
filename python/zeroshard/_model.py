"""Reduces a module to what the library needs: its parameters and buffers, by name."""

from __future__ import annotations

import contextlib
import functools
import re
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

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


def managed_among(values: Iterable[Any], depth: int = 3) -> list[torch.Tensor]:
    """The tensors whose storage is zeroshard's, also inside lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found += [value] if _C.is_intercepted(value) else []
        elif depth > 0 and isinstance(value, (list, tuple, dict, nn.ParameterList)):
            found += managed_among(value.values() if isinstance(value, dict) else value, depth - 1)
    return found


def _pins(module: nn.Module, dtype: torch.dtype) -> list[str]:
    """Patterns for the parameters that a model of transformers or diffusers keeps in fp32."""

    def own(name: str) -> Any:  # A wrapper such as PEFT's forwards `getattr` to its model.
        return vars(module).get(name, getattr(type(module), name, None)) or ()

    usual = own("_keep_in_fp32_modules")
    if not hasattr(type(module), "_keep_in_fp32_modules_strict"):
        return [rf"(^|\.){re.escape(part)}(\.|$)" for part in usual]
    globs = [*own("_keep_in_fp32_modules_strict"), *(usual if dtype == torch.float16 else ())]
    return [glob.replace("*", ".*") for glob in globs]


def _kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[str]:
    return {
        prefix + name
        for prefix, module in _modules(model)
        if hasattr(type(module), "_keep_in_fp32_modules") and (pins := _pins(module, dtype))
        for name, _ in _parameters(module)
        if re.search("|".join(pins), name)
    }


class _AdapterMatrix(nn.Module):  # type: ignore[misc]
    """Holds one matrix of an adapter. The adapter itself belongs to the layer's sharded weight."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error(
            "a copy or a pickle of this model would lose its adapters from add_lora. Build a "
            "second model, call add_lora on it, and load this one's state_dict into it."
        )


def _add_weight(layer: nn.Module, name: str, values: torch.Tensor) -> torch.Tensor:
    holder, parameter = _AdapterMatrix(), nn.Parameter(values)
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
        lambda dtype: _kept_in_fp32(model, dtype),
    )
