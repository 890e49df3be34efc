"""What a DeepSpeed script's checkpoint holds beside the engine's own state."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zeroshard import _safe_state
from zeroshard._checkpoints import inspect_checkpoint, list_checkpoints
from zeroshard._config import StrPath
from zeroshard._job import Mesh, rank

_KEY = "deepspeed"


def user_state(state: dict[str, Any], frozen: list[str], excluded: bool) -> dict[str, Any]:
    """`state` has the script's own under "client", beside the counters and the scheduler's."""
    _safe_state.encode(state["client"], "client_state")
    text = _safe_state.encode(state, "the scheduler's state")
    return {_KEY: text, "frozen": frozen, "excludes_frozen": excluded}


def saved_state(saved: Any) -> dict[str, Any]:
    """The inverse. Another program's user state counts as the client's."""
    is_ours = isinstance(saved, dict) and _KEY in saved
    return dict(_safe_state.decode(saved[_KEY])) if is_ours else {"client": saved}


def _is_zeroshards(folder: Path, tag: str) -> bool:
    return (folder / tag / "manifest.json").exists() or (not tag and bool(list_checkpoints(folder)))


def read_user_state(folder: StrPath, tag: str) -> Any:
    """None for a checkpoint that DeepSpeed wrote."""
    if not _is_zeroshards(Path(folder), tag):
        return None
    return inspect_checkpoint(folder, tag=tag, verify=False)["user_state"]


def frozen_names(folder: StrPath, tag: str, *, only_if_excluded: bool) -> set[str]:
    saved = read_user_state(folder, tag)
    if not isinstance(saved, dict) or (only_if_excluded and not saved.get("excludes_frozen")):
        return set()
    return set(saved.get("frozen", ()))


@contextlib.contextmanager
def keeping_latest(folder: Path) -> Iterator[None]:
    """Collective. After the block, the file `latest` is as it was before."""
    pointer = folder / "latest"
    before = pointer.read_bytes() if rank() == 0 and pointer.exists() else None
    yield
    if rank() == 0:
        pointer.unlink(missing_ok=True) if before is None else pointer.write_bytes(before)
    Mesh().any(False)
