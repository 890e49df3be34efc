"""Gives the head of a transformers model logits that its loss takes a tile at a time."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn

from .._error import Error
from . import _ulysses
from ._logits import Head, Logits
from ._modules import Forward, is_new, name_of, settings_of, transformers_in, wrap_forward

# The stock loss has this many times the bytes of the logits, in copies and gradients.
_COPIES = 8


class _State(threading.local):
    computing_loss: str | None = None  # The model whose call has been given labels.


_state = _State()


def _refuse_in_loss() -> None:
    if _state.computing_loss:
        raise Error(
            f'the config has "zeroshard.tiled_loss", but {_state.computing_loss} does more with '
            "its logits than a scaling, a soft cap and a cross-entropy. Remove the key."
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_head(layer: nn.Linear, forward: Forward, hidden: torch.Tensor) -> Any:
    asked = settings_of(layer)
    divides = asked.parallel_size > 1 and _ulysses.has_divided()
    # The logits of a few tokens, as in generation, take less memory than the head does.
    is_few = _COPIES * hidden.shape[:-1].numel() <= hidden.shape[-1]
    if not divides and (is_few or not asked.tiled_loss):
        return forward(hidden)
    return Logits.of(Head(layer, divides, _refuse_in_loss), hidden)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(model: nn.Module, _: object, options: dict[str, Any]) -> None:
    if options.get("labels") is not None and settings_of(model).tiled_loss:
        _state.computing_loss = type(model).__name__


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(*_: object) -> None:
    _state.computing_loss = None


def prepare(model: nn.Module) -> str | None:
    """Returns the problem, if there is one."""
    problem: str | None = f"{name_of(model)} has no linear head of a transformers language model"
    for each in transformers_in(model):
        head = each.get_output_embeddings()
        # PEFT's `modules_to_save` has a copy of the head beside the original.
        for layer in head.modules() if isinstance(head, nn.Module) else ():
            if hasattr(layer, "lora_A"):
                return f"the head of {name_of(each)} has an adapter"
            if type(layer) is nn.Linear:
                wrap_forward(layer, _run_head)
                problem = None
        if head is not None and is_new(each, "loss"):
            each.register_forward_pre_hook(_begin, with_kwargs=True)
            each.register_forward_hook(_end, always_call=True, prepend=True)
    return problem
