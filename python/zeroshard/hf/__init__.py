"""transformers' `Trainer` on zeroshard's engine, and `save_pretrained` for sharded models."""

from ._saving import save_pretrained
from ._trainer import Trainer

__all__ = ["Trainer", "save_pretrained"]
