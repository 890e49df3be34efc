"""The Python environments that hold the libraries which zeroshard is tested and compared with."""

from __future__ import annotations

from pathlib import Path

from . import build
from .packages import python_environment
from .process import ROOT, TOOLCHAIN, run

TEST_TOOLS = ("datasets", "pillow", "tensorboard", "pytest", "pytest-xdist")


def pinned_libraries() -> list[str]:
    lines = (ROOT / "tools/requirements.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def peers_environment() -> Path:
    """Python's PyTorch on the same LibTorch build as ours, with the peers and launchers."""
    conda = [
        "python=3.13",
        build.LIBTORCH,
        "pytorch=2.14.*=cpu_*",
        "numpy",
        "ninja",
        "cxx-compiler",
        "matplotlib-base",
        "openmpi",
        "libaio",
    ]
    return python_environment("peers", conda, [*pinned_libraries(), *TEST_TOOLS, "pdoc"])


def oldest_python() -> Path:
    """A Python that has the same, but with the oldest transformers that zeroshard supports."""
    prefix = TOOLCHAIN / "oldest"
    run(peers_environment() / "bin/python", "-m", "venv", "--system-site-packages", prefix)
    run(prefix / "bin/python", "-m", "pip", "install", "--quiet", build.OLDEST_TRANSFORMERS)
    return prefix / "bin/python"
