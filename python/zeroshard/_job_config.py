"""Divides a DeepSpeed config between an Optimizer and the loop that a trainer runs around it."""

from __future__ import annotations

import copy
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import optim

from . import _C, _fused, _schedules
from ._config import AutoValues, Config, ConfigLike, read_dict
from ._error import Error
from ._job import Mesh

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_LOOP_KEYS = (*BATCH_KEYS, "optimizer", "scheduler", "managed_gradient_accumulation")


def plain(value: Any) -> Any:
    """A config may write a number or a flag as text, and a word in any letter case."""
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if not isinstance(value, str):
        return value
    try:
        return float(value)
    except ValueError:
        return {"true": True, "false": False}.get(value.lower(), value.lower())


def _class_named(name: str, *homes: Any) -> Any:
    classes = (each for home in homes for each in vars(home).values() if isinstance(each, type))
    return next((each for each in classes if each.__name__.lower() == name.lower()), None)


class JobConfig:
    """A config, with its keys in lower case. The default is stage 3.

    Attributes:
        values: The config as a dict, which may be changed.
        origin: What errors call it.
    """

    def __init__(self, source: ConfigLike | JobConfig | None = None) -> None:
        self.origin: str = "the config"
        self.values: dict[str, Any]
        if isinstance(source, JobConfig):
            self.origin, self.values = source.origin, copy.deepcopy(source.values)
            return
        if isinstance(source, (str, os.PathLike)):
            self.origin = os.fspath(source)
        self.values = read_dict(source)
        self.sharding()

    @classmethod
    def from_text(cls, text: str) -> JobConfig:
        return cls(json.loads(_C.strict_json(text)))

    def get(self, path: str, default: Any = None) -> Any:
        """Takes a path such as "bf16.enabled". A value of "auto" gives the default."""
        value: Any = self.values
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None or plain(value) == "auto" else plain(value)

    def set(self, path: str, value: Any) -> None:
        *sections, last = path.split(".")
        place = self.values
        for key in sections:
            place[key] = place.get(key) or {}
            place = place[key]
        place[last] = value

    def settle(self, wanted: Mapping[str, Any], source: str) -> None:
        """Fills in these values by their paths. The config may only repeat them."""
        for path, value in wanted.items():
            stated = self.get(path)
            if stated is not None and stated != plain(value):
                raise Error(
                    f"{self.origin} has {stated} for {path}, but {source} {value}. Set the key to "
                    '"auto", or change the argument.'
                )
            self.set(path, value)

    def settle_precision(self, dtype: torch.dtype | None, source: str) -> None:
        """A config that does not name a precision leaves the weights in their own."""
        for key, kind in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            stated = plain((self.values.get(key) or {}).get("enabled"))
            if stated == "auto" or (stated is True and dtype is not None):
                self.settle({f"{key}.enabled": dtype == kind}, source)

    def _parse(self, values: dict[str, Any]) -> Config:
        try:
            return Config(values)
        except Error as error:
            raise Error(str(error).replace("the config", self.origin, 1)) from None

    def sharding(self) -> Config:
        """The part for a scope or an Optimizer."""
        values = {key: each for key, each in self.values.items() if key not in _LOOP_KEYS}
        # The cuts between shards must not divide a block of the moments.
        if self.get("optimizer.type") == "adamw8bit":
            values["optimizer"] = {"type": "AdamW8bit"}
        return self._parse(values)

    def mesh(self) -> Mesh:
        """Says which ranks take different batches."""
        return Mesh(sequence_size=int(self.get("sequence_parallel_size", 1)))

    def plan(self, keys: Iterable[str]) -> _C.Plan:
        """What an engine would make of these keys."""
        config = self._parse({key: self.values[key] for key in keys if key in self.values})
        return _C.plan_of(config._native, AutoValues().native())

    def _construct(self, kind: Any, section: str, first: Any) -> Any:
        known = {name.lower(): name for name in list(inspect.signature(kind).parameters)[1:]}
        options = {}
        for key in self.values[section].get("params") or ():
            if key not in known:
                raise Error(
                    f'{self.origin}: {kind.__name__} has no "{section}.params.{key}". Use one of: '
                    f"{', '.join(known.values())}."
                )
            if (value := self.get(f"{section}.params.{key}")) is not None:
                options[known[key]] = value
        try:
            return kind(first, **options)
        except (TypeError, ValueError) as error:
            raise Error(f'{self.origin}: correct "{section}.params": {error}') from None

    def make_optimizer(self, parameters: Iterable[Any]) -> optim.Optimizer:
        name = str(self.get("optimizer.type", "adam"))
        kind = None if name in ("adam", "adamw", "sgd", "muon") else _class_named(name, optim)
        if kind is not None:
            return self._construct(kind, "optimizer", parameters)
        plan = self.plan(["optimizer"])
        return _fused.optimizer_for(plan.rule, parameters, plan.learning_rate)

    def make_scheduler(self, optimizer: optim.Optimizer, **automatic: Any) -> Any:
        """`automatic` has values for the parameters that are "auto", or are needed and missing."""
        name = str(self.get("scheduler.type"))
        kind = _class_named(name, _schedules, optim.lr_scheduler)
        if kind is None:
            raise Error(
                f'{self.origin}: "scheduler.type" is {name}. Use one of '
                f"{', '.join(_schedules.NAMES)}, or a class of torch.optim.lr_scheduler."
            )
        filled = JobConfig(self)
        for key, value in automatic.items():
            path = f"scheduler.params.{key}"
            is_listed = key in (self.values["scheduler"].get("params") or ())
            is_wanted = is_listed or (
                key.endswith("steps") and key in inspect.signature(kind).parameters
            )
            if is_wanted and self.get(path) is None:
                filled.set(path, value)
        return filled._construct(kind, "scheduler", optimizer)
