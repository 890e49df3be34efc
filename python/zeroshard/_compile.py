"""Keeps weights whole while compiled code runs, a block at a time.

Compiled code reads a parameter's memory directly, so the dispatcher never sees that use.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from . import _C
from ._block import Block
from ._error import Error
from ._model import managed_among
from ._patches import require

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# A few matrices, such as a large head and an embedding, may be most of a small model.
_FEW_MATRICES = 4

_trained_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def note_trained(model: nn.Module) -> None:
    _trained_models.add(model)


def _sharded_among(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [each for each in tensors if _C.prepare_access(each) == _C.Access.SHARDED]


def _elements(tensors: Iterable[torch.Tensor]) -> int:
    return sum(each.numel() for each in tensors)


def _size_of_model(weight: torch.Tensor) -> int | None:
    """The sharded elements of the engine's model that has this weight."""
    for model in _trained_models:
        if any(each is weight for each in model.parameters()):
            return _elements(_sharded_among(model.parameters()))
    return None


def refuse_whole_model(tensors: list[torch.Tensor]) -> None:
    """For a compiled function, which cannot be divided as a module can."""
    weights = _sharded_among(tensors)
    size = _size_of_model(weights[0]) if len(weights) > _FEW_MATRICES else None
    if size is not None and 2 * _elements(weights) > size:
        raise Error(
            "this compiled function uses most of a sharded model, which would be whole on every "
            "rank. Give torch.compile the model itself, or each of its blocks."
        )


def _repeats_blocks(module: nn.Module) -> bool:
    return any(
        isinstance(each, _CONTAINERS)
        and len({type(block) for block in each.children()}) < len(each)
        for each in module.modules()
    )


def _compile_parts(module: nn.Module, size: int, options: dict[str, Any]) -> None:
    """Compiles the largest submodules that hold at most half of a model of this size."""
    for child in module.children():
        held = _elements(_sharded_among(child.parameters()))
        if isinstance(child, _CONTAINERS) or 2 * held > size:
            _compile_parts(child, size, options)
        elif held > 0 and child._compiled_call_impl is None and not hasattr(child, "_orig_mod"):
            child.compile(**options)


def _divide(module: nn.Module, options: dict[str, Any]) -> bool:
    """If the module is most of a sharded model, compiles its blocks instead, and returns True."""
    weights = _sharded_among(module.parameters())
    if len(weights) < 2 or not list(module.children()):
        return False
    size = _size_of_model(weights[0]) or (_elements(weights) if _repeats_blocks(module) else None)
    if size is None or 2 * _elements(weights) <= size:
        return False
    _compile_parts(module, size, options)
    return True


def _hold(tensors: list[torch.Tensor], options: dict[str, Any]) -> Block:
    records_graphs = options.get("mode") in ("reduce-overhead", "max-autotune") or (
        options.get("options") or {}
    ).get("triton.cudagraphs")
    if records_graphs and any(each.is_cuda for each in _sharded_among(tensors)):
        raise Error(
            "this mode of torch.compile records CUDA graphs, but a sharded weight moves from one "
            'use to the next. Use the default mode, or "max-autotune-no-cudagraphs".'
        )
    return Block(lambda: _C.hold_weights(tensors))


def _for_module(
    module: nn.Module,
    eager: Callable[..., Any],
    compiled: Callable[..., Any],
    options: dict[str, Any],
) -> Callable[..., Any]:
    # The module may be sharded after it is compiled, so this is decided at its first sharded call.
    is_divided = functools.cache(lambda: _divide(module, options))

    @functools.wraps(compiled)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # An enclosing module that is being compiled has already unsharded these parameters.
        if torch.compiler.is_dynamo_compiling():
            return compiled(*arguments, **keywords)
        tensors = [*module.parameters(), *module.buffers()]
        if any(_C.prepare_access(each) == _C.Access.SHARDED for each in tensors) and is_divided():
            return eager(*arguments, **keywords)
        with _hold(tensors, options):
            return compiled(*arguments, **keywords)

    return call


def _for_function(compiled: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*arguments: Any, **keywords: Any) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling()
        if is_traced or not (tensors := managed_among([*arguments, *keywords.values()])):
            return compiled(*arguments, **keywords)
        refuse_whole_model(tensors)
        with _hold(tensors, options):
            return compiled(*arguments, **keywords)

    return call


def install() -> None:
    """`nn.Module.compile` calls `torch.compile` too, with a method of the module."""
    original = require(torch, "compile", ["model"])
    require(nn.Module, "_compiled_call_impl")

    @functools.wraps(original)
    def compile_with_weights(model: Any = None, **options: Any) -> Any:
        compiled = original(model, **options)
        if model is None or compiled is model or isinstance(model, type):
            return compiled
        if isinstance(model, nn.Module):
            compiled.forward = _for_module(model, model, compiled.forward, options)
            return compiled
        if isinstance(owner := getattr(model, "__self__", None), nn.Module):
            return _for_module(owner, model, compiled, options)
        return _for_function(compiled, options)

    torch.compile = compile_with_weights
