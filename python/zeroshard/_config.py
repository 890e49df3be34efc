"""DeepSpeed configs, from dicts and files."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Union

import torch

from . import _C
from ._error import Error

StrPath = Union[str, "os.PathLike[str]"]


def to_json(value: Any, name: str, *, allow_nan: bool = False) -> str:
    """Writes paths as strings. `name` is what an error calls the value."""
    try:
        return json.dumps(value, allow_nan=allow_nan, default=os.fspath)
    except (TypeError, ValueError) as error:
        raise Error(
            f"{name} cannot be written as JSON ({error}). "
            "Use only dicts, lists, strings, finite numbers, booleans and None."
        ) from None


class Config:
    """A DeepSpeed config that has been parsed and validated.

    `Config()` has ZeRO stage 3 and the defaults of all other keys. If a dict or a file names no
    stage, a sharded model trains at stage 3, and any other at stage 0.
    """

    def __init__(self, source: ConfigLike | None = None) -> None:
        self._native: _C.Config
        self._json: str
        if source is None:
            self._native, self._json = _C.Config(), '{"zero_optimization": {"stage": 3}}'
        elif isinstance(source, Config):
            self._native, self._json = source._native, source._json
        elif isinstance(source, Mapping):
            self._json = to_json(dict(source), "the config", allow_nan=True)
            self._native = _C.Config.from_json(self._json)
        elif isinstance(source, (str, os.PathLike)):
            self._native = _C.Config.from_file(source)
            self._json = _C.strict_json(Path(source).read_bytes())
        else:
            raise TypeError(f"a config is a dict, a path or a zs.Config, not {type(source)}")

    @classmethod
    def from_file(cls, path: StrPath) -> Config:
        """Reads a JSON file, which may have comments."""
        return cls(path)

    @classmethod
    def from_json(cls, text: str) -> Config:
        """Reads JSON text, which may have comments."""
        config = cls()
        config._native, config._json = _C.Config.from_json(text), _C.strict_json(text)
        return config


ConfigLike = Config | Mapping[str, Any] | StrPath


def read_dict(source: ConfigLike | None) -> dict[str, Any]:
    """A config's contents, with the keys in lower case. They have not been validated."""
    if isinstance(source, Mapping):
        text = to_json(dict(source), "the config", allow_nan=True)
    elif isinstance(source, (str, os.PathLike)):
        try:
            text = _C.strict_json(Path(source).read_bytes())
        except (OSError, Error):
            Config(source)  # Its error names the file.
            raise
    else:
        text = Config(source)._json
    lower = lambda pairs: {key.lower(): value for key, value in pairs}  # noqa: E731
    return dict(json.loads(text, object_pairs_hook=lower))


@dataclass(frozen=True, kw_only=True)
class AutoValues:
    """Values for the keys that a config leaves out or sets to "auto".

    A value that contradicts the config is an error, except that the config's `total_num_steps`
    overrides `total_steps`.
    """

    learning_rate: float | None = None
    batch_size: int | None = None
    micro_batch_size: int | None = None
    accumulation_steps: int | None = None
    warmup_steps: int | None = None
    total_steps: int | None = None
    precision: torch.dtype | None = None

    def native(self) -> _C.AutoValues:
        """Internal."""
        return _C.AutoValues(*astuple(self))
