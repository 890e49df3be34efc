"""Trains a small GPT-2, resumes its checkpoint in other layouts, and compares validation losses."""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

TOLERANCE = 1e-3


class Layout(NamedTuple):
    degree: int
    ranks: int


# For each layout that saves, those that load.
_USUAL = {
    Layout(2, 4): [Layout(2, 4), Layout(2, 2)],
    Layout(1, 2): [Layout(1, 1), Layout(1, 4)],
    Layout(2, 2): [Layout(2, 4)],
}
_NEW_DEGREE = {Layout(2, 4): [Layout(1, 2)], Layout(1, 2): [Layout(4, 4)], Layout(2, 2): []}
_CASES: dict[str, tuple[dict[str, object], dict[Layout, list[Layout]]]] = {
    "0": ({"stage": 0}, {Layout(2, 4): [Layout(2, 4)]}),
    "1": ({"stage": 1}, _USUAL),
    "2": ({"stage": 2}, _USUAL),
    "2, offload": ({"stage": 2, "offload_optimizer": {"device": "cpu"}}, _USUAL),
    "3": ({"stage": 3}, {saver: _USUAL[saver] + _NEW_DEGREE[saver] for saver in _USUAL}),
}


def train(options: argparse.Namespace, config: Path, layout: Layout, out: Path) -> float:
    """Starts or resumes a run in `out`, and returns its final validation loss."""
    flags = {
        "model": "gpt2-tiny",
        "config": config,
        "data": options.data,
        "seq-len": options.seq_len,
        "batch-size": 8,
        "ranks": layout.ranks,
        "tp": layout.degree,
        "steps": options.steps,
        "save-every": options.save_at,
        "out": out,
    }
    command = [options.program, "train", "--resume", *(f"--{k}={v}" for k, v in flags.items())]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    if out.name == "resumed" and len(metrics) != options.steps - options.save_at:
        sys.exit(f"The run in {layout} did not resume after step {options.save_at}.")
    if "val_loss" not in metrics[-1]:
        sys.exit(f"{options.data} is too short to hold a sequence out. Give a longer text.")
    return float(metrics[-1]["val_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="zeroshard")
    parser.add_argument("--data", type=Path, required=True, help="a text file")
    parser.add_argument("--steps", type=int, default=1100)
    parser.add_argument("--save-at", type=int, default=1000)
    parser.add_argument("--seq-len", type=int, default=256)
    options = parser.parse_args()
    if not 0 < options.save_at < options.steps:
        parser.error("--save-at must be from 1 to below --steps")

    print("| Stage | Degree | Ranks | Not stopped | Resumed | Difference |\n" + "|---" * 6 + "|")
    gaps = []
    for stage, (zero, layouts) in _CASES.items():
        for saver, loaders in layouts.items():
            with tempfile.TemporaryDirectory() as scratch:
                config, first, second = (Path(scratch, n) for n in ("ds.json", "first", "resumed"))
                config.write_text(json.dumps({"zero_optimization": zero}))
                expected = train(options, config, saver, first)
                for loader in loaders:
                    tag = f"step-{options.save_at}"
                    shutil.copytree(first / tag, second / tag)
                    loss = train(options, config, loader, second)
                    shutil.rmtree(second)
                    gaps.append(abs(loss / expected - 1))
                    moves = " | ".join(f"{old} → {new}" for old, new in zip(saver, loader))
                    print(
                        f"| {stage} | {moves} | {expected:.6f} | {loss:.6f} | {gaps[-1]:.6%} |",
                        flush=True,
                    )
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"A resumed run is further than {TOLERANCE:.1%} from the one that went on.")


if __name__ == "__main__":
    main()
