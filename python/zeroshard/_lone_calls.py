"""Scripts that were written for DDP load and save on rank 0 alone. This makes such calls work."""

from __future__ import annotations

import contextlib
import json
import threading
import traceback
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from . import _C
from ._block import Block
from ._error import Error
from ._job import Mesh

_summons: _C.Summons | None = None
# What a summons can call, by a name that is the same on every rank.
targets: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_results: dict[str, Any] = {}


def _answer(message: str) -> None:
    name, method, arguments = json.loads(message)
    if name not in targets:
        raise Error(
            f"another rank calls {method} alone, for a model that rank {_C.rank()} has dropped. "
            "Make the call on every rank."
        )
    result = getattr(targets[name], method)(*arguments)
    if message in _results:
        _results[message] = result


def allow() -> None:
    """Collective."""
    global _summons
    if _summons is None:
        Mesh().any(False)
        _summons = _C.Summons(_answer)


def are_allowed() -> bool:
    return _summons is not None


def all_came(call: str) -> bool:
    """Whether every rank is making this call, from the same line. Waits until that is known."""
    if _summons is None:
        return True
    if threading.current_thread() is not threading.main_thread():
        return False
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
    return _C.offer(f"{call} (call {zlib.crc32(repr(lines).encode()):08x})")


def on_all_ranks(name: str, method: str, *arguments: Any) -> Any:
    """Calls a collective method of `targets[name]`, also on the ranks that are elsewhere."""
    if _summons is None or all_came(method):
        return getattr(targets[name], method)(*arguments)
    message = json.dumps([name, method, arguments])
    _results[message] = None
    try:
        _summons.send(message)
        return _results[message]
    finally:
        del _results[message]


def whole_copies(state: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each sharded tensor with a copy on the CPU. Tied weights share one copy."""
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def copy(tensor: Any) -> Any:
        info = _C.info(tensor) if isinstance(tensor, torch.Tensor) else None
        if info is None:
            return tensor
        key = (info.id, tensor.shape, tensor.stride(), tensor.storage_offset())
        if key not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
        return copies[key]

    with Block(_C.pause):
        return {name: copy(each) for name, each in state.items()}


@contextlib.contextmanager
def showing(model: nn.Module, state: dict[str, Any]) -> Iterator[None]:
    """In this block, `model.state_dict()` returns `state`."""
    vars(model)["state_dict"] = lambda *_, **__: dict(state)
    try:
        yield
    finally:
        del vars(model)["state_dict"]
