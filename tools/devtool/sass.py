"""Checks in the H100's machine code that the bandwidth-bound kernels load 16 bytes at a time."""

from __future__ import annotations

import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

from . import build
from .packages import conda_environment
from .process import output, run

# For each source, its kernels and the fewest wide loads that any instance may have. Adam's four
# vectors take at least one each. For 8-bit Adam those are the weights and the gradients.
_LEAST_WIDE_LOADS = {
    "tables.cu": {r"update_kernel<\(.*Kind\)0": 4, "scales_kernel": 2, "update_8bit_kernel": 2},
    "encoding.cu": {"nf4_kernel": 1},
}


def _listing(made: build.Build, source: str, tools: Path) -> str:
    commands = json.loads((made.folder / "compile_commands.json").read_text())
    words = shlex.split(next(each["command"] for each in commands if each["file"].endswith(source)))
    with tempfile.TemporaryDirectory() as scratch:
        words[words.index("-o") + 1] = cubin = f"{scratch}/kernels.cubin"
        words[words.index("-c")] = "-cubin"
        run(*(word for word in words if not word.endswith("-O0")), env=made.env, cwd=made.folder)
        return output(tools / "bin/nvdisasm", "--print-code", cubin)


def check() -> None:
    made = build.wheel_headers_build().make("zeroshard_cuda_objects")
    tools = conda_environment("sass", ["cuda-nvdisasm"])
    demangler = made.env["CXX"].replace("g++", "c++filt")
    for source, kernels in _LEAST_WIDE_LOADS.items():
        _, *parts = re.split(r"^\.text\.(\w+):", _listing(made, source, tools), flags=re.MULTILINE)
        code = dict(zip(output(demangler, *parts[::2]).splitlines(), parts[1::2]))
        for kernel, least in kernels.items():
            found = [each for name, each in code.items() if re.search(kernel, name)]
            wide = min((len(re.findall(r"\bLDG?\.E\S*\.128", each)) for each in found), default=0)
            spills = sum(len(re.findall(r"\b(?:LDL|STL)\b", each)) for each in found)
            print(f"{kernel}: {len(found)} instances, {wide} or more wide loads, {spills} spills")
            if wide < least or spills > 0:
                sys.exit(f"tools/dev: {kernel} must have {least} loads of 16 bytes, and no spill.")
