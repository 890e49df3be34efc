"""Paths of the checkout, and running programs."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAIN = ROOT / ".toolchain"
BUILD = ROOT / "build"


def announce(message: str) -> None:
    print(f"== {message}", file=sys.stderr, flush=True)


def matrix_variables(full: bool) -> dict[str, str]:
    """The environment variables with which the tests run their matrices whole, if `full`."""
    return {"ZEROSHARD_TEST_FULL": "1"} if full else {}


def run(
    *command: str | Path,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = ROOT,
    chatter: bool = False,
) -> None:
    """Runs a program with no shell. Output that is `chatter` goes to stderr."""
    subprocess.run(command, env=env, cwd=cwd, check=True, stdout=sys.stderr if chatter else None)


def output(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(command, env=env, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout.strip()
