"""What the host has, and how programs are started on it."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from shapes import SHAPES, shrunk
from supervisor import Program, Supervisor

BUNDLE = Path(__file__).parents[1]

_ASK_PYTORCH = """
import torch
count = torch.cuda.device_count()
print("GPUs:", count, torch.cuda.get_device_name() if count else "")
print("PyTorch", torch.__version__)
"""


def _prepend(variable: str, *folders: Path) -> None:
    entries = [*map(str, folders), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, entries))


def _find_libraries() -> None:
    """The bundle's programs use the LibTorch of this Python."""
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        sys.exit(f"run.sh: {sys.executable} has no PyTorch. Set PYTHON to one that has.")
    packages = Path(found.origin).parents[1]
    # The bundle's C++ library comes first, since Python would load the host's, which may be old.
    _prepend(
        "LD_LIBRARY_PATH", BUNDLE / "lib", packages / "torch/lib", *packages.glob("nvidia/*/lib")
    )


class Host:
    """It sets the environment variables that all programs inherit."""

    def __init__(self, supervisor: Supervisor, options: argparse.Namespace, scratch: Path) -> None:
        self.supervisor, self.options, self.scratch = supervisor, options, scratch
        _find_libraries()
        _prepend("PATH", BUNDLE / "bin")
        # A program that is killed leaves its temporary files behind, and these go with the scratch.
        os.environ.update(TMPDIR=str(scratch), PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
        answer = supervisor.output_of(
            Program("the host", [sys.executable, "-c", _ASK_PYTORCH], figures="^(GPUs|PyTorch)")
        )
        if answer is None:
            sys.exit(1)
        self.gpus = int(re.findall(r"GPUs: (\d+)", answer)[0])
        has_real_gpu = self.gpus > 0 and "ZEROSHARD_SIMULATOR_GPUS" not in os.environ
        self.small: bool = options.small or not has_real_gpu
        os.environ["ZEROSHARD_DEVICE"] = "cuda" if self.gpus else "cpu"
        if not has_real_gpu:
            os.environ["TRITON_INTERPRET"] = "1"

    def sanitizer(self) -> str:
        name, nvcc = "compute-sanitizer", shutil.which("nvcc")
        beside_nvcc = nvcc and shutil.which(name, path=Path(nvcc).resolve().parent)
        return str(self.options.sanitizer or shutil.which(name) or beside_nvcc or name)

    def config_file(self, model: str) -> Path:
        path = self.scratch / f"{model}.json"
        path.write_text(json.dumps(shrunk(SHAPES[model]) if self.small else SHAPES[model]))
        return path

    def launch(self, ranks: int, nccl: bool = False) -> list[object]:
        """The start of a command. With `nccl`, ranks that share a GPU use NCCL all the same."""
        words: list[object] = ["zeroshard", "launch", "-n", ranks]
        if nccl and 0 < self.gpus < ranks:
            # NCCL lets ranks share a GPU only if it takes them for different hosts.
            words += ["sh", "-c", 'ZEROSHARD_BACKEND=nccl NCCL_HOSTID=host-$RANK exec "$@"', "sh"]
        return words

    def side_by_side(self, works: Iterable[Callable[[], object]], most: int = 8) -> None:
        """Starts the works in their order. Each gets two cores, and all of them share the GPU."""
        workers = min(most, max(2, len(os.sched_getaffinity(0)) // 2))
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda work: work(), works))

    def check_all(self, programs: Iterable[Program]) -> None:
        self.side_by_side(partial(self.supervisor.check, each) for each in programs)
