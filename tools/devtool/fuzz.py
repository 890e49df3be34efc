"""Fuzzing of the file readers."""

from __future__ import annotations

import argparse
import os

from . import build
from .packages import conda_environment
from .process import BUILD, ROOT, announce, run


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
        *made.clang_flags(),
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
