"""Lets an engine do the work of a torch.optim optimizer that a program has made for its model.

The optimizer object never takes a step. Its class and settings choose the engine's update, and a
scheduler goes on writing learning rates into its groups, where the engine reads them.
"""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, optim

from ._engine_types import ParameterGroup
from ._error import Error

# Only these give the same result on a flat shard as on the whole parameter.
_ELEMENTWISE = (
    optim.AdamW,
    optim.Adam,
    optim.SGD,
    optim.Adadelta,
    optim.Adagrad,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
)


def _shared_settings(optimizer: optim.Optimizer) -> dict[str, Any]:
    """The settings other than those that an engine's groups can have."""
    own = {"lr", "weight_decay", "foreach", "fused", "capturable", "differentiable"}
    first, *others = (
        {key: group[key] for key in optimizer.defaults.keys() - own}
        for group in optimizer.param_groups
    )
    if any(other != first for other in others):
        raise Error(
            "the optimizer's groups differ in more than lr and weight_decay, which an engine's "
            "groups cannot. Give them the same other settings."
        )
    return first


def left_out_of(groups: list[ParameterGroup], model: nn.Module) -> list[torch.Tensor]:
    listed = {id(each) for group in groups for each in group.parameters}
    return [
        each for each in model.parameters() if id(each) not in listed and each.is_floating_point()
    ]


class TorchOptimizer:
    """Translates an optimizer into an engine's config and arguments."""

    def __init__(self, optimizer: optim.Optimizer, model: nn.Module) -> None:
        if type(optimizer) not in _ELEMENTWISE:
            raise Error(
                f"{type(optimizer).__name__} is not known to update every element independently, "
                f"so it cannot be sharded. Use one of torch.optim's "
                f"{', '.join(kind.__name__ for kind in _ELEMENTWISE)}."
            )
        if any(float(state.get("step", 1)) for state in optimizer.state.values() if state):
            raise Error("the optimizer has state, which the engine would lose. Make a new one.")
        self.optimizer = optimizer
        self._settings = _shared_settings(optimizer)
        self._base_rates = [
            float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups
        ]
        self._decays = [group["weight_decay"] for group in optimizer.param_groups]
        self.groups = [
            ParameterGroup(group["params"], rate, group["weight_decay"])
            for group, rate in zip(optimizer.param_groups, self._base_rates, strict=True)
            if group["params"]
        ]
        self.excluded = left_out_of(self.groups, model)

    def config_section(self) -> dict[str, Any] | None:
        """The config's `optimizer`, or None if the engine has no such update of its own."""
        settings = self._settings
        if settings.get("maximize") or settings.get("amsgrad"):
            return None
        if isinstance(self.optimizer, optim.SGD):
            keys = ("momentum", "dampening", "nesterov")
            return {"type": "SGD", "params": {key: settings[key] for key in keys}}
        if not isinstance(self.optimizer, optim.Adam):
            return None
        params = {"betas": [float(beta) for beta in settings["betas"]], "eps": settings["eps"]}
        if settings["decoupled_weight_decay"]:
            return {"type": "AdamW", "params": params}
        return {"type": "Adam", "params": {**params, "adam_w_mode": False}}

    def factory(self) -> Callable[[ParameterGroup], optim.Optimizer] | None:
        """The engine's `optimizer` argument."""
        if self.config_section() is not None:
            return None
        kind = type(self.optimizer)
        accepted = inspect.signature(kind).parameters
        settings = {key: value for key, value in self._settings.items() if key in accepted}
        return lambda group: kind(
            group.parameters, lr=group.learning_rate, weight_decay=group.weight_decay, **settings
        )

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def set_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def schedule(self, updates: int) -> float:
        """The engine's `schedule` argument."""
        pairs = list(zip(self.rates(), self._base_rates, strict=False))
        factor = next((rate / base for rate, base in pairs if base), 1.0)
        if (
            any(not math.isclose(rate, base * factor) for rate, base in pairs)
            or _shared_settings(self.optimizer) != self._settings
            or [group["weight_decay"] for group in self.optimizer.param_groups] != self._decays
        ):
            raise Error(
                "the optimizer's groups or settings have changed, or their learning rates have "
                "changed by different factors. Use a schedule that scales all rates alike."
            )
        return factor

    def replace_step(self, step: Callable[[], object]) -> None:
        """Makes `optimizer.step()` call `step`, in a form that PyTorch's schedulers accept."""

        def method(optimizer: torch.optim.Optimizer) -> None:
            optimizer._opt_called = True
            step()

        method.__dict__["_wrapped_by_lr_sched"] = True
        self.optimizer.step = types.MethodType(method, self.optimizer)
