"""Packs the CUDA build for a GPU host that has PyTorch's wheel and nothing else."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

from . import build, checks
from .process import BUILD, ROOT, announce, output, run
from .simulate import Simulator

_LIMIT = 50 << 20
_PROGRAMS = ("zeroshard", "zeroshard_tests", "zeroshard_bench", "zeroshard_kernel_bench")
# What the wheel and the host's C library do not provide.
_CARRIED = re.compile(r"lib(zeroshard|boost|icu|gtest|gmock|stdc\+\+|gcc_s)")


def _lay_out(name: str) -> Path:
    """Makes a bundle's folder, with all but the binaries."""
    folder = BUILD / name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "tests/fixtures", folder / "fixtures")
    shutil.copytree(
        ROOT / "tools/bench", folder / "bench", ignore=shutil.ignore_patterns("*.cpp", "__*")
    )
    shutil.copy(ROOT / "tools/gpu_run.sh", folder / "run.sh")
    shutil.copy(ROOT / "tools/compare_losses.py", folder)
    return folder


def _try_on_simulator() -> None:
    """Takes the script through its branches for one GPU and for eight, with a few of the tests."""
    made = build.cpu_build().make("zeroshard_cli", "zeroshard_tests", "zeroshard_bench")
    folder = _lay_out("gpu-bundle-simulated")
    (folder / "bin").symlink_to(made.folder / "bin")
    peers = checks.peers_environment()
    for gpus, steps in ((1, ()), (8, ("job", "tests"))):
        announce(f"Running the bundle's script on {gpus} simulated GPU(s)")
        env = {
            **os.environ,
            "OUT": str(folder / f"results-{gpus}"),
            "FILTER": "Engine.StageThree*:Hybrid.*",
            "PYTHON": str(peers / "bin/python"),
            # The script picks Python's LibTorch, which under conda keeps what it needs here.
            "LD_LIBRARY_PATH": str(peers / "lib"),
            "SANITIZER": str(ROOT / "tests/simulator/compute_sanitizer.sh"),
            "GPUS": str(gpus),
            "SMALL": "1",
        }
        Simulator(gpus).run([folder / "run.sh", *steps], env)


def gpu_bundle(options: argparse.Namespace, _: list[str]) -> None:
    """Build against PyTorch's CUDA wheel, and pack the tests and benchmarks for a GPU host."""
    if options.simulate:
        _try_on_simulator()
        return
    made, name = build.wheel_build(), "gpu-bundle"
    if options.unoptimized:
        made, name = dataclasses.replace(made, preset="cuda-unoptimized"), f"{name}-unoptimized"
    made.make()
    folder = _lay_out(name)
    binaries = {folder / "bin" / each: made.program(each) for each in _PROGRAMS}
    for program in list(binaries.values()):
        for library, path in re.findall(r"(\S+) => (/.*) \(0x", output("ldd", program)):
            if _CARRIED.match(library):
                binaries[folder / "lib" / library] = Path(path)
    for target, source in binaries.items():
        target.parent.mkdir(exist_ok=True)
        run(made.env["CXX"].replace("g++", "strip"), "--strip-unneeded", "-o", target, source)
        run("patchelf", "--set-rpath", "$ORIGIN/../lib", target, env=made.env)
    (folder / "lib/libzeroshard.so").symlink_to(next(folder.glob("lib/libzeroshard.so.*")).name)

    archive = BUILD / f"{name}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    size = archive.stat().st_size
    if size >= _LIMIT:
        sys.exit(f"tools/dev: {archive} has {size >> 20} MiB, and the limit is {_LIMIT >> 20}.")
    announce(f"Packed {size / 2**20:.1f} MiB. On the host: tar xf {archive.name} && {name}/run.sh")
