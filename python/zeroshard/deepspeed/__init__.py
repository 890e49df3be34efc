"""DeepSpeed's core calls on zeroshard: write `import zeroshard.deepspeed as deepspeed`.

A name or an argument that is not supported raises an error that says so.
"""

from __future__ import annotations

from typing import Any

from . import zero
from ._engine import DeepSpeedEngine, initialize
from ._setup import add_config_arguments, init_distributed, missing_name

__all__ = ["DeepSpeedEngine", "add_config_arguments", "init_distributed", "initialize", "zero"]


def __getattr__(name: str) -> Any:
    raise missing_name(f"deepspeed.{name}")
