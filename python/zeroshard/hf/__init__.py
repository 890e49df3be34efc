"""zeroshard under accelerate, transformers' `Trainer` and TRL, with no change to the script."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._enable import enable
from ._saving import save_pretrained

if TYPE_CHECKING:
    from ._subclass import Trainer

__all__ = ["Trainer", "enable", "save_pretrained"]


def __getattr__(name: str) -> Any:
    # A script may set transformers' variables after this module has been imported.
    if name != "Trainer":
        raise AttributeError(f"zeroshard.hf has no {name}")
    return importlib.import_module("._subclass", __name__).Trainer
