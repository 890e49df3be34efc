"""The linters and type checks."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import build
from .layers import layer_errors
from .packages import conda_environment
from .peers import peers_environment
from .process import BUILD, ROOT, announce, run

_SOURCE_FOLDERS = ("cmake", "include", "src", "models", "tools", "tests", "examples", "python")
_PRECOMPILED = ("torch/nn.h", "torch/optim.h", "boost/json.hpp", "gmock/gmock.h")
# These are compiled for other processors, or redefine functions of the C library.
_SPECIAL = ("fill_", "checksum_avx2", "faults", "preload")


def _files(*suffixes: str) -> list[Path]:
    found = (path for folder in _SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in found if path.suffix in suffixes)


def _lint_units(made: build.Build) -> dict[str, list[Path]]:
    """Parsing LibTorch's headers is most of the cost, so many files are checked as one unit.

    A unit is one of the test program's unity files, or else a folder.
    """
    unity_files = made.folder.glob("tests/CMakeFiles/zeroshard_tests.dir/Unity/*.cxx")
    unit_of_test = {
        Path(source): unity
        for unity in unity_files
        for source in re.findall(r'#include "(.*)"', unity.read_text())
    }
    units: dict[str, list[Path]] = {}
    for path in _files(".cpp"):
        if path.name != "cuda_library.cpp":  # It defines what no_cuda.cpp does.
            alone = "main(" in path.read_text() or path.name.startswith(_SPECIAL)
            unit = unit_of_test.get(path, path if alone else path.parent)
            units.setdefault(str(unit), []).append(path)
    return units


def _clang_tidy(tools: Path) -> None:
    made = build.cpu_build().with_python(peers_environment() / "bin/python")
    commands = json.loads((made.folder / "compile_commands.json").read_text())
    flags = {
        word for entry in commands for word in re.findall(r"-I\S+|-D\w+(?=\s)", entry["command"])
    }
    system = {
        word for entry in commands for word in re.findall(r"-isystem (\S+)", entry["command"])
    }
    arguments = [
        *made.clang_flags(),
        '-DZEROSHARD_VERSION=""',
        *sorted(flags),
        *(f"-isystem{folder}" for folder in sorted(system)),
    ]
    units = _lint_units(made)
    header, precompiled = BUILD / "lint/common.h", BUILD / "lint/common.pch"
    header.parent.mkdir(exist_ok=True)
    header.write_text("".join(f"#include <{name}>\n" for name in _PRECOMPILED))
    writing = ("-w", "-fpch-instantiate-templates", "-xc++-header", header, "-o", precompiled)
    run(tools / "clang-22", "--no-default-config", "-c", *arguments, *writing)

    def check(item: tuple[str, list[Path]]) -> bool:
        name, paths = item
        unit = BUILD / "lint" / (re.sub(r"\W", "_", os.path.relpath(name, ROOT)) + ".cpp")
        unit.write_text("".join(f'#include "{path}"  // NOLINT\n' for path in paths))
        own = [f"-m{isa}" for isa in ("avx2", "avx512f") if isa[:6] in name]
        if not Path(name).name.startswith(_SPECIAL):
            own += ["-include-pch", str(precompiled)]
        command: list[str | Path] = [
            tools / "clang-tidy",
            "--quiet",
            f"--config-file={ROOT / '.clang-tidy'}",
            unit,
        ]
        done = subprocess.run(
            [*command, "--", *arguments, *own], capture_output=True, text=True, check=False
        )
        print(done.stdout, end="", flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(build.jobs()) as pool:
        if not all(list(pool.map(check, sorted(units.items(), key=lambda item: -len(item[1]))))):
            raise subprocess.CalledProcessError(1, ["clang-tidy"])


def lint(options: argparse.Namespace, _: list[str]) -> None:
    """Check the layers, and run clang-format, ruff, mypy, shellcheck and clang-tidy."""
    specs = ["clang-tools=22", "clang=22", "ruff", "mypy", "shellcheck", "python=3.13"]
    tools = conda_environment("lint", specs) / "bin"
    native = _files(".h", ".cpp", ".cu")
    python = [ROOT / "tools/dev", *_files(".py", ".pyi")]
    if options.fix:
        run(tools / "clang-format", "-i", *native)
        run(tools / "ruff", "format", *python)
        run(tools / "ruff", "check", "--fix", *python)
        return
    announce("The layers' includes, and the names of test files")
    if errors := layer_errors(ROOT):
        sys.exit("\n".join(errors))
    announce("clang-format, ruff, mypy and shellcheck")
    run(tools / "clang-format", "--dry-run", "--Werror", *native)
    run(tools / "ruff", "format", "--check", *python)
    run(tools / "ruff", "check", *python)
    typed = ("tools", "tools/dev", "python/zeroshard", "python/backend", "examples")
    run(tools / "mypy", "--config-file", "tools/mypy.ini", *typed)
    run(tools / "shellcheck", ROOT / ".ci/run", *_files(".sh"))
    announce("clang-tidy")
    _clang_tidy(tools)
