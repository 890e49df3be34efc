"""LoRA adapters for any model."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from . import _C, _experts, _libraries
from ._config import StrPath
from ._job import enter_library
from ._model import view_of


def add_lora(
    module: nn.Module,
    rank: int = 8,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Iterable[str] = (),
) -> None:
    """Collective. Freezes the module, and adds a trained adapter to chosen linear layers.

    No layer is replaced. Each chosen layer gains the parameters `lora_A.weight` and
    `lora_B.weight`, and every operation then reads its weight as `W + alpha / rank * B @ A`. Only
    `W.detach()` and `W.data` show the frozen values alone. Call this after loading the weights, and
    before making an `Engine`.

    Args:
        module: The model, which is sharded now if it was not already.
        rank: The inner size of the two matrices.
        alpha: Scales the adapters. The default is twice the rank.
        dropout: The probability with which training drops an element of an adapter's input.
        targets: The names of layers, or the ends of those names, such as "q_proj". The default is
            every linear layer but the model's head, and those whose weight the model reads
            without calling the layer. A stack of experts counts as a layer with its parameter's
            name, such as "experts.down_proj", and gets an adapter only if it is named.
    """
    enter_library()
    _libraries.install()
    names = [targets] if isinstance(targets, str) else list(targets)
    _C.add_lora(view_of(module), _C.LoraOptions(rank, alpha, dropout, names))
    _experts.follow(module)


def load_lora(module: nn.Module, folder: StrPath) -> None:
    """Collective. Loads the adapters in a folder that PEFT or `consolidate` has written.

    If the module has no adapters yet, they are first added with the folder's settings.
    """
    enter_library()
    _libraries.install()
    _C.load_lora(view_of(module), folder)
    _experts.follow(module)
