"""`deepspeed.zero`. Importing it gives sharded parameters `ds_id` and the like."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from zeroshard import _C, _hosting, _parameters
from zeroshard._config import ConfigLike
from zeroshard._job_config import JobConfig
from zeroshard._scope import ZeroInit
from zeroshard.deepspeed._setup import init_distributed, missing_name, refuse

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unregister_external_parameter",
]


class ZeroParamStatus(enum.Enum):
    """The values of a parameter's `ds_status`."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class _Scope(ZeroInit):
    _follows_rank_0 = True


def Init(
    module: nn.Module | None = None,
    *,
    config_dict_or_path: ConfigLike | None = None,
    config: ConfigLike | None = None,
    enabled: bool = True,
    dtype: torch.dtype | None = None,
    remote_device: str | None = None,
    mem_efficient_linear: bool = True,
    pin_memory: bool = False,
    data_parallel_group: Any = None,
    **others: Any,
) -> contextlib.AbstractContextManager[Any]:
    """A `ZeroInit` in which rank 0's initializers count. A `module` is sharded at once."""
    if not enabled:
        return contextlib.nullcontext()
    init_distributed()
    is_subgroup = data_parallel_group not in (None, torch.distributed.group.WORLD)
    refuse("zero.Init", data_parallel_group=is_subgroup, **others)
    source = config if config_dict_or_path is None else config_dict_or_path
    settings = JobConfig({} if source is None else source)
    if remote_device in ("cpu", "nvme") and not settings.get("zero_optimization.offload_param"):
        settings.set("zero_optimization.offload_param.device", remote_device)
        settings.set("zero_optimization.stage", 3)
    scope = _Scope(settings.sharding() if settings.values else None, dtype=dtype)
    if module is not None:
        with scope:
            _parameters.shard(module)
    return scope


class _ForgettingGuard(_parameters.GatheredParameters):
    """Ends as if it had failed, which undoes its writes."""

    def __exit__(self, *failure: object) -> None:
        super().__exit__(Exception)


def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> contextlib.AbstractContextManager[Any]:
    """A `zeroshard.GatheredParameters`. Without `modifier_rank`, writes last only for the block."""
    if not enabled or params is None:
        return contextlib.nullcontext()
    given = [params] if isinstance(params, torch.Tensor) else params
    tensors = [each for each in given if each is not None]
    if modifier_rank is not None or any(map(_C.is_quantized, tensors)):
        return _parameters.GatheredParameters(tensors, modifier_rank)
    # Below stage 3, DeepSpeed's weights are ordinary ones, and a write to them lasts.
    sharded = [each for each in tensors if getattr(_hosting.unit_of(each), "stage", 3) == 3]
    return _ForgettingGuard(sharded, 0)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Does nothing, since every use of a parameter is seen, in whichever module."""


unregister_external_parameter = register_external_parameter


def _attribute(name: str, read: Callable[[torch.Tensor, _parameters.ShardInfo], Any]) -> None:
    def get(parameter: torch.Tensor) -> Any:
        shard = _parameters.info(parameter)
        if shard is None or name in vars(parameter):
            return vars(parameter)[name] if name in vars(parameter) else _absent(name)
        return read(parameter, shard)

    # DeepSpeed itself assigns these attributes, and may be in use in the same process.
    setattr(nn.Parameter, name, property(get, lambda self, value: vars(self).update({name: value})))


def _status(parameter: torch.Tensor, shard: _parameters.ShardInfo) -> ZeroParamStatus:
    is_sharded = _C.prepare_access(parameter) == _C.Access.SHARDED
    return ZeroParamStatus.NOT_AVAILABLE if is_sharded else ZeroParamStatus.AVAILABLE


def _absent(name: str) -> Any:
    raise AttributeError(f"this parameter is not sharded, so it has no {name}")


_attribute("ds_id", lambda parameter, shard: shard.id)
_attribute("ds_numel", lambda parameter, shard: parameter.numel())
_attribute("ds_shape", lambda parameter, shard: parameter.shape)
_attribute("ds_tensor", lambda parameter, shard: _parameters.local_shard(parameter))
_attribute("ds_status", _status)
_attribute("partition_numel", lambda parameter, shard: lambda: shard.numel)


def __getattr__(name: str) -> Any:
    raise missing_name(f"deepspeed.zero.{name}")
