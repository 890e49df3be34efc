"""A model's *twin* has the same modules, with symbolic tensors in place of the weights.

A library's own `save_pretrained`, `merge` or loader can run on the twin, and change it at will.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from . import _C, _names, _stock
from ._linear_layers import AdapterMatrix
from ._symbolic import Source, Symbolic


def _stand_ins(model: nn.Module) -> dict[int, Symbolic]:
    """By the ID of the model's tensor."""
    found: dict[int, Symbolic] = {}
    by_memory: dict[object, Symbolic] = {}
    parameters = _names.parameters(model)
    for index, (name, tensor) in enumerate(parameters + _names.buffers(model, saved=True)):
        # Two parameters may also be tied by their data.
        info = _C.info(tensor)
        place: object = ("shard", info.id) if info else id(tensor)
        if not info and tensor.numel() > 0 and not _C.is_intercepted(tensor):
            place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if place not in by_memory:
            dtype = _C.saved_dtype(tensor)
            values = Symbolic.of(Source(name, dtype), tensor.shape, dtype)
            is_parameter = index < len(parameters)
            by_memory[place] = (
                nn.Parameter(values, tensor.requires_grad) if is_parameter else values
            )
        found[id(tensor)] = by_memory[place]
    return found


def twin_of(model: nn.Module, *, with_own_adapters: bool = False) -> Any:
    tensors = _stand_ins(model)
    twins: dict[int, nn.Module] = {}
    configs: dict[int, Any] = {}

    def attribute(name: str, value: Any) -> Any:
        if name in ("config", "generation_config"):
            return copy.deepcopy(value, configs)
        if type(value) in (dict, OrderedDict, set):  # A module has a dozen, so this must be fast.
            return value.copy()
        if isinstance(value, torch.Tensor):
            return tensors.get(id(value), value)
        return copy.copy(value) if isinstance(value, (dict, list, set)) else value

    def twin(module: nn.Module) -> nn.Module:
        module = _names.unwrapped(module)
        if id(module) in twins:
            return twins[id(module)]
        made = twins[id(module)] = object.__new__(type(module))
        vars(made).update({name: attribute(name, each) for name, each in vars(module).items()})
        for own in (made._parameters, made._buffers):
            own.update({name: tensors.get(id(each), each) for name, each in own.items()})
        for name, child in module._modules.items():
            if isinstance(child, AdapterMatrix) and not with_own_adapters:
                del made._modules[name]
            elif child is not None:
                made._modules[name] = twin(child)
        return made

    return twin(model)


def _replace_children(module: nn.Module, replace: Any) -> nn.Module:
    children = module._modules
    children.update({name: replace(each) for name, each in children.items() if each is not None})
    # transformers and diffusers save only the adapters of a model that has this flag.
    vars(module).pop("_hf_peft_config_loaded", None)
    return module


def without_adapters(twin: Any) -> Any:
    """The base model alone, as it was before PEFT wrapped it and its layers."""
    if _stock.is_peft_model(twin):
        twin = twin.get_base_model()
    if _stock.is_peft_layer(twin):
        twin = twin.get_base_layer()
    if "original_module" in twin._modules:
        twin = twin.original_module
    return _replace_children(twin, without_adapters)


def merged(twin: Any) -> Any:
    """The whole model, after PEFT has added its active adapters to their weights."""
    if _stock.is_peft_model(twin):
        return _replace_children(twin.merge_and_unload(), merged)
    if hasattr(type(twin), "unload_and_optionally_merge_module"):
        return twin.unload_and_optionally_merge_module(True, safe_merge=False, adapter_names=None)
    if _stock.is_peft_layer(twin):
        twin.merge()
        return twin.get_base_layer()
    return _replace_children(twin, merged)
