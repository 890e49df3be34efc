"""How a Python rank measures itself. bench.cpp does the same."""

from __future__ import annotations

import json
import mmap
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

# Only a real GPU has times and memory statistics, so beside a simulated one the peers use the CPU.
CUDA = (
    torch.backends.cuda.is_built()
    and torch.cuda.is_available()
    and os.environ.get("ZEROSHARD_DEVICE") != "cpu"
)
DEVICE = "cuda" if CUDA else "cpu"


def touched(size: int) -> mmap.mmap:
    """New memory in huge pages, with every byte written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    torch.frombuffer(memory, dtype=torch.uint8).fill_(1)
    return memory


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
    if CUDA:
        torch.cuda.reset_peak_memory_stats()


def warm_memory(mib: int) -> None:
    """Touches and frees memory, and resets the process's peak.

    A virtual machine may hand free memory back to its host within seconds. Touching it again then
    costs more than the work under test, by an amount that depends on what ran before.
    """
    if mib > 0:
        with touched(mib << 20):
            dist.barrier()
        reset_peak()


def peak_mib() -> float:
    if CUDA:
        return float(torch.cuda.max_memory_allocated() / 2**20)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _disk_bytes() -> list[int]:
    counts = Path("/proc/self/io").read_text()
    return [int(each) for each in re.findall(r"^(?:read|write)_bytes: (\d+)", counts, re.MULTILINE)]


def settle() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class Meter:
    def __init__(self) -> None:
        self.baseline = peak_mib()
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.disk_bytes = [0, 0]  # Read and written, in the last timed block.

    @contextmanager
    def timing(self) -> Iterator[None]:
        dist.barrier()
        before, start = _disk_bytes(), settle()
        yield
        self.seconds.append(settle() - start)
        self.disk_bytes = [now - then for now, then in zip(_disk_bytes(), before)]

    def report(self) -> None:
        mib = peak_mib() - self.baseline
        report = {
            "seconds": self.seconds,
            "mib": mib,
            "losses": self.losses,
            "disk": self.disk_bytes,
        }
        print(json.dumps(report), flush=True)
