"""Takes the hypervisor out of the measurement."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from pathlib import Path


def warm_memory(mib: int, barrier: Callable[[], object] = lambda: None) -> None:
    """Touches and frees memory, and resets the process's peak.

    A virtual machine may hand free memory back to its host within seconds. Touching it again then
    costs more than the work under test, by an amount that depends on what ran before.
    """
    if mib == 0:
        return
    with mmap.mmap(-1, mib << 20, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1
        barrier()
    Path("/proc/self/clear_refs").write_text("5")
