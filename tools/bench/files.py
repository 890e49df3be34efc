"""Puts a benchmark's files into the page cache, or takes them out."""

from __future__ import annotations

import os
from pathlib import Path


def read_into_cache(source: Path) -> None:
    """Otherwise a side's time depends on what the kernel dropped while the last side ran."""
    for path in [source] if source.is_file() else source.rglob("*.safetensors"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def drop_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
