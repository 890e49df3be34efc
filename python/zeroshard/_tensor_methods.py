"""The methods of torch.Tensor that reach a tensor's memory or backend without the dispatcher.

Each one is replaced by a method that calls PyTorch's own for any tensor that is not zeroshard's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _C, _whole
from ._block import Block
from ._patches import require

Method = Callable[..., Any]


def _readable(tensor: Tensor) -> Tensor:
    """Returns a tensor with the same values, whose memory stays valid."""
    with Block(_C.pause):
        return tensor if _C.prepare_access(tensor) == _C.Access.ORDINARY else tensor.clone()


def _tolist(original: Method, tensor: Tensor) -> Any:
    return original(_readable(tensor))


def _numpy(original: Method, tensor: Tensor, **options: Any) -> Any:
    readable = _readable(tensor)
    array = original(readable, **options)
    # A write to a copy would be lost.
    array.flags.writeable = readable is tensor
    return array


def _pickle(original: Method, tensor: Tensor, protocol: int) -> Any:
    # `torch.save` holds all tensors until its end, and a sharded model would not fit on the GPU.
    is_sharded = _C.prepare_access(tensor) == _C.Access.SHARDED
    return original(_readable(tensor).cpu() if is_sharded else _readable(tensor), protocol)


def _deepcopy(original: Method, tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    if id(tensor) not in memo:
        if not _C.in_scope() and _C.prepare_access(tensor) == _C.Access.SHARDED:
            _whole.note_copied_outside()
        memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return memo[id(tensor)]


def _repr(original: Method, tensor: Tensor, **options: Any) -> Any:
    """Never collective, because programs print on one rank."""
    access = _C.prepare_access(tensor)
    if access == _C.Access.ORDINARY:
        with Block(_C.pause):
            return original(tensor, **options)
    what = "sharded gradient" if access == _C.Access.GRADIENT else "sharded"
    if access == _C.Access.GATHERED:
        with Block(_C.pause):
            return original(tensor.detach().clone().requires_grad_(tensor.requires_grad), **options)
    size = tuple(tensor.shape)
    return f"tensor(<{what}>, size={size}, dtype={tensor.dtype}, device='{tensor.device}')"


def _construct(original: Method, tensor: Tensor, *arguments: Any, **options: Any) -> Any:
    """These constructors would take zeroshard's dispatch key for the tensor's backend."""
    with Block(_C.pause):
        ordinary = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return original(ordinary, *arguments, **options)


def _replace(name: str, replacement: Method) -> None:
    original = require(Tensor, name)

    @functools.wraps(original)
    def method(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _C.is_intercepted(tensor):
            return original(tensor, *arguments, **options)
        return replacement(original, tensor, *arguments, **options)

    setattr(Tensor, name, method)


def install() -> None:
    _replace("tolist", _tolist)
    _replace("numpy", _numpy)
    _replace("__reduce_ex__", _pickle)
    _replace("__deepcopy__", _deepcopy)
    _replace("__repr__", _repr)
    _replace("new", _construct)
    _replace("new_tensor", _construct)
