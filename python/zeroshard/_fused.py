"""Optimizers of a config that torch.optim lacks, as objects with `param_groups`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import optim

from . import _C
from ._error import Error

_ADAM, _SGD = 0, 1


class Fused(optim.Optimizer):  # type: ignore[misc]
    """Names one of zeroshard's kernels. Its groups may change the rule's numbers."""

    rule: _C.Rule

    def settings(self, group: dict[str, Any]) -> _C.GroupSettings:
        rule = _C.Rule(self.rule)
        for key in ("betas", "eps", "momentum", "bias_correction"):
            if key in group:
                setattr(rule, key, group[key])
        return _C.GroupSettings(float(group["lr"]), float(group["weight_decay"]), rule)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise Error(
            f"{type(self).__name__} runs only on shards. Call the `step` of the engine or the "
            "zs.Optimizer that you have given it to."
        )


class FusedAdam(Fused):
    """Adam, with the arguments and defaults of DeepSpeed's class of this name."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise Error("FusedAdam has no amsgrad. Use torch.optim.AdamW.")
        self.rule = _C.Rule()
        self.rule.decoupled_decay = adam_w_mode
        rates = {"lr": lr, "weight_decay": weight_decay, "betas": tuple(betas), "eps": eps}
        super().__init__(params, {**rates, "bias_correction": bias_correction})


class AdamW8bit(FusedAdam):
    """AdamW with 8-bit moments."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rule.has_8bit_moments = True


class Muon(Fused):
    """Muon for the matrices, and AdamW for the other parameters."""

    def __init__(self, params: Iterable[Any], lr: float, rule: _C.Rule) -> None:
        self.rule = rule
        defaults = {"lr": lr, "weight_decay": rule.weight_decay, "momentum": rule.momentum}
        super().__init__(params, defaults)


def optimizer_for(rule: _C.Rule, parameters: Iterable[Any], rate: float) -> optim.Optimizer:
    decay = rule.weight_decay
    if rule.kind == _SGD:
        return optim.SGD(parameters, rate, rule.momentum, rule.dampening, decay, rule.nesterov)
    if rule.kind != _ADAM:
        return Muon(parameters, rate, rule)
    kind = AdamW8bit if rule.has_8bit_moments else FusedAdam
    first, second = rule.betas
    return kind(
        parameters,
        rate,
        rule.bias_correction,
        (first, second),
        rule.eps,
        rule.decoupled_decay,
        decay,
    )
