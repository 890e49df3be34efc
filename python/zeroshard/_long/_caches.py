"""A training pass that is divided or checkpointed fills no key-value cache, unless given one."""

from __future__ import annotations

import importlib
from typing import Any

from torch import nn

from .._error import Error

NAMES = ("cache", "past_key_values", "layer_past")
_DROPPED_BY = "_zeroshard_dropped_by"


def is_among(arguments: dict[str, Any]) -> bool:
    caches = [arguments[name] for name in NAMES if arguments.get(name) is not None]
    for key in filter(None, (getattr(each, _DROPPED_BY, None) for each in caches)):
        raise Error(
            f'the config has "{key}", so the training pass that returned this cache left it '
            "empty. Give that pass a transformers.DynamicCache() to fill."
        )
    return bool(caches)


def mark_dropped(decoder: nn.Module, arguments: dict[str, Any], output: Any, key: str) -> None:
    """A program that went on from the empty cache would lose its context unnoticed."""
    use_cache = arguments.get("use_cache")
    if not (getattr(decoder.config, "use_cache", False) if use_cache is None else use_cache):
        return
    for name in NAMES:
        if name in getattr(output, "__dataclass_fields__", ()):
            cache = getattr(output, name)
            cache = (
                importlib.import_module("transformers").DynamicCache() if cache is None else cache
            )
            setattr(cache, _DROPPED_BY, key)
            # This adds no item, so the output's tuple keeps its order.
            object.__setattr__(output, name, cache)
