"""The layers of a model that can be quantized, or get an adapter from `add_lora`."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import nn

from . import _C, _direct_reads, _experts, _names
from ._error import Error


class AdapterMatrix(nn.Module):  # type: ignore[misc]
    """Holds one matrix of an adapter. The adapter itself belongs to the layer's sharded weight."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error(
            "a copy or a pickle of this model would lose its adapters from add_lora. Build a "
            "second model, call add_lora on it, and load this one's state_dict into it."
        )


def _add_weight(layer: nn.Module, prefix: str, name: str, values: torch.Tensor) -> torch.Tensor:
    holder, parameter = AdapterMatrix(), nn.Parameter(values)
    holder.register_parameter("weight", parameter)
    layer.add_module(prefix + name, holder)
    _direct_reads.watch(layer)
    return parameter


def _is_training(layer: weakref.ref[nn.Module]) -> bool:
    return bool(getattr(layer(), "training", False))


def _stacks(prefix: str, module: nn.Module) -> Iterator[_C.LinearLayer]:
    for name, stack in _experts.stacks_of(module).items():
        yield _C.LinearLayer(
            prefix + name,
            stack,
            module.is_transposed,
            False,
            functools.partial(_add_weight, module, f"{name}_"),
            functools.partial(_is_training, weakref.ref(module)),
            lambda _: False,
        )


def find(model: nn.Module) -> list[_C.LinearLayer]:
    head = None
    with contextlib.suppress(AttributeError, NotImplementedError):
        head = model.get_output_embeddings()
    found: list[_C.LinearLayer] = []
    for prefix, module in _names.modules(model):
        found += _stacks(prefix, module)
        name, weight = prefix[:-1], module._parameters.get("weight")
        # transformers' Conv1D is a linear layer whose weight is [in, out].
        transposed = type(module).__name__ == "Conv1D"
        is_linear = isinstance(module, nn.Linear) or transposed
        if weight is None or not name or not is_linear or ".lora_" in name:
            continue
        is_head = module is head or _C.names_a_head(name.rpartition(".")[2])
        add_weight = functools.partial(_add_weight, module, "")
        is_training = functools.partial(_is_training, weakref.ref(module))
        is_read = functools.partial(_direct_reads.is_read_directly, model, name, module)
        found.append(
            _C.LinearLayer(name, weight, transposed, is_head, add_weight, is_training, is_read)
        )
    return found
