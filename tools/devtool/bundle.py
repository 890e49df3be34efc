"""Packs the CUDA build for a GPU host that has PyTorch's wheel and nothing else."""

from __future__ import annotations

import argparse
import re
import shutil
import sys
import tarfile
from pathlib import Path

from . import build
from .process import BUILD, ROOT, announce, output, run

_LIMIT = 50 << 20
_PROGRAMS = ("zeroshard", "zeroshard_tests", "zeroshard_bench")
# What the wheel and the host's C library do not provide.
_CARRIED = re.compile(r"lib(zeroshard|boost|icu|gtest|gmock|stdc\+\+|gcc_s)")


def gpu_bundle(_: argparse.Namespace, __: list[str]) -> None:
    """Build against PyTorch's CUDA wheel, and pack the tests and benchmarks for a GPU host."""
    made = build.wheel_build().make()
    folder = BUILD / "gpu-bundle"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "tests/fixtures", folder / "fixtures")
    shutil.copytree(
        ROOT / "tools/bench", folder / "bench", ignore=shutil.ignore_patterns("*.cpp", "__*")
    )
    shutil.copy(ROOT / "tools/gpu_run.sh", folder / "run.sh")

    binaries = {folder / "bin" / name: made.program(name) for name in _PROGRAMS}
    for program in list(binaries.values()):
        for name, path in re.findall(r"(\S+) => (/.*) \(0x", output("ldd", program)):
            if _CARRIED.match(name):
                binaries[folder / "lib" / name] = Path(path)
    for target, source in binaries.items():
        target.parent.mkdir(exist_ok=True)
        run(made.env["CXX"].replace("g++", "strip"), "--strip-unneeded", "-o", target, source)
        run("patchelf", "--set-rpath", "$ORIGIN/../lib", target, env=made.env)
    (folder / "lib/libzeroshard.so").symlink_to(next(folder.glob("lib/libzeroshard.so.*")).name)

    archive = BUILD / "gpu-bundle.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    size = archive.stat().st_size
    if size >= _LIMIT:
        sys.exit(f"tools/dev: {archive} has {size >> 20} MiB, and the limit is {_LIMIT >> 20}.")
    announce(
        f"Packed {size / 2**20:.1f} MiB. On the host: tar xf {archive.name} && gpu-bundle/run.sh"
    )
