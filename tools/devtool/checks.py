"""Lint, the interop tests and fuzzing."""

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
from .packages import conda_environment, python_environment
from .process import BUILD, ROOT, announce, matrix_variables, output, run

_SOURCE_FOLDERS = ("cmake", "include", "src", "models", "tools", "tests", "examples", "python")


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
    hugging_face = [
        "transformers==5.9.0",
        "accelerate==1.13.0",
        "peft==0.22.0",
        "datasets",
        "pillow",
    ]
    others = ["deepspeed==0.19.6", "bitsandbytes==0.51.0", "tensorboard", "pytest", "pdoc"]
    return python_environment("peers", conda, [*hugging_face, *others])


def _files(*suffixes: str) -> list[Path]:
    found = (path for folder in _SOURCE_FOLDERS for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in found if path.suffix in suffixes)


def _clang_flags(made: build.Build) -> list[str]:
    """Gives Clang the standard library of the build's GCC."""
    compiler = made.env["CXX"]
    return [
        "-std=c++20",
        f"--sysroot={output(compiler, '-print-sysroot')}",
        f"--gcc-install-dir={Path(output(compiler, '-print-libgcc-file-name')).parent}",
        f"--target={output(compiler, '-dumpmachine')}",
    ]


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
            alone = "main(" in path.read_text() or path.name.startswith(
                ("fill_", "faults", "preload")
            )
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
        *_clang_flags(made),
        '-DZEROSHARD_VERSION=""',
        *sorted(flags),
        *(f"-isystem{folder}" for folder in sorted(system)),
    ]
    units = _lint_units(made)

    def check(item: tuple[str, list[Path]]) -> bool:
        name, paths = item
        unit = BUILD / "lint" / (re.sub(r"\W", "_", os.path.relpath(name, ROOT)) + ".cpp")
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("".join(f'#include "{path}"  // NOLINT\n' for path in paths))
        vector = [f"-m{isa}" for isa in ("avx2", "avx512f") if isa[:6] in name]
        command: list[str | Path] = [
            tools / "clang-tidy",
            "--quiet",
            f"--config-file={ROOT / '.clang-tidy'}",
            unit,
        ]
        done = subprocess.run(
            [*command, "--", *arguments, *vector], capture_output=True, text=True, check=False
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


def interop(options: argparse.Namespace, extra: list[str]) -> None:
    """Test against the real PyTorch, DeepSpeed and transformers. Other arguments go to pytest."""
    made = build.cpu_build().make("zeroshard_cli", "zeroshard_interop", "zeroshard_bench")
    peers = peers_environment()
    path = os.pathsep.join([str(made.folder / "bin"), str(peers / "bin"), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "ZEROSHARD_DEVICE": "cpu"}
    env.update(matrix_variables(options.full))
    run(
        peers / "bin/python",
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "tests/interop",
        *extra,
        env=env,
    )


def fuzz(options: argparse.Namespace, _: list[str]) -> None:
    """Run libFuzzer with ASan and UBSan on the pickle, safetensors and manifest readers."""
    made = build.cpu_build()
    clang = conda_environment(
        "fuzz", ["clangxx=22", "compiler-rt=22", "libstdcxx-devel_linux-64=14"]
    )
    folder = BUILD / "fuzz"
    folder.mkdir(parents=True, exist_ok=True)
    readers = (
        "base/file",
        "base/json",
        "base/ranges",
        "base/split",
        "formats/pickle",
        "formats/safetensors",
        "formats/stored_tensor",
        "checkpoint/fine_tuning",
        "checkpoint/manifest",
    )
    program = folder / "fuzzer"
    announce("Building the fuzzer")
    run(
        clang / "bin/clang++",
        *_clang_flags(made),
        "-O0",
        "-g1",
        "-w",
        "-DXXH_INLINE_ALL",
        "-fsanitize=fuzzer,address,undefined",
        "-fno-sanitize-recover=all",
        "-Iinclude",
        "-Isrc",
        f"-isystem{made.prefix}/include",
        "tests/fuzz/readers.cpp",
        *(f"src/{name}.cpp" for name in readers),
        f"-L{made.prefix}/lib",
        f"-Wl,-rpath,{made.prefix}/lib",
        "-Wl,--allow-shlib-undefined",
        "-ltorch_cpu",
        "-lc10",
        "-lboost_json",
        "-o",
        program,
    )
    for target in ("pickle", "safetensors", "manifest"):
        announce(f"Fuzzing the {target} reader")
        corpus = folder / target
        corpus.mkdir(exist_ok=True)
        limits = (
            f"-max_total_time={options.seconds}",
            "-timeout=10",
            "-verbosity=0",
            "-print_final_stats=1",
        )
        env = {**os.environ, "ZEROSHARD_FUZZ_TARGET": target}
        run(program, *limits, corpus, ROOT / "tests/fixtures/checkpoint-v1", env=env, cwd=folder)
