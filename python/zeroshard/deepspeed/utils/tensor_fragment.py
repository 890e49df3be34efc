"""Reads and writes one parameter's master weights, gradient and optimizer state.

All these calls are collective. A *local* tensor is this rank's range of the flattened whole one.
A read gives None for a parameter that no engine trains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from zeroshard import _C, _hosting
from zeroshard._engine import Engine
from zeroshard._error import Error
from zeroshard._parameters import GatheredParameters, info


def _engine_of(param: Tensor) -> Engine | None:
    unit = _hosting.unit_of(param)
    return unit.sharded.engine if unit and unit.trains and param.requires_grad else None


def _trainer_of(param: Tensor) -> Engine:
    if (engine := _engine_of(param)) is None:
        raise Error(
            "no engine trains this parameter. Give its model to deepspeed.initialize first."
        )
    return engine


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """Returns a copy of the master weights."""
    return _C.whole_master(param).float() if _engine_of(param) else None


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    """Gives the master weights and the weights rank 0's values."""
    with GatheredParameters(param, source_rank=0), torch.no_grad():
        param.copy_(value.view(param.shape))


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Returns a copy of the mean gradient since the last update."""
    engine = _engine_of(param)
    return engine.gradient(param) if engine and param.grad is not None else None


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    """Replaces the gradient. Every rank must give the same values."""
    _trainer_of(param)
    if param.grad is None:
        raise Error("this parameter has no gradient. Call this between backward and step.")
    param.grad.copy_(value.view(param.shape))


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    """Replaces each gradient with `update_func(gradient, parameter)`."""
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Returns a copy of one state, such as "exp_avg"."""
    engine = _engine_of(param)
    return engine.optimizer_state(param).get(optim_state_key) if engine else None


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Replaces one state. Every rank must give the same values."""
    engine = _trainer_of(param)
    state = engine.optimizer_state(param)
    if optim_state_key not in state:
        raise Error(f"the optimizer has no `{optim_state_key}`. Use one of: {', '.join(state)}.")
    state[optim_state_key] = value.view(param.shape)
    engine._native.load_optimizer_state(param, list(state.items()))


def _own_part(param: Tensor, whole: Tensor | None) -> Tensor | None:
    shard = info(param)
    if whole is None or shard is None:
        return None
    return whole.view(-1)[shard.offset : shard.offset + shard.numel].clone()


def _joined(param: Tensor, own: Tensor) -> Tensor:
    # With copies of each shard, the first ranks have all the parts.
    return torch.cat(_trainer_of(param).mesh().all_gather(own.reshape(-1)))[: param.numel()]


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    """Returns this rank's part of the master weights."""
    return _own_part(param, safe_get_full_fp32_param(param))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """Returns this rank's part of the gradient."""
    return _own_part(param, safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Returns this rank's part of one state."""
    return _own_part(param, safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    """Replaces this rank's part of the master weights."""
    safe_set_full_fp32_param(param, _joined(param, value))


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    """Replaces this rank's part of the gradient."""
    safe_set_full_grad(param, _joined(param, value))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    """Replaces this rank's part of one state."""
    safe_set_full_optimizer_state(param, _joined(param, value), optim_state_key)
