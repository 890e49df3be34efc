"""Keeps sharded weights away from a program's `saved_tensors_hooks`.

A hook that copies what autograd saves, as offload does, would keep every gathered weight whole
until backward. Without the hook, a saved weight takes no memory.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from . import _C
from ._error import Error
from ._patches import Call, Patch


class Untouched:
    """A saved tensor that stays where it is. Autograd checks no versions behind a hook."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def fetch(self) -> torch.Tensor:
        if self._tensor._version != self._version:
            raise Error(
                f"a tensor of shape {list(self._tensor.shape)} that backward needs has been "
                "modified by an in-place operation or a step. Run backward first."
            )
        return self._tensor


def _enter(call: Call) -> Any:
    hooks = call["self"]
    # Activation checkpointing copies nothing, and counts the tensors that it sees.
    if type(hooks).__module__ == "torch.utils.checkpoint":
        return call.run()
    pack, unpack = hooks.pack_hook, hooks.unpack_hook
    hooks.pack_hook = lambda tensor: Untouched(tensor) if _C.shows_weight(tensor) else pack(tensor)
    hooks.unpack_hook = lambda saved: saved.fetch() if type(saved) is Untouched else unpack(saved)
    try:
        return call.run()
    finally:
        hooks.pack_hook, hooks.unpack_hook = pack, unpack


def install() -> None:
    def applies() -> bool:
        return not torch.compiler.is_dynamo_compiling()

    Patch(saved_tensors_hooks, "__enter__", ["self"], _enter, applies).install()
