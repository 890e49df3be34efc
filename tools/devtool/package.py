"""Tries zeroshard as a dependency of a project outside the checkout."""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from . import build
from .process import BUILD, ROOT, announce, output, run

_INTERNAL = re.compile(
    r"boost::|zeroshard::(ShardedParameter|ManagedStorage|Group|Job|Recipe|Manifest|Engine::State|Mesh::Impl)::"
)


@contextmanager
def _without(folder: Path) -> Iterator[None]:
    aside = folder.with_name(f"{folder.name}-aside")
    shutil.rmtree(aside, ignore_errors=True)
    folder.rename(aside)
    try:
        yield
    finally:
        aside.rename(folder)


def _run_quickstart(made: build.Build, scratch: Path, *definitions: str) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as name, _without(made.folder):
        source = shutil.copytree(ROOT / "examples/quickstart", Path(name, "source"))
        binary = Path(name, "build")
        run("cmake", "-G", "Ninja", "-S", source, "-B", binary, *definitions, env=made.env)
        run("cmake", "--build", binary, "--parallel", str(build.jobs()), env=made.env)
        run("ctest", "--test-dir", binary, "--verbose", "--timeout", "300", env=made.env)
        if not (binary / "model.safetensors").stat().st_size:
            sys.exit("tools/dev: the quickstart wrote an empty model.")


def _check_surface(made: build.Build, prefix: Path) -> None:
    announce("Checking the exported symbols, and that each header stands alone")
    for library in prefix.glob("lib*/libzeroshard*.so"):
        symbols = output("nm", "--dynamic", "--defined-only", "--demangle", library).splitlines()
        if leaked := [symbol for symbol in symbols if _INTERNAL.search(symbol)]:
            sys.exit(f"tools/dev: {library.name} exports {leaked[0]}")
    folders = (prefix, made.prefix)
    includes = [f"-I{folder}/include" for folder in folders]
    includes.append(f"-I{made.prefix}/include/torch/csrc/api/include")

    def check(header: Path) -> None:
        flags = ("-std=c++20", "-fsyntax-only", "-MD", "-MF", "-", *includes, "-include")
        if "/boost/" in output(made.env["CXX"], *flags, header, "-xc++", "/dev/null"):
            sys.exit(f"tools/dev: {header.name} includes Boost.")

    with ThreadPoolExecutor(build.jobs()) as pool:
        list(pool.map(check, prefix.glob("include/zeroshard/**/*.h")))


def _check_refusals(made: build.Build, prefix: Path, scratch: Path) -> None:
    announce("Checking that an old or mismatched LibTorch is refused")
    old = scratch / "old"
    old.mkdir()
    (old / "TorchConfig.cmake").write_text("set(Torch_VERSION 2.5.1)\n")
    cases = {ROOT: "2.10 or later", ROOT / "examples/quickstart": "build zeroshard against yours"}
    for source, remedy in cases.items():
        places = (f"-S{source}", f"-B{old / source.name}", f"-DCMAKE_PREFIX_PATH={prefix}")
        command = ["cmake", "-GNinja", *places, f"-DTorch_DIR={old}"]
        done = subprocess.run(command, env=made.env, capture_output=True, text=True, check=False)
        if done.returncode == 0 or remedy not in " ".join(done.stderr.split()):
            sys.exit(f"tools/dev: LibTorch 2.5.1 got no clear error in {source}:\n{done.stderr}")


def package(options: argparse.Namespace, _: list[str]) -> None:
    """Pack an archive, and build examples/quickstart outside the checkout against the package."""
    made = build.cpu_build().make("zeroshard_cli")
    archives = BUILD / "package"
    shutil.rmtree(archives, ignore_errors=True)
    run("cpack", "--config", made.folder / "CPackConfig.cmake", "-B", archives, env=made.env)
    with tempfile.TemporaryDirectory(prefix="zeroshard é ") as name:
        scratch = Path(name)
        installed = scratch / "installed"
        run("cmake", "--install", made.folder, "--prefix", installed, env=made.env)
        _check_surface(made, installed)
        _check_refusals(made, installed, scratch)
        shutil.unpack_archive(next(archives.glob("*.tar.gz")), scratch / "unpacked")
        unpacked = next((scratch / "unpacked").iterdir())
        for prefix in (installed, unpacked) if options.fetch else (installed,):
            announce(f"Running the quickstart against {prefix}")
            _run_quickstart(made, scratch, f"-DCMAKE_PREFIX_PATH={prefix}")
        if options.fetch:
            announce("Running the quickstart through FetchContent")
            _run_quickstart(made, scratch, f"-DZEROSHARD_GIT={ROOT}", "-DCMAKE_UNITY_BUILD=ON")
