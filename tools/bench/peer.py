"""One rank of a peer or of a floor. It takes the same task as zeroshard_bench."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from frameworks import Plain
from measure import CUDA, DEVICE, Meter, reset_peak, touched, warm_memory
from shapes import gpt2, llama

_PIECE = 8 << 20


def train(task: dict[str, Any], framework: Plain, meter: Meter) -> None:
    folder = Path(task["model"])
    config = json.loads((folder / "config.json").read_text())
    model, update = framework.for_training(framework.load(config, folder))
    reset_peak()  # What loading took is not the step's.
    micro_batches = task["config"].get("gradient_accumulation_steps", 1)
    count = micro_batches * task["batch"] * (task["length"] + 1)
    for step in range(task["steps"]):
        first = (step * dist.get_world_size() + dist.get_rank()) * count
        batches = torch.arange(first, first + count, device=DEVICE).square() % config["vocab_size"]
        with meter.timing():
            for tokens in batches.view(micro_batches, task["batch"], -1):
                logits = model(tokens[:, :-1])
                logits = getattr(logits, "logits", logits).flatten(0, 1).float()
                loss = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())
                del logits
                update(loss)
        meter.losses.append(loss.item())


def export(task: dict[str, Any], framework: Plain) -> Meter:
    model = framework.initialize(json.loads(Path(task["model"]).read_text()))
    warm_memory(task["warm_mib"])
    reset_peak()
    meter = Meter()
    with meter.timing():
        model.save_pretrained(task["folder"])
        for path in Path(task["folder"]).iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
    return meter


def move_bytes(task: dict[str, Any], meter: Meter) -> None:
    """Writes or reads as much as this rank's files in a checkpoint hold."""
    files = sorted(Path(task["folder"]).glob(f"*/*-{dist.get_rank():05d}-*"))
    memory = memoryview(touched(sum(path.stat().st_size for path in files)))
    warm_memory(task["warm_mib"])
    copy = Path(task["folder"], f"copy-{dist.get_rank()}")
    with meter.timing():
        if task["work"] == "save":
            with copy.open("wb", buffering=0) as out:
                for start in range(0, len(memory), _PIECE):
                    out.write(memory[start : start + _PIECE])
                os.fsync(out.fileno())
        else:
            for path in files:
                with path.open("rb", buffering=0) as source:
                    while count := source.readinto(memory[:_PIECE]):
                        memory = memory[count:]
    copy.unlink(missing_ok=True)


def run_floor(task: dict[str, Any], meter: Meter) -> None:
    if task["work"] in ("save", "resume"):
        move_bytes(task, meter)
    elif task["work"] == "consolidate":
        with meter.timing():
            subprocess.run(["cp", "--reflink=never", task["model"], task["folder"]], check=True)
    else:
        with meter.timing():
            memory = touched(task["bytes"] // dist.get_world_size())
        memory.close()


def main() -> None:
    task = json.loads(sys.argv[1])
    if CUDA:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if CUDA else "gloo")
    # A GPU host may lack what transformers' side needs.
    frameworks = importlib.import_module(task.get("frameworks", "frameworks")).FRAMEWORKS
    framework = frameworks.get(task["side"], Plain)(task["config"], trains=task["work"] == "step")
    for shape in (gpt2(1, 8, 1, 8), llama(1, 64, 8, 32, 8)):
        framework.initialize(shape)
    warm_memory(task["warm_mib"])
    meter = Meter()
    source = Path(task["model"])
    if task["side"] == "bytes":
        run_floor(task, meter)
    elif task["work"] == "step":
        train(task, framework, meter)
    elif task["work"] == "export":
        meter = export(task, framework)
    else:
        with meter.timing():
            if task["work"] == "init":
                model = framework.initialize(json.loads(source.read_text()))
            else:
                model = framework.load(json.loads((source / "config.json").read_text()), source)
        del model
    meter.report()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
