"""A module's parameters and buffers, under the names that checkpoints give them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ._error import Error
from ._symbolic import Symbolic

NamedTensors = list[tuple[str, torch.Tensor]]

# These wrappers' own names are no part of the model, so a checkpoint opens with or without them.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrapped(module: nn.Module) -> nn.Module:
    for name in WRAPPERS:
        if name in module._modules:
            return unwrapped(module._modules[name])
    return module


def modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields a shared module under each of its prefixes."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from modules(child, prefix if name in WRAPPERS else f"{prefix}{name}.")


def parameters(model: nn.Module) -> NamedTensors:
    found = [
        (prefix + name, parameter)
        for prefix, module in modules(model)
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]
    for name, parameter in found:
        if type(parameter) in (nn.Parameter, Symbolic):
            continue
        if nn.parameter.is_lazy(parameter):
            raise Error(f"{name} has no shape yet. Run one forward pass of the lazy module first.")
        if type(parameter).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Error(
                f"{name} is a {type(parameter).__name__}, whose data zeroshard cannot shard. "
                "Build the model with plain tensors, and with no other sharding library."
            )
    return found


def buffers(model: nn.Module, *, saved: bool) -> NamedTensors:
    return [
        (prefix + name, buffer)
        for prefix, module in modules(model)
        for name, buffer in module._buffers.items()
        if buffer is not None and saved != (name in module._non_persistent_buffers_set)
    ]


def _pins(module: nn.Module, dtype: torch.dtype) -> list[str]:
    """Patterns for the tensors that a model of transformers or diffusers keeps in fp32."""

    def own(name: str) -> Any:  # A wrapper such as PEFT's forwards `getattr` to its model.
        return vars(module).get(name, getattr(type(module), name, None)) or ()

    usual = own("_keep_in_fp32_modules")
    if not hasattr(type(module), "_keep_in_fp32_modules_strict"):
        return [rf"(^|\.){re.escape(part)}(\.|$)" for part in usual]
    globs = [*own("_keep_in_fp32_modules_strict"), *(usual if dtype == torch.float16 else ())]
    return [glob.replace("*", ".*") for glob in globs]


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[str]:
    return {
        prefix + name
        for prefix, module in modules(model)
        if hasattr(type(module), "_keep_in_fp32_modules") and (pins := _pins(module, dtype))
        for name, _ in parameters(module) + buffers(module, saved=True)
        if re.search("|".join(pins), name)
    }
