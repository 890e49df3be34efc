"""Runs zeroshard and FSDP2 in turn on the same work, and prints medians, spreads and ratios."""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from warm import warm_memory

Sample = tuple[float, float]  # The slowest rank's seconds and the largest rank's MiB.

_NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
_GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_positions": 1024, **_NO_DROPOUT}
_LLAMA_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
_MODELS = {
    "GPT-2 124M": {**_GPT2, "n_layer": 12, "n_embd": 768, "n_head": 12},
    "GPT-2 774M": {**_GPT2, "n_layer": 36, "n_embd": 1280, "n_head": 20},
    "Llama 1.1B": {"model_type": "llama", **dict(zip(_LLAMA_KEYS, (22, 2048, 5632, 32, 4, 32000)))},
    "Llama 8B": {"model_type": "llama", **dict(zip(_LLAMA_KEYS, (32, 4096, 14336, 32, 8, 128256)))},
}
# FSDP2 gets the allocator setting that suits each kind of work best.
_LEAN_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "131072"}
_FAST_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.cuda = torch.cuda.is_available() and os.environ.get("ZEROSHARD_DEVICE") != "cpu"
        self.warm_mib = 0 if options.cold or self.cuda else 3500

    def zeroshard(self, *words: object, env: dict[str, str] | None = None) -> str:
        command = [str(word) for word in (self.options.programs / "zeroshard", *words)]
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        variables["ZEROSHARD_BENCH_WARM_MIB"] = str(self.warm_mib)
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def sample(self, ranks: int, *command: object, env: dict[str, str] | None = None) -> Sample:
        printed = self.zeroshard("launch", "-n", ranks, *command, env=env)
        reports = [json.loads(line) for line in re.findall(r'\{"seconds".*', printed)]
        return max(r["seconds"] for r in reports), max(r["mib"] for r in reports)

    def config(self, model: str) -> Path:
        path = self.scratch / "config.json"
        path.write_text(json.dumps(_MODELS[model]))
        return path

    def row(
        self, title: str, peer: str, ours: Callable[[], Sample], theirs: Callable[[], Sample]
    ) -> None:
        rounds = [(ours(), theirs()) for _ in range(self.options.repeats)]
        cells, medians = [], []
        for side in zip(*rounds):
            times = [seconds for seconds, _ in side]
            medians.append(statistics.median(times))
            memory = max(mib for _, mib in side)
            cells.append(
                f"{medians[-1]:.2f} s ({min(times):.2f}-{max(times):.2f})"
                + (f", {memory:.0f} MiB" if memory else "")
            )
        print(
            f"| {title} | {cells[0]} | {peer}: {cells[1]} | {medians[1] / medians[0]:.2f}x |",
            flush=True,
        )

    def against_fsdp2(self, title: str, malloc: dict[str, str], *words: object) -> None:
        ranks, peer = self.options.ranks, Path(__file__).with_name("fsdp2.py")
        self.row(
            title,
            "FSDP2",
            lambda: self.sample(ranks, self.options.programs / "zeroshard_bench", *words),
            lambda: self.sample(ranks, sys.executable, peer, *words, env=malloc),
        )

    def saved(self) -> tuple[Path, Path]:
        checkpoint, folder = self.scratch / "checkpoint", self.scratch / "model"
        if not folder.exists():
            self.zeroshard(
                "init", "-n", 2, "--model", self.config("GPT-2 774M"), "--out", checkpoint
            )
            self.zeroshard("consolidate", checkpoint, folder)
            os.sync()
        return checkpoint, folder

    def init(self) -> None:
        model = "Llama 8B" if self.cuda else "Llama 1.1B"
        self.against_fsdp2(f"Random init, {model}", _LEAN_MALLOC, "init", self.config(model))

    def load(self) -> None:
        self.against_fsdp2("Load GPT-2 774M", _LEAN_MALLOC, "load", self.saved()[1])

    def step(self) -> None:
        model, batch, length = ("Llama 1.1B", 4, 2048) if self.cuda else ("GPT-2 124M", 1, 128)
        title = f"Stage 3 step, {model}, {batch} x {length} tokens a rank"
        self.against_fsdp2(title, _FAST_MALLOC, "step", self.config(model), batch, length)

    def consolidate(self) -> None:
        checkpoint, folder = self.saved()
        out = self.scratch / "out.safetensors"

        def ours() -> Sample:
            out.unlink(missing_ok=True)
            return self.sample(
                1, self.options.programs / "zeroshard_bench", "consolidate", checkpoint, out
            )

        def copy() -> Sample:
            out.unlink(missing_ok=True)
            warm_memory(self.warm_mib)
            start = time.perf_counter()
            subprocess.run(["cp", "--reflink=never", folder / "model.safetensors", out], check=True)
            return time.perf_counter() - start, 0

        self.row("Consolidate GPT-2 774M", "`cp`", ours, copy)


def main() -> None:
    works = ("init", "step", "load", "consolidate")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of zeroshard and zeroshard_bench")
    parser.add_argument("--ranks", type=int, default=min(2, torch.cuda.device_count() or 2))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=works, default=works)
    parser.add_argument("--cold", action="store_true", help="do not touch memory before a run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, Path(scratch))
        where = f"{torch.cuda.get_device_name()}, bf16" if bench.cuda else "CPU, fp32"
        print(f"{options.ranks} ranks, {where}, PyTorch {torch.__version__}\n")
        print("| Work | zeroshard | Peer | Speed ratio |\n|---|---|---|---|", flush=True)
        for work in options.only:
            getattr(bench, work)()


if __name__ == "__main__":
    main()
