"""Finds and wraps the modules that the switches act on."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from .. import _C, _stock
from .._whole import print_once

Forward = Callable[..., Any]

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Their hooks treat all tokens alike, or record outputs that are joined later.
_LIBRARIES = ("zeroshard", "transformers", "peft", "accelerate", "torch")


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


@functools.cache
def _parameters_of(forward: Forward) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def argument_names(module: nn.Module) -> list[str]:
    return _parameters_of(type(module).forward)


def by_name(
    module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, Any]:
    return dict(zip(argument_names(module), arguments, strict=False)) | options


def has_users_hooks(modules: Iterable[nn.Module], key: str) -> bool:
    """Whether the switch `key` must leave the modules alone, lest a hook see only some tokens."""
    for module in modules:
        for hook in (hook for kind in _HOOKS for hook in getattr(module, kind).values()):
            function = getattr(hook, "func", hook)  # It may be a partial.
            if (function.__module__ or "").partition(".")[0] not in _LIBRARIES:
                print_once(
                    f"a {type(module).__name__} has a hook, which would see only some of the "
                    f'tokens. So "{key}" has no effect there until the hook is removed.'
                )
                return True
    return False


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
