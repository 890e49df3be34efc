"""Gives the models and optimizers of accelerate, Lightning or DeepSpeed to zs.Optimizers.

A trainer may have several of each, and steps its optimizers in turn. An engine owns whole models.
So all that share parameters form one *unit*, and the trainer gets a view of it for each optimizer.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn, optim

from . import _C, _fused, _lone_calls
from ._client import Group
from ._error import Error
from ._imports import after_import
from ._job_config import JobConfig
from ._optimizer import Optimizer
from ._patches import Call, Patch

_units: weakref.WeakSet[Unit] = weakref.WeakSet()


def parameters_of(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def unit_of(parameter: torch.Tensor) -> Unit | None:
    return next((unit for unit in _units if id(parameter) in unit.members), None)


def units_of(model: nn.Module) -> list[Unit]:
    """In an order that is the same on every rank."""
    own = set(map(id, model.parameters()))
    return sorted((unit for unit in _units if own & unit.members), key=lambda unit: unit.name)


def _unload_adapters(call: Call) -> Any:
    """An engine cannot follow a model that loses parameters, and training has ended anyway."""
    units = units_of(call["self"])
    merged = call.run()
    if units and _lone_calls.all_came("unload the adapters"):
        for unit in units:
            unit.close()
    return merged


def _cast_trained(call: Call) -> Any:
    """Scripts cast a trained model to save it, often on rank 0 alone. That ends its training."""
    parameters = [each for each in call["self"].parameters() if _C.has_engine(each)]
    if parameters and (unit := unit_of(parameters[0])) and unit.sharded.last_step:
        dtype = call["fn"](torch.empty(0, dtype=parameters[0].dtype)).dtype
        if dtype != parameters[0].dtype:
            ids = [info.id for each in parameters if (info := _C.info(each))]
            _lone_calls.on_all_ranks(unit.name, "cast", ids, _C.dtype_name(dtype, "the model"))
    return call.run()


@functools.cache
def _install() -> None:
    Patch(nn.Module, "_apply", ["self", "fn"], _cast_trained, _lone_calls.are_allowed).install()

    def patch(tuners: Any) -> None:
        Patch(
            tuners.BaseTuner,
            "_unload_and_optionally_merge",
            ["self"],
            _unload_adapters,
            lambda: True,
        ).install()

    after_import("peft.tuners.tuners_utils", patch)


def _remove_all(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()


class _TrainersOptimizer(Optimizer):
    _saves_at_any_time = True


class _AutocastOptimizer(_TrainersOptimizer):
    _has_fp16_autocast = True


class Unit:
    """A model under one zs.Optimizer. Making it is collective, and closes the model's earlier unit.

    With no optimizers, the model only gets the config's placement and prefetching.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[HostedOptimizer],
        config: JobConfig,
        *,
        has_fp16_autocast: bool = False,
        **options: Any,
    ) -> None:
        _install()
        given = [each.optimizer for each in optimizers]
        if any(isinstance(each, _fused.AdamW8bit) for each in given):
            config = JobConfig(config)
            config.values["optimizer"] = {"type": "AdamW8bit"}
        sharding = config.sharding()
        for earlier in units_of(model):
            earlier.close()
        kind = _AutocastOptimizer if has_fp16_autocast else _TrainersOptimizer
        self.sharded = kind(model, given or [optim.SGD([{"params": []}])], sharding, **options)
        self.model, self.trains = model, bool(given)
        self.stage = config.get("zero_optimization.stage", 3)
        self.hooks: list[Any] = []  # On the parameters, for as long as the unit lasts.
        self._unhook = weakref.finalize(self, _remove_all, self.hooks)
        self.members = set(map(id, model.parameters()))
        infos = filter(None, map(_C.info, model.parameters()))
        self.name = f"unit {min((each.id for each in infos), default=0):010}"
        _lone_calls.targets[self.name] = self
        _units.add(self)
        for index, each in enumerate(optimizers):
            each.unit, each.index = self, index

    def add(self, hosted: HostedOptimizer) -> None:
        """Collective. Takes one more optimizer, for other parameters of the model."""
        client = self.sharded._client
        hosted.unit, hosted.index = self, len(client.optimizers)
        client.optimizers.append(hosted.optimizer)
        client.hand_over_state(self.sharded.engine._native)

    @contextlib.contextmanager
    def only(self, index: int) -> Iterator[Optimizer]:
        """In this block, the zs.Optimizer has just one of the optimizers."""
        client = self.sharded._client
        everyone, client.optimizers = client.optimizers, [client.optimizers[index]]
        try:
            yield self.sharded
        finally:
            client.optimizers = everyone

    def state_dict(self, index: int) -> dict[str, Any]:
        with self.only(index) as sharded:
            return sharded.state_dict()

    def save(self, folder: str) -> None:
        self.sharded.save_checkpoint(folder, keep_last=1)

    def cast(self, ids: list[int], dtype: str) -> None:
        """Closes the unit, and converts the parameters that have these IDs."""
        wanted = set(ids)
        chosen = [p for p in self.model.parameters() if (info := _C.info(p)) and info.id in wanted]
        self.close()
        nn.ParameterList(chosen).to(_C.dtype_named(dtype, "the model"))

    @property
    def is_closed(self) -> bool:
        return self not in _units

    def close(self) -> None:
        _units.discard(self)
        self._unhook()
        self.sharded.close()


class HostedOptimizer(optim.Optimizer):  # type: ignore[misc]
    """What a trainer steps in place of the program's optimizer.

    Attributes:
        optimizer: The program's own, whose other public attributes show through.
        unit: None until it has been given to one. Until then, this is only the program's optimizer.
    """

    def __init__(self, optimizer: optim.Optimizer) -> None:
        if callable(getattr(optimizer, "train", None)):
            raise Error(
                f"{type(optimizer).__name__} swaps the weights in train() and eval(), from state "
                "that is spread over the ranks here. Use an optimizer with a schedule."
            )
        self.optimizer = optimizer
        self.unit: Unit | None = None
        self.index = 0
        self.step_was_skipped = False
        # The base class would make groups of its own.
        self.__setstate__({"defaults": optimizer.defaults})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    @property
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups  # type: ignore[no-any-return]

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.unit.sharded.state if self.unit else self.optimizer.state

    def add_param_group(self, param_group: Group) -> None:
        if self.unit is None:
            return self.optimizer.add_param_group(param_group)  # type: ignore[no-any-return]
        with self.unit.only(self.index) as sharded:
            return sharded.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self.unit is None:
            return self.optimizer.step(closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        with self.unit.only(self.index) as sharded:
            sharded.step()
        self.step_was_skipped = sharded.step_was_skipped
        return loss

    def state_dict(self) -> dict[str, Any]:
        if self.unit is None:
            return self.optimizer.state_dict()  # type: ignore[no-any-return]
        return _lone_calls.on_all_ranks(self.unit.name, "state_dict", self.index)  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.unit is None:
            return self.optimizer.load_state_dict(state_dict)  # type: ignore[no-any-return]
        with self.unit.only(self.index) as sharded:
            return sharded.load_state_dict(state_dict)
