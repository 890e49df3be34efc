"""Packs the CUDA build for a GPU host that has Python with PyTorch and transformers."""

from __future__ import annotations

import argparse
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from . import build, python_package, sass
from .process import BUILD, ROOT, announce, output, run
from .simulate import Simulator

_LIMIT = 50 << 20
_TARGETS = ("zeroshard_cli", "zeroshard_tests", "zeroshard_bench", "zeroshard_python")
_PROGRAMS = ("zeroshard", "zeroshard_tests", "zeroshard_bench", "zeroshard_kernel_bench")
# What the wheel and the host's C library do not provide.
_CARRIED = re.compile(r"lib(zeroshard|boost|icu|gtest|gmock|stdc\+\+|gcc_s)")
# A trial runs only a few tests. Between them, they need every file that the bundle has for tests.
_TRIED_TESTS = "Engine.StageThree*:Hybrid.*:*FormatVersionOne*:*ASecondCopy*:Cli.LaunchLabels*"
_TRIAL = ("--slowdown=20", f"--filter={_TRIED_TESTS}")


def _lay_out(name: str) -> Path:
    """Makes a bundle's folder, with all that needs no build."""
    folder = BUILD / name
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "tests/fixtures", folder / "fixtures")
    for scripts in ("bench", "gpu"):
        ignored = shutil.ignore_patterns("*.cpp", "__*")
        shutil.copytree(ROOT / "tools" / scripts, folder / scripts, ignore=ignored)
    (folder / "gpu/run.sh").rename(folder / "run.sh")
    return folder


def _add_build(made: build.Build, folder: Path) -> None:
    """Adds the programs, the Python package and their libraries, which find each other anywhere."""
    package, built_package = folder / "python/zeroshard", made.folder / "python/zeroshard"
    shutil.copytree(
        ROOT / "python/zeroshard", package, ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(built_package / "_build.py", package)
    (package / "bin").symlink_to("../../bin")
    binaries = {folder / "bin" / each: made.program(each) for each in _PROGRAMS}
    binaries.update({package / each.name: each for each in built_package.glob("*.so")})
    for binary in list(binaries.values()):
        for library, path in re.findall(r"(\S+) => (/.*) \(0x", output("ldd", binary)):
            if _CARRIED.match(library):
                binaries[folder / "lib" / library] = Path(path)
    for target, source in binaries.items():
        target.parent.mkdir(exist_ok=True)
        run(made.env["CXX"].replace("g++", "strip"), "--strip-unneeded", "-o", target, source)
        libraries = os.path.relpath(folder / "lib", target.parent)
        run("patchelf", "--set-rpath", f"$ORIGIN/{libraries}", target, env=made.env)
    (folder / "lib/libzeroshard.so").symlink_to(next(folder.glob("lib/libzeroshard.so.*")).name)


def _pack(made: build.Build, name: str) -> Path:
    made.with_python(made.prefix / "bin/python").make(*_TARGETS)
    folder, archive = _lay_out(name), BUILD / f"{name}.tar.gz"
    _add_build(made, folder)
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, name)
    size = archive.stat().st_size
    if size >= _LIMIT:
        sys.exit(f"tools/dev: {archive} has {size >> 20} MiB, and the limit is {_LIMIT >> 20}.")
    announce(f"Packed {size / 2**20:.1f} MiB. On the host: tar xf {archive.name} && {name}/run.sh")
    return archive


def _try_unpacked(archive: Path, python: Path) -> None:
    """Runs the archive as a host would: in another place, and with none of our variables."""
    announce("Running the unpacked bundle in a clean environment")
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        run("tar", "xf", archive, cwd=home)
        (folder,) = home.iterdir()
        env = {"PATH": os.defpath, "HOME": scratch, "PYTHON": str(python)}
        run(folder / "run.sh", *_TRIAL, "--small", "all", env=env, cwd=home)


def _try_on_simulator() -> None:
    """Takes the script through its branches for one GPU and for eight."""
    python, env = python_package.environment()
    made = build.cpu_build().make(*_TARGETS)
    folder = _lay_out("gpu-bundle-simulated")
    (folder / "bin").symlink_to(made.folder / "bin")
    # The script picks Python's LibTorch, which under conda keeps what it needs in this folder.
    env.update(PYTHON=str(python), LD_LIBRARY_PATH=str(python.parents[1] / "lib"))
    sanitizer = f"--sanitizer={ROOT / 'tests/simulator/compute_sanitizer.sh'}"
    for gpus, steps in ((1, ("all",)), (8, ("job", "tests"))):
        announce(f"Running the bundle's script on {gpus} simulated GPU(s)")
        command = [str(folder / "run.sh"), *_TRIAL, sanitizer, *steps]
        Simulator(gpus).run(command, {**env, "OUT": str(folder / f"results-{gpus}")})


def gpu_bundle(options: argparse.Namespace, _: list[str]) -> None:
    """Build against PyTorch's CUDA wheel, and pack the checks and benchmarks for a GPU host."""
    if options.simulate:
        _try_on_simulator()
    elif options.compile_only:
        build.wheel_headers_build().make("zeroshard_cuda_objects")
    elif options.sass:
        sass.check()
    elif options.check:
        made = build.wheel_build(optimized=False)
        _try_unpacked(_pack(made, "gpu-bundle-unoptimized"), made.prefix / "bin/python")
    else:
        _pack(build.wheel_build(), "gpu-bundle")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trial = parser.add_mutually_exclusive_group()
    for flag, meaning in (
        ("--compile-only", "only compile the CUDA sources, unoptimized and for one architecture"),
        ("--sass", "only check that the optimizers' and NF4's kernels load 16 bytes at a time"),
        ("--check", "pack an unoptimized bundle, and run it unpacked in a clean environment"),
        ("--simulate", "only try the bundle's script on simulated GPUs"),
    ):
        trial.add_argument(flag, action="store_true", help=meaning)
