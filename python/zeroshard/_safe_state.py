"""Saves a program's own state as text that can be read back without running any code.

`torch.load(weights_only=True)` takes tensors and Python's own types. Other values are first turned
into tagged dicts of those. An object comes back only if the program has imported its class. It
gets its attributes with no call of that class's code.
"""

from __future__ import annotations

import base64
import collections
import enum
import functools
import io
import pathlib
import sys
import types
from typing import Any

import torch

from ._error import Error

_TAG = "__zeroshard__"
_OWN_TYPES = (
    *(type(None), bool, int, float, complex, str, bytes, bytearray, set, collections.Counter),
    *(torch.dtype, torch.device, torch.Size),
)
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__setstate__", "__new__", "__del__")


def _holds_only_attributes(kind: Any) -> bool:
    if not isinstance(kind, type) or "<locals>" in kind.__qualname__:
        return False
    return kind is types.SimpleNamespace or (
        kind.__dictoffset__ != 0
        and all(getattr(kind, hook, None) is getattr(object, hook, None) for hook in _PICKLE_HOOKS)
    )


def _tagged(value: Any, path: str) -> Any:
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind in _OWN_TYPES or isinstance(value, torch.Tensor):
        return value
    name = (kind.__module__, kind.__qualname__)
    if isinstance(value, enum.Enum):
        return {_TAG: ("member", name, value.name)}
    if isinstance(value, dict):
        items = {key: _tagged(each, f"{path}[{key!r}]") for key, each in value.items()}
        return collections.OrderedDict(items) if kind is collections.OrderedDict else items
    if isinstance(value, (list, tuple)):
        entries = [_tagged(each, f"{path}[{index}]") for index, each in enumerate(value)]
        return entries if isinstance(value, list) else tuple(entries)
    if isinstance(value, pathlib.PurePath):
        return {_TAG: ("path", str(value))}
    if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and not value.dtype.hasobject:
        numpy.save(stream := io.BytesIO(), value)
        return {_TAG: ("array" if kind is numpy.ndarray else "scalar", stream.getvalue())}
    if _holds_only_attributes(kind):
        return {_TAG: ("object", name, _tagged(vars(value), path))}
    raise Error(
        f"{path} is a {kind.__qualname__}, which could only be loaded by running code from the "
        "checkpoint. Save its state_dict(), or plain values."
    )


def _class_named(module: str, name: str) -> Any:
    home: Any = sys.modules.get(module)
    kind = functools.reduce(
        lambda at, key: getattr(at, "__dict__", {}).get(key), name.split("."), home
    )
    if _holds_only_attributes(kind) or isinstance(kind, enum.EnumMeta):
        return kind
    raise Error(
        f"the checkpoint's client state holds a {module}.{name}. Import that class first, "
        "and give it no methods for pickling or finalizing."
    )


def _untagged(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_untagged, value))
    if type(value) not in (dict, collections.OrderedDict):
        return value
    if _TAG not in value:
        return type(value)((key, _untagged(each)) for key, each in value.items())
    tag, first, *rest = value[_TAG]
    if tag == "path":
        return pathlib.Path(first)
    if tag in ("array", "scalar"):
        import numpy

        array = numpy.load(io.BytesIO(first), allow_pickle=False)
        return array if tag == "array" else array[()]
    kind = _class_named(*first)
    if tag == "member":
        return kind.__members__[rest[0]]
    made = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
    vars(made).update(_untagged(rest[0]))
    return made


def encode(state: Any, name: str) -> str:
    """`name` is what an error calls the state."""
    try:
        torch.save(_tagged(state, name), stream := io.BytesIO())
        # What cannot be loaded must fail now.
        torch.load(io.BytesIO(stream.getvalue()), map_location="cpu", weights_only=True)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{name} could not be loaded again safely ({type(error).__name__}). It must not refer "
            "to itself, and the keys of its dicts must be plain values."
        ) from error
    return base64.b64encode(stream.getvalue()).decode()


def decode(text: str) -> Any:
    stream = io.BytesIO(base64.b64decode(text))
    return _untagged(torch.load(stream, map_location="cpu", weights_only=True))
