"""Installs conda-forge and PyPI packages into the ignored .toolchain folder."""

from __future__ import annotations

import fcntl
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from .process import TOOLCHAIN, announce, run

_DOWNLOADS = TOOLCHAIN / "downloads"


def _is_current(prefix: Path, wanted: Sequence[str]) -> bool:
    stamp = prefix / "zeroshard-packages.txt"
    return stamp.exists() and stamp.read_text().splitlines() == [str(prefix), *wanted]


def _mark_current(prefix: Path, wanted: Sequence[str]) -> None:
    # The prefix is part of the stamp because environments do not survive being moved.
    (prefix / "zeroshard-packages.txt").write_text("\n".join([str(prefix), *wanted]))


def _installer() -> tuple[str, ...]:
    if importlib.util.find_spec("pip"):
        return (sys.executable, "-m", "pip", "install")
    # uv's environments have no pip. uv gives its own path to the programs that it starts.
    if uv := shutil.which(os.environ.get("UV", "uv")):
        return (uv, "pip", "install", "--python", sys.executable)
    sys.exit("zeroshard gets its build tools with pip or uv. Run `python3 -m ensurepip`.")


def python_library(requirement: str) -> Path:
    """A folder for `sys.path`, with a package from PyPI for the Python that is running."""
    name = re.split("[<>=]", requirement)[0]
    library = TOOLCHAIN / f"{name}-{sys.implementation.cache_tag}"
    if not _is_current(library, [requirement]):
        shutil.rmtree(library, ignore_errors=True)
        run(*_installer(), "--quiet", "--target", library, requirement, chatter=True)
        _mark_current(library, [requirement])
    return library


def conda_environment(name: str, specs: Sequence[str]) -> Path:
    """The prefix of an environment with `specs`, which is created or replaced as needed."""
    prefix = TOOLCHAIN / name
    if _is_current(prefix, specs):
        return prefix
    announce(f"Installing the {name} environment from conda-forge")
    shutil.rmtree(prefix, ignore_errors=True)
    _DOWNLOADS.mkdir(parents=True, exist_ok=True)
    # Commands that run side by side share py-rattler and the downloads.
    with (_DOWNLOADS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        env = {**os.environ, "PYTHONPATH": str(python_library("py-rattler>=0.22,<1"))}
        script = Path(__file__).with_name("rattler_install.py")
        run(sys.executable, script, prefix, _DOWNLOADS / "rattler", *specs, env=env, chatter=True)
    _mark_current(prefix, specs)
    return prefix


def python_environment(name: str, specs: Sequence[str], requirements: Sequence[str]) -> Path:
    """A conda environment with Python, and PyPI's `requirements` on top."""
    wanted = [*specs, *requirements]
    prefix = TOOLCHAIN / name
    if not _is_current(prefix, wanted):
        conda_environment(name, [*specs, "pip"])
        announce(f"Installing {', '.join(requirements)} from PyPI")
        run(prefix / "bin/python", "-m", "pip", "install", "--quiet", *requirements, chatter=True)
        _mark_current(prefix, wanted)
    return prefix
