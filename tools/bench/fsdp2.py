"""FSDP2's side of compare.py. It takes the same arguments as zeroshard_bench."""

from __future__ import annotations

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peer_models import build, initialize
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from warm import warm_memory

CUDA = torch.cuda.is_available() and os.environ.get("ZEROSHARD_DEVICE") != "cpu"
DEVICE = "cuda" if CUDA else "cpu"


def peak_mib() -> float:
    if CUDA:
        return float(torch.cuda.max_memory_allocated() / 2**20)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def seconds_of(work: Callable[[], object]) -> float:
    def settle() -> float:
        if CUDA:
            torch.cuda.synchronize()
        return time.perf_counter()

    dist.barrier()
    start = settle()
    kept = work()
    seconds = settle() - start
    del kept
    return seconds


def sharded(config: dict[str, Any], mesh: Any, trains: bool = False) -> Any:
    """FSDP2's fastest way: build on the meta device, shard each block, then allocate."""
    with torch.device("meta"):
        model = build(config)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if CUDA else None)
    if CUDA and not trains:
        model.to(torch.bfloat16)
    for module in (*model.blocks(), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model.to_empty(device=DEVICE)


def load(folder: Path, mesh: Any) -> Any:
    model = sharded(json.loads((folder / "config.json").read_text()), mesh)
    dcp.load(
        dict(model.named_parameters()), storage_reader=dcp.HuggingFaceStorageReader(str(folder))
    )
    return model


def median_step(config: dict[str, Any], batch: int, length: int, mesh: Any) -> float:
    model = initialize(sharded(config, mesh, trains=True))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    tokens = torch.randint(config["vocab_size"], (batch, length + 1), device=DEVICE)

    def step() -> None:
        logits = model(tokens[:, :-1]).flatten(0, 1).float()
        torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return statistics.median([seconds_of(step) for _ in range(5)][2:])


def main() -> None:
    work, source, *sizes = sys.argv[1:]
    if CUDA:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if CUDA else "gloo")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    warm_up = {"model_type": "gpt2", "n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 8}
    initialize(sharded({**warm_up, "vocab_size": 8}, mesh))
    warm_memory(int(os.environ.get("ZEROSHARD_BENCH_WARM_MIB", "0")), dist.barrier)
    baseline = peak_mib()
    if work == "load":
        seconds = seconds_of(lambda: load(Path(source), mesh))
    else:
        config = json.loads(Path(source).read_text())
        if work == "init":
            seconds = seconds_of(lambda: initialize(sharded(config, mesh)))
        else:
            seconds = median_step(config, int(sizes[0]), int(sizes[1]), mesh)
    print(json.dumps({"seconds": seconds, "mib": peak_mib() - baseline}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
