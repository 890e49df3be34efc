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


def python_library(requirement: str) -> Path:
    """A folder for `sys.path`, with a package from PyPI for the Python that is running."""
    name = re.split("[<>=]", requirement)[0]
    library = TOOLCHAIN / f"{name}-{sys.implementation.cache_tag}"
    if not _is_current(library, [requirement]):
        if importlib.util.find_spec("pip") is None:
            sys.exit(f"zeroshard's build needs pip, to install {name}. Run `python -m ensurepip`.")
        shutil.rmtree(library, ignore_errors=True)
        pip = (sys.executable, "-m", "pip", "install", "--quiet")
        run(*pip, "--target", library, requirement, chatter=True)
        _mark_current(library, [requirement])
    return library


def _install_with_client(client: str, prefix: Path, specs: Sequence[str]) -> None:
    env = {**os.environ, "CONDA_PKGS_DIRS": str(_DOWNLOADS / "conda")}
    env.setdefault("MAMBA_ROOT_PREFIX", str(_DOWNLOADS / "mamba"))
    create = (client, "create", "--yes", "--quiet", "--prefix", prefix)
    run(*create, "--override-channels", "--channel", "conda-forge", *specs, env=env, chatter=True)


def _install_with_rattler(prefix: Path, specs: Sequence[str]) -> None:
    """For machines with no conda client."""
    library = python_library("py-rattler>=0.22,<1")
    script = Path(__file__).with_name("rattler_install.py")
    env = {**os.environ, "PYTHONPATH": str(library)}
    run(sys.executable, script, prefix, _DOWNLOADS / "rattler", *specs, env=env, chatter=True)


def conda_environment(name: str, specs: Sequence[str]) -> Path:
    """The prefix of an environment with `specs`, which is created or replaced as needed."""
    prefix = TOOLCHAIN / name
    if _is_current(prefix, specs):
        return prefix
    announce(f"Installing the {name} environment from conda-forge")
    shutil.rmtree(prefix, ignore_errors=True)
    _DOWNLOADS.mkdir(parents=True, exist_ok=True)
    client = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    # Commands that run side by side share the downloads.
    with (_DOWNLOADS / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if client:
            _install_with_client(client, prefix, specs)
        else:
            _install_with_rattler(prefix, specs)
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
