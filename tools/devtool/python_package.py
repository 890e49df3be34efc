"""Tests of the Python package."""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path

from . import build, checks, simulate
from .process import BUILD, ROOT, announce, matrix_variables, run

_TRY = """
import torch, zeroshard as zs
with zs.ZeroInit():
    model = torch.nn.Linear(5, 7)
engine = zs.Engine(model, {"zero_optimization": {"stage": 3}, "optimizer": {"type": "SGD"}})
engine.backward(model(torch.ones(5, device=zs.device())).sum())
assert engine.step().applied and zs.info(model.weight).numel < 35
"""


def environment() -> tuple[Path, dict[str, str]]:
    """Builds the package. Returns a Python that has the peers, and the variables that it needs."""
    peers = checks.peers_environment()
    made = build.cpu_build().with_python(peers / "bin/python")
    made.make("zeroshard_cli", "zeroshard_python")
    return peers / "bin/python", {
        **os.environ,
        "PATH": os.pathsep.join(map(str, [made.folder / "bin", peers / "bin", os.environ["PATH"]])),
        "PYTHONPATH": str(made.folder / "python"),
        # torch.compile needs a compiler.
        "CXX": made.env["CXX"],
        # DeepSpeed compiles its NVMe offload against libaio.
        "CFLAGS": f"-I{peers}/include",
        "CPATH": str(peers / "include"),
        "LDFLAGS": f"-L{peers}/lib",
        "LIBRARY_PATH": str(peers / "lib"),
    }


def _install_with_pip(cuda: bool) -> None:
    """Installs the last commit from a git URL, into an environment that adds only pip's files."""
    base = build.wheel_build().prefix if cuda else checks.peers_environment()
    folder = BUILD / "pip"
    shutil.rmtree(folder, ignore_errors=True)
    announce(f"Installing with pip into {folder}")
    run(base / "bin/python", "-m", "venv", "--system-site-packages", folder)
    python, source = folder / "bin/python", f"git+{ROOT.as_uri()}"
    run(python, "-m", "pip", "install", "--no-build-isolation", source)
    run(folder / "bin/zeroshard", "launch", "-n", "2", python, "-c", _TRY, cwd=folder)


def python(options: argparse.Namespace, extra: list[str]) -> None:
    """Test the Python package. Other arguments go to pytest, as in `-k trainer`."""
    if options.pip:
        _install_with_pip(options.pip == "cuda")
        return
    interpreter, env = environment()
    env.update(matrix_variables(options.full))
    pytest = [str(interpreter), "-m", "pytest", "-p", "no:cacheprovider", f"{ROOT}/tests/python"]
    if options.simulate:
        simulate.Simulator().run([*pytest, "-m", "gpu", *extra], env)
    else:
        run(*pytest, *extra, env={**env, "ZEROSHARD_DEVICE": "cpu"})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="build every architecture")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--simulate", action="store_true", help="on simulated GPUs")
    other.add_argument("--pip", choices=("cpu", "cuda"), help="only try `pip install`")
