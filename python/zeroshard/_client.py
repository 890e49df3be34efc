"""Shows the groups of a program's torch.optim optimizers to an engine, at each step."""

from __future__ import annotations

import base64
from typing import Any

import torch
from torch import Tensor, optim

from . import _C, _optimizer_state, _plugin, _reach
from ._error import Error
from ._extra_state import pickled, unpickled
from ._fused import Fused
from ._names import NamedTensors

Group = dict[str, Any]

_MUON = getattr(optim, "Muon", None)
_MUON_SCALES = {None: 0, "original": 0, "match_rms_adamw": 1, "spectral_unclamped": 2}


def _fused(optimizer: optim.Optimizer, group: Group) -> _C.GroupSettings | None:
    """The group's settings, if zeroshard has a kernel for them."""
    if isinstance(optimizer, Fused):
        return optimizer.settings(group)
    kind = type(optimizer)
    if kind not in (optim.Adam, optim.AdamW, optim.SGD, _MUON):
        return None
    if group.get("maximize") or group.get("amsgrad"):
        return None
    rates = (float(group["lr"]), float(group["weight_decay"]))
    if kind is optim.SGD:
        return _C.GroupSettings.sgd(
            *rates, group["momentum"], group["dampening"], group["nesterov"]
        )
    if kind is _MUON:
        iteration = (group["ns_coefficients"], group["ns_steps"], group["eps"])
        scale = _MUON_SCALES[group["adjust_lr_fn"]]
        return _C.GroupSettings.muon(
            *rates, group["momentum"], group["nesterov"], scale, *iteration
        )
    betas = [float(each) for each in group["betas"]]
    return _C.GroupSettings.adam(*rates, group["decoupled_weight_decay"], betas, group["eps"])


class Client:
    """It must not refer to what owns the engine, which could then never be freed."""

    def __init__(
        self,
        optimizers: list[optim.Optimizer],
        elementwise: bool = False,
        whole_model: bool = False,
    ) -> None:
        for each in optimizers:
            if not isinstance(each, optim.Optimizer):
                raise Error(f"{each!r} is no torch.optim.Optimizer. Make one for the parameters.")
        self.optimizers = optimizers
        self._promises = (elementwise, whole_model)
        self._plugins: dict[int, tuple[_plugin.Plugin, _C.Plugin]] = {}
        # An optimizer that cannot be used is refused before the model changes.
        self.groups()

    def _plugin_of(self, optimizer: optim.Optimizer) -> tuple[_plugin.Plugin, _C.Plugin]:
        if id(optimizer) not in self._plugins:
            plugin = _plugin.Plugin(optimizer, _reach.reach_of(optimizer, *self._promises))
            self._plugins[id(optimizer)] = (plugin, _plugin.native(plugin))
        return self._plugins[id(optimizer)]

    def groups(self) -> list[tuple[list[Tensor], _C.GroupSettings]]:
        return [
            (
                group["params"],
                _fused(optimizer, group)
                or _C.GroupSettings.plugged(
                    float(group.get("lr") or 0), self._plugin_of(optimizer)[1]
                ),
            )
            for optimizer in self.optimizers
            for group in optimizer.param_groups
        ]

    def save_settings(self) -> str:
        settings = [_plugin.read_settings(each) for each in self.optimizers]
        return base64.b64encode(
            bytes(pickled("the optimizer's settings", settings).tolist())
        ).decode()

    def load_settings(self, saved: str) -> None:
        if saved.startswith("["):  # A C++ program saves only its rates.
            return
        data = torch.frombuffer(bytearray(base64.b64decode(saved)), dtype=torch.uint8)
        for optimizer, settings in zip(self.optimizers, unpickled(data), strict=False):
            _plugin.write_settings(optimizer, settings)

    def encode(self, optimizer: optim.Optimizer, group: Group, state: Group) -> NamedTensors:
        """One parameter's whole state, as the engine takes it."""
        if _fused(optimizer, group):
            return _optimizer_state.encode(state, type(optimizer).__name__, is_whole=False)
        return self._plugin_of(optimizer)[0].encode(state) if state else []

    def decode(self, optimizer: optim.Optimizer, group: Group, tensors: NamedTensors) -> Group:
        """The inverse, in the form that the optimizer itself has."""
        if not _fused(optimizer, group):
            return self._plugin_of(optimizer)[0].decode(tensors)
        state = dict(tensors)
        step = state.pop("step", torch.zeros(()))
        if step == 0:
            return {}
        return (
            {"step": step.float(), **state} if isinstance(optimizer, (optim.Adam, Fused)) else state
        )

    def hand_over_state(self, engine: _C.Engine) -> None:
        """Collective. Moves the state that the optimizers hold into the engine."""
        for optimizer in self.optimizers:
            parts = _plugin.parts_of(optimizer).items()
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    state = {
                        prefix + key: value
                        for prefix, part in parts
                        for key, value in part.state.pop(parameter, {}).items()
                    }
                    if state:
                        engine.load_optimizer_state(parameter, self.encode(optimizer, group, state))
