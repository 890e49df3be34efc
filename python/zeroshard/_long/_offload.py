"""Sends what autograd saves in a model's blocks to host memory."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from .. import _C, _names
from .._saved_tensors import Untouched
from . import _caches
from ._modules import by_name, is_block, is_new, settings_of, transformers_in


class _Open(threading.local):
    def __init__(self) -> None:
        self.hooks: list[tuple[nn.Module, saved_tensors_hooks]] = []
        self.paused: list[nn.Module] = []  # Whose checkpointing is off for this pass.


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


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin_pass(decoder: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Checkpointing would drop a cache, so a pass that is given one runs without it."""
    if _caches.is_among(by_name(decoder, arguments, options)) and torch.is_grad_enabled():
        _open.paused = _checkpointed_in(decoder)
        for module in _open.paused:
            module.gradient_checkpointing = False


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _end_pass(
    decoder: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: Any = None
) -> None:
    is_training = decoder.training and torch.is_grad_enabled()
    if output is not None and is_training and _checkpointed_in(decoder):
        given = by_name(decoder, arguments, options)
        _caches.mark_dropped(decoder, given, output, "zeroshard.offload_activations")
    while _open.paused:
        _open.paused.pop().gradient_checkpointing = True


def _checkpointed_in(decoder: nn.Module) -> list[nn.Module]:
    return [each for each in decoder.modules() if getattr(each, "gradient_checkpointing", False)]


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
            decoder = _names.unwrapped(each.get_decoder())
            if is_new(decoder, "caches"):
                decoder.register_forward_pre_hook(_begin_pass, with_kwargs=True)
                decoder.register_forward_hook(_end_pass, with_kwargs=True, always_call=True)
        blocks += own
    for module in blocks or [model]:
        if is_new(module, "offload"):
            module.register_forward_pre_hook(_begin)
            module.register_forward_hook(_end, always_call=True)
