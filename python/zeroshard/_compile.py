"""Keeps a compiled module's parameters unsharded while the module runs.

Compiled code reads a parameter's memory directly, so the dispatcher never sees that use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import _C
from ._block import Block


def _with_parameters(module: nn.Module, compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*arguments: Any, **options: Any) -> Any:
        # An enclosing module that is being compiled has already unsharded these parameters.
        if torch.compiler.is_dynamo_compiling():
            return compiled(*arguments, **options)
        with Block(lambda: _C.use_directly([*module.parameters(), *module.buffers()])):
            return compiled(*arguments, **options)

    return call


def install() -> None:
    """`nn.Module.compile` calls `torch.compile` too, with a method of the module."""
    original = torch.compile

    @functools.wraps(original)
    def compile_module(model: Any = None, **options: Any) -> Any:
        compiled = original(model, **options)
        if isinstance(model, nn.Module):
            if compiled is not model:
                compiled.forward = _with_parameters(model, compiled.forward)
            return compiled
        owner = getattr(model, "__self__", None)
        return _with_parameters(owner, compiled) if isinstance(owner, nn.Module) else compiled

    torch.compile = compile_module
