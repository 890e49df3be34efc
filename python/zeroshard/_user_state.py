"""A checkpoint's `user_state` is JSON. What JSON would change or refuse is wrapped inside it."""

from __future__ import annotations

import json
import math
from typing import Any

from . import _safe_state
from ._config import to_json

_KEY = "__python__"


def _wrapped(value: Any) -> Any:
    has_other_keys = isinstance(value, dict) and not all(isinstance(key, str) for key in value)
    if has_other_keys or (isinstance(value, float) and not math.isfinite(value)):
        return {_KEY: _safe_state.encode(value, "user_state")}
    if isinstance(value, dict):
        return {key: _wrapped(each) for key, each in value.items()}
    return [_wrapped(each) for each in value] if isinstance(value, (list, tuple)) else value


def _unwrapped(value: dict[str, Any]) -> Any:
    return _safe_state.decode(value[_KEY]) if value.keys() == {_KEY} else value


def encode(state: Any) -> str:
    return to_json(_wrapped({} if state is None else state), "user_state")


def decode(text: str) -> Any:
    return json.loads(text, object_hook=_unwrapped)
