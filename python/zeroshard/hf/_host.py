"""What zeroshard keeps for one Accelerator: which of its models and optimizers belong together."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _hosting
from .._error import Error
from .._hosting import HostedOptimizer, Unit
from .._job_config import JobConfig
from .._parameters import shard

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def host_of(accelerator: Any) -> Host | None:
    """None for an Accelerator that is not zeroshard's."""
    return vars(accelerator).get("_zeroshard")  # type: ignore[no-any-return]


def _ids(owner: nn.Module | HostedOptimizer) -> set[int]:
    is_model = isinstance(owner, nn.Module)
    return set(map(id, owner.parameters() if is_model else _hosting.parameters_of(owner)))


class Host:
    """Objects may be prepared in any order. `bind` makes units of those that have come so far.

    Attributes:
        read_config: Gives the config, which a script may change until it prepares its models.
        plugin: The script's DeepSpeedPlugin, if it has one.
    """

    def __init__(self, read_config: Callable[[], JobConfig], precision: str, plugin: Any) -> None:
        self.read_config, self.plugin = read_config, plugin
        self.dtype = PRECISIONS.get(precision)
        self.is_preparing = False
        self._models: list[nn.Module] = []
        self._waiting: list[HostedOptimizer] = []
        self._only_evaluated: list[nn.Module] = []
        self._units: list[Unit] = []

    def config(self) -> JobConfig:
        config = JobConfig(self.read_config())
        config.settle_precision(self.dtype, "the script's mixed precision gives")
        return config

    def add_model(self, model: nn.Module, *, only_evaluated: bool) -> None:
        if model not in self._models:
            self._models.append(model)
        if only_evaluated or not any(each.requires_grad for each in model.parameters()):
            self._only_evaluated.append(model)

    def add_optimizer(self, optimizer: HostedOptimizer) -> None:
        self._waiting.append(optimizer)

    def keep_only(self, models: list[nn.Module]) -> None:
        """Lets go of the other models."""
        self._models = [each for each in self._models if each in models]
        self._units = [unit for each in self._models for unit in _hosting.units_of(each)]

    def bind(self) -> None:
        """Collective."""
        for optimizer in list(self._waiting):
            if optimizer in self._waiting and self._related(optimizer)[0]:
                self._bind(*self._related(optimizer))
        for model in self._models:
            if _hosting.units_of(model) or not list(model.parameters()):
                continue
            if model in self._only_evaluated:
                self._units.append(Unit(model, [], self.config()))
            elif self.config().get("zero_optimization.stage", 3) == 3:
                shard(model)  # Its optimizer is yet to come.
        self._only_evaluated.clear()
        self.keep_only(self._models)

    def _related(self, first: HostedOptimizer) -> tuple[list[nn.Module], list[HostedOptimizer]]:
        """The models and the waiting optimizers that are linked to `first` by parameters."""
        everyone = [(each, _ids(each)) for each in (*self._models, *self._waiting)]
        linked, size = _ids(first), 0
        while size < len(linked):
            size = len(linked)
            linked = linked.union(*(ids for _, ids in everyone if ids & linked))
        found = [each for each, ids in everyone if ids & linked]
        return [m for m in self._models if m in found], [o for o in self._waiting if o in found]

    def _bind(self, models: list[nn.Module], optimizers: list[HostedOptimizer]) -> None:
        self._waiting = [each for each in self._waiting if each not in optimizers]
        wanted = set().union(*map(_ids, optimizers))
        for unit in (each for each in self._units if each.trains and each.members & wanted):
            if wanted & set(map(id, _hosting.parameters_of(unit.sharded))):
                continue  # The script has replaced its optimizer.
            if not wanted <= unit.members:
                raise Error(
                    "this optimizer trains a model that has one already, and other parameters too. "
                    "Give them all to one call of accelerator.prepare."
                )
            for each in optimizers:
                unit.add(each)
            return
        inside = set().union(*map(_ids, models))
        listed = (each for optimizer in optimizers for each in _hosting.parameters_of(optimizer))
        strays = [each for each in listed if id(each) not in inside]
        parts = [*models, nn.ParameterList(strays)] if strays else models
        whole = parts[0] if len(parts) == 1 else nn.ModuleList(parts)
        scales = self.dtype == torch.float16
        self._units.append(Unit(whole, optimizers, self.config(), has_fp16_autocast=scales))
