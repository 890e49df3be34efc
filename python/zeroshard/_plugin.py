"""Runs an optimizer of torch.optim, for which zeroshard has no kernel, on plain tensors.

During a step, the optimizer's groups hold a *stand-in* in place of each parameter that this rank
updates: its shard, or the whole tensor. src/optim/plugin.h describes the calls.
"""

from __future__ import annotations

import collections
import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from . import _C, _optimizer_state
from ._engine_types import ParameterGroup
from ._error import Error
from ._names import NamedTensors

_ELEMENTWISE = {
    *(optim.AdamW, optim.Adam, optim.SGD, optim.Adadelta, optim.Adagrad, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.ASGD),
}
_MEMBERS = ("params", "param_names")
Settings = list[dict[str, Any]]


class Reach(enum.IntEnum):
    ELEMENT = 0
    TENSOR = 1
    MODEL = 2


class Item(NamedTuple):
    parameter: Tensor
    weight: Tensor
    gradient: Tensor
    rate: float
    weight_decay: float
    loaded: NamedTensors | None


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def parts_of(optimizer: optim.Optimizer) -> dict[str, optim.Optimizer]:
    """The optimizer and those that it wraps, by the prefix of their state's keys."""
    inner = {f"{k}.": v for k, v in vars(optimizer).items() if isinstance(v, optim.Optimizer)}
    return {"": optimizer, **inner}


def _is_setting(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_setting, value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _places_of_settings(optimizer: optim.Optimizer) -> Settings:
    parts = parts_of(optimizer).values()
    groups = {id(group): group for part in parts for group in part.param_groups}
    return [*map(vars, parts), *groups.values()]


def _copy(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)(map(_copy, value))
    return value.detach().clone() if isinstance(value, Tensor) else value


def read_settings(optimizer: optim.Optimizer) -> Settings:
    """The numbers in the optimizer and its groups, such as rates and counts of steps."""
    return [
        {
            key: _copy(value)
            for key, value in place.items()
            if key not in _MEMBERS
            and key not in ("_opt_called", "param_groups")
            and _is_setting(value)
        }
        for place in _places_of_settings(optimizer)
    ]


def write_settings(optimizer: optim.Optimizer, settings: Settings) -> None:
    for place, values in zip(_places_of_settings(optimizer), settings, strict=False):
        place.update({key: _copy(value) for key, value in values.items()})


class Plugin:
    """One optimizer. Each turn of a step begins with the settings that the first turn found."""

    def __init__(self, optimizer: optim.Optimizer, reach: Reach) -> None:
        self.optimizer, self.reach = optimizer, reach
        self.name = type(optimizer).__name__
        self.stand_ins: dict[int, Tensor] = {}
        self._parts = parts_of(optimizer)
        self._states: dict[str, Any] = {key: collections.defaultdict(dict) for key in self._parts}
        self._before: Settings = []

    def step(self, given: list[tuple[Any, ...]], is_first_turn: bool) -> None:
        items = {id(each[0]): Item(*each) for each in given}
        if self.reach == Reach.MODEL and not items:
            return
        if is_first_turn:
            self._before = read_settings(self.optimizer)
        else:
            now = read_settings(self.optimizer)
            for index, place in enumerate(_places_of_settings(self.optimizer)):
                for key in now[index].keys() - self._before[index].keys():
                    del place[key]
            write_settings(self.optimizer, self._before)
        with self._standing_in(items):
            type(self.optimizer).step(self.optimizer)

    def state(self, parameter: Tensor) -> NamedTensors:
        stand_in = self.stand_ins.get(id(parameter))
        state = {
            prefix + key: value
            for prefix, states in self._states.items()
            for key, value in states.get(stand_in, {}).items()
        }
        return self.encode(state) if state else []

    def encode(self, state: dict[str, Any]) -> NamedTensors:
        return _optimizer_state.encode(state, self.name, is_whole=self.reach != Reach.ELEMENT)

    def decode(self, tensors: NamedTensors) -> dict[str, Any]:
        return _optimizer_state.decode(tensors, keeps_scalars=is_elementwise(self.optimizer))

    def _load(self, item: Item, stand_in: Tensor) -> None:
        groups = self.optimizer.param_groups
        counts_on_device = any(each.get("capturable") or each.get("fused") for each in groups)
        for states in self._states.values():
            states.pop(stand_in, None)
        for key, value in self.decode(item.loaded or []).items():
            if isinstance(value, Tensor) and key == "step" and not counts_on_device:
                value = value.cpu()
            elif isinstance(value, Tensor):
                # State from a 16-bit model now belongs to its master weights.
                is_rounded = value.dtype == item.parameter.dtype and value.shape == stand_in.shape
                value = value.to(stand_in.device, stand_in.dtype if is_rounded else None)
            prefix = max((each for each in self._states if key.startswith(each)), key=len)
            self._states[prefix][stand_in][key.removeprefix(prefix)] = value

    def _stand_in_for(self, item: Item) -> Tensor:
        if id(item.parameter) not in self.stand_ins:
            made = self.stand_ins[id(item.parameter)] = nn.Parameter(item.weight)
            vars(made).update(vars(item.parameter))
        stand_in = self.stand_ins[id(item.parameter)]
        stand_in.data, stand_in.grad = item.weight, item.gradient
        if item.loaded is not None:
            self._load(item, stand_in)
        return stand_in

    @contextlib.contextmanager
    def _standing_in(self, items: dict[int, Item]) -> Iterator[None]:
        stand_ins = {key: self._stand_in_for(item) for key, item in items.items()}
        with contextlib.ExitStack() as stack:

            def replace(place: dict[str, Any], key: str, value: Any) -> None:
                stack.callback(place.__setitem__, key, place[key])
                place[key] = value

            for prefix, part in self._parts.items():
                replace(vars(part), "state", self._states[prefix])
            for group in _places_of_settings(self.optimizer)[len(self._parts) :]:
                present = {i: id(p) for i, p in enumerate(group["params"]) if id(p) in items}
                replace(group, "params", [stand_ins[key] for key in present.values()])
                if "param_names" in group:
                    replace(group, "param_names", [group["param_names"][i] for i in present])
                # The config's scheduler may have changed the rate.
                rate = next((items[key].rate for key in present.values()), None)
                if rate is not None and group.get("lr") is not None and rate != float(group["lr"]):
                    replace(group, "lr", rate)
            yield
        for key, stand_in in stand_ins.items():
            if stand_in.data_ptr() != items[key].weight.data_ptr():
                items[key].weight.copy_(stand_in)
            stand_in.grad, stand_in.data = None, stand_in.new_empty(0)


class Plugins:
    """One optimizer for each parameter, from the function that an engine was given."""

    def __init__(
        self, make: Callable[[ParameterGroup], optim.Optimizer], group: _C.GroupSettings
    ) -> None:
        self._make = make
        self._plugins: dict[int, Plugin] = {}
        self.reach = Reach.TENSOR
        weight = torch.zeros(2, 2)
        sample = self._plugin_for(
            Item(weight, weight, weight, group.rate, group.weight_decay, None)
        )
        self.name = sample.name
        self.reach = Reach.ELEMENT if is_elementwise(sample.optimizer) else Reach.TENSOR

    def _plugin_for(self, item: Item) -> Plugin:
        stand_in = nn.Parameter(item.weight)
        optimizer = self._make(ParameterGroup([stand_in], item.rate, item.weight_decay))
        groups = getattr(optimizer, "param_groups", [])
        if [id(each) for group in groups for each in group["params"]] != [id(stand_in)]:
            raise Error(
                "the function given as `optimizer` must return a torch.optim.Optimizer for its "
                "argument's parameters, as `lambda group: torch.optim.RMSprop(group.parameters)`."
            )
        plugin = Plugin(optimizer, self.reach)
        plugin.stand_ins[id(item.parameter)] = stand_in
        for prefix, part in plugin._parts.items():
            plugin._states[prefix] = part.state
        for group in _places_of_settings(optimizer)[len(plugin._parts) :]:
            group["params"] = [item.parameter] * len(group["params"])
        return plugin

    def step(self, given: list[tuple[Any, ...]], is_first_turn: bool) -> None:
        for item in (Item(*each) for each in given):
            if item.loaded is not None or id(item.parameter) not in self._plugins:
                self._plugins[id(item.parameter)] = self._plugin_for(item)
            self._plugins[id(item.parameter)].step(
                [item._replace(loaded=item.loaded or None)], True
            )

    def state(self, parameter: Tensor) -> NamedTensors:
        plugin = self._plugins.get(id(parameter))
        return plugin.state(parameter) if plugin else []


def native(plugin: Plugin | Plugins) -> _C.Plugin:
    return _C.Plugin(plugin, plugin.name, int(plugin.reach))
