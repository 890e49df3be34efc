"""Finds and wraps the modules that the switches act on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .. import _C, _stock

Forward = Callable[..., Any]


def name_of(model: nn.Module) -> str:
    return type(next(iter(_stock.pretrained_in(model)), model)).__name__


def transformers_in(model: nn.Module) -> list[Any]:
    """The outermost models of transformers."""
    return [each for each in _stock.pretrained_in(model) if _stock.is_transformer(each)]


def is_block(module: nn.Module) -> bool:
    return _stock.is_instance(module, "transformers.modeling_layers", "GradientCheckpointingLayer")


def settings_of(module: nn.Module) -> _C.LongSequences:
    first = next(module.parameters(), None)
    return _C.LongSequences() if first is None else _C.LongSequences.of(first)


def is_new(module: nn.Module, purpose: str) -> bool:
    """True only the first time that it is asked about this module and purpose."""
    earlier = vars(module).get("_zeroshard_hooked", ())
    vars(module)["_zeroshard_hooked"] = earlier if purpose in earlier else (*earlier, purpose)
    return purpose not in earlier


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the module, its own `forward`, and the arguments. Copies keep their own."""
    if is_new(module, wrapper.__name__):
        own = vars(module).get("forward") or functools.partial(_class_forward, module)
        module.forward = functools.partial(wrapper, module, own)


def _class_forward(module: nn.Module, /, *arguments: Any, **options: Any) -> Any:
    return type(module).forward(module, *arguments, **options)
