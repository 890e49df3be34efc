"""`deepspeed.comm`, which is `torch.distributed` with a few more names."""

from __future__ import annotations

import os
from typing import Any

import torch.distributed as dist

from zeroshard.deepspeed._setup import init_distributed

__all__ = ["get_local_rank", "get_world_group", "init_distributed"]


def get_local_rank() -> int:
    """Returns this rank's index on its host."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> Any:
    """Returns the group of all ranks."""
    return dist.group.WORLD


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(dist, name)
