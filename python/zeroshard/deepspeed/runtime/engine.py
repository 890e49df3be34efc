"""`deepspeed.runtime.engine`."""

from zeroshard.deepspeed._engine import DeepSpeedEngine

__all__ = ["DeepSpeedEngine"]
