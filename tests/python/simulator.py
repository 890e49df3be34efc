"""Reads what the simulator has counted for rank 0, in a job that has a log folder to itself."""

import os
import struct
from pathlib import Path

_NAMES = ("collectives", "launches", "host_syncs", "peak_bytes", "overlapped")


def counts():
    (path,) = Path(os.environ["ZEROSHARD_SIMULATOR_LOG"]).glob("counts-*")
    return dict(zip(_NAMES, struct.unpack_from(f"{len(_NAMES)}q", path.read_bytes()), strict=True))
