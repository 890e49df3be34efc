"""The job's ranks, and meshes of them."""

from __future__ import annotations

import atexit
import signal
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist

from . import _C
from ._error import Error
from ._patches import Call, Patch, require


def enter_library() -> None:
    """Every call that may be the first to wait for other ranks makes this call first."""
    # A program with a handler of its own decides for itself what Ctrl-C means.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _C.watch_interrupts()
    if dist.is_available() and dist.is_initialized():
        store = require(dist.distributed_c10d, "_get_default_store")()
        _C.take_part_in(store, dist.get_rank(), dist.get_world_size())
    # Until Python starts CUDA, it only queues a seed, which would later replace a restored state.
    if _C.device().type == "cuda":
        torch.cuda.init()


def _connect_group(call: Call) -> Any:
    """A rank serves the others first, because it will wait for them outside any operator."""
    if not call.get("use_local_synchronization"):
        _C.meet_elsewhere("torch.distributed's new group")
    return call.run()


def install() -> None:
    def applies() -> bool:
        return threading.current_thread() is threading.main_thread()

    for name in ("_new_group_with_tag", "rendezvous") if dist.is_available() else ():
        Patch(dist.distributed_c10d, name, [], _connect_group, applies).install()


@atexit.register
def _exit() -> None:
    """The models are still alive here, so this rank can serve those that have more to do."""
    _C.exit_job(not hasattr(sys, "last_value"))


def rank() -> int:
    """Returns this process's rank in the job, or 0 if no launcher started the process."""
    enter_library()
    return int(_C.rank())


def world_size() -> int:
    """Returns the number of ranks in the job, or 1 if no launcher started the process."""
    enter_library()
    return int(_C.world_size())


def device() -> torch.device:
    """Returns this rank's GPU, or the CPU if there is no GPU or ZEROSHARD_DEVICE is `cpu`."""
    enter_library()
    return _C.device()


class Mesh:
    """The ranks that share a model. `Mesh()` is all the ranks of the job.

    Args:
        tensor_size: Only 1.
        sequence_size: So many ranks take the same batch and divide its sequences, as with a
            config's `sequence_parallel_size`.
    """

    def __init__(self, *, tensor_size: int = 1, sequence_size: int = 1) -> None:
        if tensor_size != 1:
            raise Error(
                "Python has no tensor parallelism, so the ranks of a `tensor_size` above 1 would "
                "only repeat each other's work. Use Mesh()."
            )
        enter_library()
        self._native = _C.Mesh(sequence_size)

    @classmethod
    def _of(cls, native: _C.Mesh) -> Mesh:
        mesh = cls.__new__(cls)
        mesh._native = native
        return mesh

    @classmethod
    def solo(cls) -> Mesh:
        """Returns a mesh that contains only this rank, however many ranks the job has."""
        enter_library()
        return cls._of(_C.Mesh.solo())

    def data_rank(self) -> int:
        """Returns this rank's index among the ranks that train on different data."""
        return self._native.data_rank()

    def data_size(self) -> int:
        """Returns the number of ranks that train on different data."""
        return self._native.data_size()

    def sequence_rank(self) -> int:
        """Returns this rank's index among the ranks that divide one batch's sequences."""
        return self._native.sequence_rank()

    def sequence_size(self) -> int:
        """Returns the number of those ranks."""
        return self._native.sequence_size()

    def mean(self, value: torch.Tensor) -> torch.Tensor:
        """Collective. Returns the mean of `value` over the ranks, detached."""
        return self._native.mean(value)

    def all_gather(self, value: torch.Tensor) -> list[torch.Tensor]:
        """Collective. Returns every data-parallel rank's `value`. The shapes may differ."""
        return self._native.all_gather(value)

    def any(self, value: bool) -> bool:
        """Collective. Returns whether any rank passed True. The call also serves as a barrier."""
        return self._native.any(bool(value))
