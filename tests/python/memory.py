"""Measures this process's resident memory, with the pages of mapped files."""

import contextlib
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import zeroshard as zs

MIB = 1 << 20


def resident():
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


@contextlib.contextmanager
def growth():
    """Yields an object whose `peak` is the most bytes that were added during the block."""
    start, done, found = resident(), threading.Event(), SimpleNamespace(peak=0)

    def sample():
        while True:
            is_last = done.wait(0.002)
            found.peak = max(found.peak, resident() - start)
            if is_last:
                return

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield found
    finally:
        done.set()
        sampler.join()


def shard_bytes(model):
    return sum(zs.info(each).numel * each.element_size() for each in model.parameters())
