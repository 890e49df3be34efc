"""Questions about single parameters, and guards that gather them."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from . import _C, _experts, _libraries, _long
from ._block import Block
from ._job import enter_library
from ._model import view_of

_Module = TypeVar("_Module", bound=nn.Module)


@dataclass(frozen=True)
class ShardInfo:
    """Describes a sharded parameter, and the part of it that this rank stores.

    Attributes:
        id: Identifies the parameter, and is the same on all ranks of the mesh.
        offset: The first element of the flattened parameter that this rank stores.
        numel: The number of consecutive elements that this rank stores.
        unsplit_shape: The parameter's shape before any tensor parallelism.
        bytes: The size of the stored elements, which is smaller for a quantized parameter.
    """

    id: int
    offset: int
    numel: int
    unsplit_shape: tuple[int, ...]
    bytes: int


def info(tensor: torch.Tensor) -> ShardInfo | None:
    """Describes a sharded parameter without gathering it. Returns None for an ordinary tensor."""
    found = _C.info(tensor)
    if found is None:
        return None
    return ShardInfo(found.id, found.offset, found.numel, tuple(found.unsplit_shape), found.bytes)


def local_shard(parameter: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard as a 1-D tensor, which must only be read.

    The call is collective if the shard has not been allocated yet, or has been written since its
    last use.
    """
    return _C.local_shard(parameter)


def shard(module: nn.Module) -> None:
    """Collective. Shards the module's ordinary parameters, and allocates all its shards now.

    The module's buffers move to this rank's device. An `Engine` does all this itself.
    """
    enter_library()
    _libraries.install()
    _C.shard(view_of(module))
    _experts.follow(module)
    _long.follow(module)


class GatheredParameters(Block):
    """A collective `with` block in which every rank has the full values of some parameters.

    Inside the block, each rank may use those parameters differently.

    Args:
        parameters: A module, a tensor, or several tensors. Ordinary tensors are ignored.
        source_rank: If given, the parameters are writable, and every rank receives this rank's
            values when the block ends. An exception on this rank undoes the writes.
    """

    def __init__(
        self,
        parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor],
        source_rank: int | None = None,
    ) -> None:
        if isinstance(parameters, nn.Module):
            parameters = parameters.parameters()
        tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        super().__init__(lambda: _C.gather(tensors, source_rank))


class KeepWeights(Block):
    """A `with` block for a loop that runs a model many times. transformers' `generate` has one.

    Each weight that this rank uses stays whole, as far as `zeroshard.generation_bytes` allows. At
    its end, the rank waits for those that are still in a forward pass.
    """

    def __init__(self) -> None:
        super().__init__(_C.keep_weights)


class _Holds(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[nn.Module, _C.Block]] = []


_holds = _Holds()


def _begin_hold(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _holds.open.append((module, _C.hold_weights([*module.parameters(), *module.buffers()])))


def _end_hold(module: nn.Module, *_: object) -> None:
    # This hook also runs if the first one has failed.
    if not torch.compiler.is_dynamo_compiling() and _holds.open and _holds.open[-1][0] is module:
        _holds.open.pop()[1].end(False)


def hold_weights(module: _Module) -> _Module:
    """Keeps the module's weights whole during each of its calls, and returns the module.

    A module needs this only if its `forward` takes a weight's data pointer outside an operator or
    an `autograd.Function`. Backward holds the weights again when it passes through that call.
    """
    module.register_forward_pre_hook(_begin_hold, prepend=True)
    module.register_forward_hook(_end_hold, always_call=True)
    return module
