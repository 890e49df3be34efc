"""What the loaders of transformers and diffusers share inside a scope.

Both build a model on the meta device, and then assign it the tensors that they read. Here each of
those tensors is deferred. The loader's renaming, casting and merging of tensors are recorded, and
in the end each rank reads only its own range of the file.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import nn

from . import _C, _experts, _long, _whole
from ._error import Error
from ._model import view_of

# A script that knows nothing of scopes gets its usual random weights, up to this many elements.
MOST_DRAWN_WHOLE = 1 << 26


class _State(threading.local):
    assigns = False
    draws_as_stock = False


_state = _State()


@contextlib.contextmanager
def assigning() -> Iterator[None]:
    """For code that registers parameters in an order that may differ by rank."""
    before, _state.assigns = _state.assigns, True
    try:
        yield
    finally:
        _state.assigns = before


@contextlib.contextmanager
def drawing_as_stock() -> Iterator[None]:
    """In this block, the weights that a model's files lack are drawn as outside a scope."""
    before, _state.draws_as_stock = _state.draws_as_stock, True
    try:
        yield
    finally:
        _state.draws_as_stock = before


def draws_whole(elements: int) -> bool:
    return _state.draws_as_stock and elements <= MOST_DRAWN_WHOLE


def declare(parameter: torch.Tensor) -> None:
    """Shards a parameter of the open scope, unless `declare_all` will do so later, in order."""
    if not _state.assigns:
        _C.declare_parameter(parameter)
        _whole.note_sharded(parameter)


def declare_all(model: nn.Module) -> None:
    for parameter in model.parameters():
        declare(parameter)


def finish(model: nn.Module) -> None:
    """Reads the shards."""
    _C.finish_loading(view_of(model))
    _experts.follow(model)
    _long.follow(model)


def refuse_placement(*arguments: object) -> None:
    if any(each is not None for each in arguments):
        raise Error(
            "from_pretrained was given a device_map or a tp_plan inside a zs.ZeroInit, which "
            "places the weights itself. Remove the argument, and any torch.set_default_device."
        )


def refuse_quantizer(quantizer: object) -> None:
    if quantizer is not None:
        raise Error(
            f"from_pretrained cannot use {type(quantizer).__name__} inside a zs.ZeroInit. Load the "
            "unquantized weights, and set zeroshard.quantize_frozen in the config."
        )
