"""Runs zeroshard and its peers in turn on the same work, and prints medians, spreads and ratios."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
from measure import CUDA, DEVICE
from runner import Runner
from tables import Table
from targets import TARGETS
from works import CPU_WORKS, GPU_WORKS


def print_table(table: Table) -> None:
    if not table.sides:
        print(f"{table.title}: {table.note}\n", flush=True)
        return
    first = table.sides[0]
    print(f"| {table.title} | Median | Range | Ratio | Memory |\n|---|---|---|---|---|")
    for side in table.sides:
        memory = "" if side.mib is None else f"{side.mib:.0f} MiB"
        spread = f"{min(side.seconds):.3g}-{max(side.seconds):.3g}"
        ratio = side.median / first.median
        print(f"| {side.name} | {side.median:.3g} s | {spread} | {ratio:.2f} | {memory} |")
    print(f"\n{table.note}\n" if table.note else "", flush=True)


def main() -> None:
    works = {work.__name__: work for work in (*CPU_WORKS, *GPU_WORKS)}
    usual = [work.__name__ for work in (GPU_WORKS if CUDA else CPU_WORKS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of zeroshard's programs")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() if CUDA else 2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=works, default=usual)
    parser.add_argument("--cold", action="store_true", help="do not touch memory before a run")
    parser.add_argument("--small", action="store_true", help="try the benchmarks on tiny models")
    parser.add_argument("--chart", type=Path, help="also draw the main results into this SVG file")
    options = parser.parse_args(namespace=argparse.Namespace(device=DEVICE))

    where = torch.cuda.get_device_name() if CUDA else "CPU"
    heading = f"{options.ranks} ranks, {where}, PyTorch {torch.__version__}"
    print(f"{heading}. A ratio is the row's time over the first row's.\n", flush=True)
    charted = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.only:
            for table in works[name](Runner(options, Path(scratch))):
                print_table(table)
                charted += [table] if table.charted else []
            if name in TARGETS:
                print(f"Target: {TARGETS[name]}.\n", flush=True)
    if options.chart and charted:
        from chart import draw  # A GPU host may lack matplotlib.

        draw(charted, heading, options.chart)


if __name__ == "__main__":
    main()
