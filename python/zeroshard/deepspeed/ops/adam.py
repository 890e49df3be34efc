"""`deepspeed.ops.adam`. Both classes name one kernel, which runs where the state is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from zeroshard._fused import FusedAdam
from zeroshard.deepspeed._setup import refuse

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]


class DeepSpeedCPUAdam(FusedAdam):
    """Adam, with the arguments of DeepSpeed's class of this name."""

    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        refuse("DeepSpeedCPUAdam", fp32_optimizer_states=not fp32_optimizer_states)
        options = (bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad)
        super().__init__(model_params, lr, *options)
