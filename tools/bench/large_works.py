"""The comparisons for models that are larger than memory. Each runs on one rank."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from runner import FAST_MALLOC, LEAN_MALLOC, Json, Runner, Side
from tables import Table, agreement, config_of, side_of, steps_of


def _alone(task: Json, names: dict[str, str]) -> list[Side]:
    sides = [
        side_of(side, {**task, "frameworks": "hf_frameworks", "warm_mib": 0}, name)
        for side, name in names.items()
    ]
    for side in sides:
        side.ranks = 1
    return sides


def _train(runner: Runner, *flags: object) -> tuple[str, list[Json]]:
    """Runs `zeroshard train` on the manual's text, and returns its output and its metrics."""
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    data, out = runner.scratch / "text.bin", runner.scratch / "run"
    data.write_bytes(
        "".join(page.read_text() for page in pages).encode().decode("latin-1").encode("utf-16-le")
    )
    printed = runner.zeroshard("train", "--data", data, "--out", out, *flags)
    lines = (out / "metrics.jsonl").read_text().splitlines() if out.exists() else []
    shutil.rmtree(out, ignore_errors=True)
    return printed, [json.loads(line) for line in lines]


def disk(runner: Runner) -> Iterator[Table]:
    place = {"device": "nvme", "nvme_path": str(runner.scratch / "swap")}
    # DeepSpeed keeps weights in memory unless it is told not to, and needs buffers of these sizes.
    config = config_of(
        offload_param={**place, "max_in_cpu": 0, "buffer_size": 2.5e7, "buffer_count": 24},
        offload_optimizer={
            **place,
            "pipeline_read": True,
            "pipeline_write": True,
            "buffer_count": 16,
        },
        sub_group_size=2e7,
    )
    config["zero_force_ds_cpu_optimizer"] = False  # Every side gets PyTorch's fused AdamW.
    task = {**steps_of(runner.folder("Llama 134M"), 1, 128, 5), "config": config}
    sides = _alone(task, {"Python": "zeroshard", "DeepSpeed": "DeepSpeed"})
    # DeepSpeed takes a buffer for each weight that it keeps or prefetches, and may run out.
    few = {
        "stage3_param_persistence_threshold": 0,
        "stage3_prefetch_bucket_size": 4e6,
        "stage3_max_reuse_distance": 0,
    }
    sides[1].task["config"] = {
        **config,
        "zero_optimization": {**config["zero_optimization"], **few},
    }
    runner.time(sides, LEAN_MALLOC)
    count = runner.parameters("Llama 134M")
    traffic = (
        f"{side.name} reads {side.disk_bytes[0] / count:.1f} "
        f"and writes {side.disk_bytes[1] / count:.1f} bytes for each parameter."
        for side in sides
    )
    yield Table(
        "Step from disk, Llama 134M, 1 x 128 tokens", sides, " ".join([agreement(sides), *traffic])
    )


def large_disk(runner: Runner) -> Iterator[Table]:
    shape = ("--model", runner.config_file("Llama 1.1B"), "--batch-size", 1, "--seq-len", 64)
    _, metrics = _train(
        runner, *shape, "--steps", 3, "--val-fraction", 0, "--nvme-path", runner.scratch / "swap"
    )
    earlier, last = metrics[-2:]
    step = 64 / last["tokens_per_second"]
    busy, waiting = (
        last[key] - earlier[key] for key in ("disk_busy_seconds", "disk_waiting_seconds")
    )
    parts = {"The disk's traffic": busy, "The computation": step - waiting, "The step": step}
    sides = [Side(name, {}, seconds=[seconds]) for name, seconds in parts.items()]
    sides[-1].mib = last["peak_memory_bytes"] / 2**20
    yield Table("Step from disk, Llama 1.1B, 1 x 64 tokens. Memory includes the program", sides)

    out = runner.scratch / "streamed"
    printed = runner.zeroshard("init", "--model", runner.config_file("Llama 8B"), "--out", out)
    shutil.rmtree(out)
    yield Table("Llama 8B in fp32, straight into its checkpoint", [], printed)


def qlora(runner: Runner) -> Iterator[Table]:
    task = steps_of(runner.folder("Llama 1.1B"), 1, 128, 4)
    sides = _alone(task, {"QLoRA": "zeroshard", "PEFT": "transformers, PEFT and bitsandbytes"})
    runner.time(sides, FAST_MALLOC)
    runner.weigh(sides)
    yield Table("QLoRA step, Llama 1.1B, 1 x 128 tokens", sides, agreement(sides))


def large_qlora(runner: Runner) -> Iterator[Table]:
    rehearsal = ("--quantize", "nf4", "--precision", "bf16", "--rehearse", 0)
    shape = ("--model", runner.config_file("Llama 8B"), "--batch-size", 1, "--seq-len", 64)
    printed, _ = _train(
        runner, *shape, "--steps", 1, "--val-fraction", 0, "--lora", 8, "-n", 1, *rehearsal
    )
    yield Table("A QLoRA step of Llama 8B", [], printed)
    printed = runner.zeroshard(
        "init", "--model", runner.config_file("Llama 70B"), "-n", 2, *rehearsal
    )
    yield Table("Llama 70B in NF4, as rank 0 of 2", [], printed)


def adam_8bit(runner: Runner) -> Iterator[Table]:
    common = ("--model", "llama-tiny", "--seq-len", 64, "--steps", 300, "--schedule", "linear")
    plain, small = (
        _train(runner, *common, "--optimizer", name)[1][-1]["val_loss"]
        for name in ("AdamW", "AdamW8bit")
    )
    note = f"AdamW {plain:.4f}, AdamW8bit {small:.4f}, which is {small / plain - 1:+.2%}."
    yield Table("Held-out loss after 300 steps on this manual", [], note)


LARGE_WORKS = (disk, large_disk, qlora, large_qlora, adam_8bit)
