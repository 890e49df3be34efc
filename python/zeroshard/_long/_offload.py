"""Sends what autograd saves in a model's blocks to host memory."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from .. import _C
from .._saved_tensors import Untouched
from ._modules import is_block, is_new, settings_of, transformers_in


class _Open(threading.local):
    def __init__(self) -> None:
        self.hooks: list[tuple[nn.Module, saved_tensors_hooks]] = []


_open = _Open()


def _pack(tensor: torch.Tensor) -> Any:
    suits = _C.OffloadedActivation.suits(tensor)
    return _C.OffloadedActivation.start(tensor) if suits else Untouched(tensor)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(module: nn.Module, *_: object) -> None:
    if settings_of(module).offload_activations and next(module.parameters()).is_cuda:
        hooks = saved_tensors_hooks(_pack, lambda saved: saved.fetch())
        hooks.__enter__()
        _open.hooks.append((module, hooks))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end(module: nn.Module, *_: object) -> None:
    if _open.hooks and _open.hooks[-1][0] is module:
        _open.hooks.pop()[1].__exit__()


def prepare(model: nn.Module) -> None:
    """Under activation checkpointing, a block saves only its inputs.

    transformers' models get that turned on. Any other model offloads whatever it saves.
    """
    blocks = []
    for each in transformers_in(model):
        if not each.supports_gradient_checkpointing:
            continue
        own = list(filter(is_block, each.modules()))
        if not any(block.gradient_checkpointing for block in own):
            # transformers 5.23 renamed the method.
            enable = getattr(each, "activation_checkpointing_enable", None)
            (enable or each.gradient_checkpointing_enable)({"use_reentrant": False})
        blocks += own
    for module in blocks or [model]:
        if is_new(module, "offload"):
            module.register_forward_pre_hook(_begin)
            module.register_forward_hook(_end, always_call=True)
