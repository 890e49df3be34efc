"""DeepSpeed's public calls on zeroshard: write `import zeroshard.deepspeed as deepspeed`.

A name or an argument that is not supported raises an error that says so.
"""

from __future__ import annotations

from typing import Any

from zeroshard import _switch

from . import accelerator, checkpoint, comm, ops, runtime, utils, zero
from ._engine import DeepSpeedEngine
from ._initialize import initialize
from ._setup import add_config_arguments, init_distributed, missing_name
from .accelerator import get_accelerator
from .runtime import lr_schedules
from .utils import log_dist, logger

__all__ = [
    "DeepSpeedEngine",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "comm",
    "dist",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "logger",
    "lr_schedules",
    "ops",
    "runtime",
    "utils",
    "zero",
]

dist = comm
_switch.take_deepspeed_configs()


def __getattr__(name: str) -> Any:
    raise missing_name(f"deepspeed.{name}")
