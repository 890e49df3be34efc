"""Runs the attention of transformers' models on whole sequences, through their registry."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._error import Error
from .._patches import require
from ._modules import Forward, wrap_forward

# The keyword with which a block hands its `Division` down, also when backward runs it again.
KEYWORD = "zeroshard_division"
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"


@dataclasses.dataclass
class Division:
    """How one forward pass has divided its sequences."""

    split: _C.SequenceSplit
    positions: Tensor | None  # Of the whole sequences.


class _State(threading.local):
    expects_division = False  # Whether a block is running on a part of its sequences.
    division: Division | None = None
    config: Any = None  # The attention layer's own.


state = _State()


def refuse(module: nn.Module, problem: str) -> Error:
    return Error(
        f'the config has "sequence_parallel_size", but {type(module).__name__} {problem}. '
        "Remove the key."
    )


def _registry() -> Any:
    return require(importlib.import_module("transformers.modeling_utils"), _REGISTRY)


def _home_of(module: nn.Module) -> dict[str, Any]:
    """The globals of the module's `forward`."""
    return getattr(inspect.unwrap(type(module).forward), "__globals__", {})


def uses_registry(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and _REGISTRY in code.co_names


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> tuple[Tensor, None]:
    division, config = state.division, state.config
    assert division is not None
    name = config._attn_implementation
    stock = _home_of(module)["eager_attention_forward"] if name == "eager" else _registry()[name]
    if "position_ids" in options:
        options["position_ids"] = division.positions
    all_heads = query.shape[1]

    def on_own_heads(query: Tensor, key: Tensor, value: Tensor, first: int) -> Tensor:
        heads = slice(first, first + query.shape[1])
        own = copy.copy(module)
        vars(own).update(config=config, num_key_value_groups=query.shape[1] // key.shape[1])
        if (sinks := getattr(module, "sinks", None)) is not None:
            vars(own)["sinks"] = sinks[heads]

        def for_own_heads(each: Any) -> Any:
            is_by_head = isinstance(each, Tensor) and each.dim() == 4 and each.shape[1] == all_heads
            return each[:, heads] if is_by_head else each

        given = {name: for_own_heads(each) for name, each in options.items()}
        if given.get("s_aux") is not None:
            given["s_aux"] = given["s_aux"][heads]
        return stock(own, query, key, value, *map(for_own_heads, rest), **given)[0].transpose(1, 2)

    return division.split.attend(query, key, value, on_own_heads).transpose(1, 2).contiguous(), None


@functools.cache
def _register(stock: str | None) -> str:
    """Models look for words such as "flash" in the name, so it keeps the stock function's."""
    name = f"zeroshard over {stock}"
    _registry().register(name, _attend)
    return name


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_divided(module: nn.Module, forward: Forward, /, *arguments: Any, **options: Any) -> Any:
    division = options.pop(KEYWORD, None)
    if division is None:
        if state.expects_division:
            raise refuse(module, "is not given its block's keyword arguments")
        return forward(*arguments, **options)
    # The model makes its masks by the shared config, for the stock function and whole sequences.
    state.division, state.config = division, module.config
    module.config = copy.copy(module.config)
    module.config._attn_implementation_internal = _register(state.config._attn_implementation)
    try:
        return forward(*arguments, **options)
    finally:
        module.config, state.division, state.config = state.config, None, None


def prepare(module: nn.Module) -> None:
    require(module.config, "_attn_implementation_internal")
    wrap_forward(module, _run_divided)
