"""`deepspeed.zero`. Importing it gives sharded parameters `ds_id`, `ds_numel` and `ds_shape`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .. import _parameters
from .._config import ConfigLike
from .._scope import ZeroInit
from ._setup import init_distributed, missing_name, refuse

__all__ = ["GatheredParameters", "Init"]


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
    **others: Any,
) -> contextlib.AbstractContextManager[Any]:
    """A `ZeroInit`. If a `module` is given, that module is sharded at once."""
    if not enabled:
        return contextlib.nullcontext()
    refuse("zero.Init", remote_device=remote_device not in (None, "none"), **others)
    init_distributed()
    scope = ZeroInit(config if config_dict_or_path is None else config_dict_or_path, dtype=dtype)
    if module is not None:
        with scope:
            _parameters.shard(module)
    return scope


def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> contextlib.AbstractContextManager[Any]:
    """A `zeroshard.GatheredParameters`. No `fwd_module` is needed, since every use is seen."""
    if not enabled:
        return contextlib.nullcontext()
    return _parameters.GatheredParameters(params, modifier_rank)


def _attribute(name: str, read: Callable[[torch.Tensor, _parameters.ShardInfo], Any]) -> None:
    def get(parameter: torch.Tensor) -> Any:
        shard = _parameters.info(parameter)
        if shard is None or name in vars(parameter):
            return vars(parameter)[name] if name in vars(parameter) else _absent(name)
        return read(parameter, shard)

    # DeepSpeed itself assigns these attributes, and may be in use in the same process.
    setattr(nn.Parameter, name, property(get, lambda self, value: vars(self).update({name: value})))


def _absent(name: str) -> Any:
    raise AttributeError(f"this parameter is not sharded, so it has no {name}")


_attribute("ds_id", lambda parameter, shard: shard.id)
_attribute("ds_numel", lambda parameter, shard: parameter.numel())
_attribute("ds_shape", lambda parameter, shard: parameter.shape)


def __getattr__(name: str) -> Any:
    raise missing_name(f"deepspeed.zero.{name}")
