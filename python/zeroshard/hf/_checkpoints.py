"""Tells the Trainer's finished checkpoints from those that a kill has left.

The Trainer writes `trainer_state.json` last. So a checkpoint is finished once that file is whole,
provided that no earlier one was left in the folder, and that all ranks have written before it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from .._error import Error
from .._job import Mesh, rank
from ._saving import on_rank_0

_STATE_FILE = "trainer_state.json"


def is_finished(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / _STATE_FILE).read_bytes())
    except (OSError, ValueError):
        return False
    return True


def latest_finished(run: Path) -> Path:
    """Collective. Every rank gets the checkpoint that rank 0 finds."""
    names = (re.fullmatch(r"checkpoint-(\d+)", each.name) for each in run.glob("checkpoint-*"))
    steps = [int(name[1]) for name in names if name and is_finished(run / name[0])]
    step = int(Mesh().all_gather(torch.tensor([max(steps, default=-1)]))[0])
    if step < 0:
        raise ValueError(f"No valid checkpoint found in output directory ({run})")
    return run / f"checkpoint-{step}"


def require_finished(checkpoint: Path) -> None:
    if checkpoint.is_dir() and not is_finished(checkpoint):
        raise Error(
            f"{checkpoint} has no whole {_STATE_FILE}, so its save never ended. Pass "
            "resume_from_checkpoint=True, which picks the latest finished checkpoint."
        )


def flush(checkpoint: Path) -> None:
    """Collective. Returns when the files that the Trainer itself has written are on disk."""
    Mesh().any(False)

    def sync() -> None:
        for path in (*checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    on_rank_0(sync)


@contextlib.contextmanager
def writing(checkpoint: Path) -> Iterator[None]:
    """Collective. If the block fails, as on a full disk, a new folder is removed again."""
    is_new = rank() == 0 and not checkpoint.exists()
    on_rank_0(lambda: (checkpoint / _STATE_FILE).unlink(missing_ok=True))
    try:
        yield
    except Exception:
        if is_new and not is_finished(checkpoint):
            shutil.rmtree(checkpoint, ignore_errors=True)
        raise
