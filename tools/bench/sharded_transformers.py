"""One rank beside transformers' own sharding. It takes peer.py's task."""

from __future__ import annotations

import gc
import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from files import drop_from_cache, read_into_cache
from measure import CUDA, DEVICE, Meter, warm_memory

import zeroshard as zs

Json = dict[str, Any]


def _load(config: Json | None, folder: str) -> Any:
    """With zeroshard if there is a config."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    if config:
        with zs.ZeroInit(config):
            return load(folder)
    layout = transformers.distributed.DistributedConfig(fsdp_size=dist.get_world_size())
    return load(folder, distributed_config=layout)


def _time_load(task: Json, config: Json | None, meter: Meter) -> None:
    gc.collect()
    dist.barrier()  # A file's pages leave the cache only if no rank has them mapped.
    (read_into_cache if task["cache"] == "warm" else drop_from_cache)(Path(task["model"]))
    warm_memory(task["warm_mib"])
    with meter.timing():
        model = _load(config, task["model"])
        # A loader may leave the file mapped, and so put its work off until the first update.
        for each in model.parameters():
            (zs.local_shard(each) if config else each.detach().to_local()).mul_(1)


def load(task: Json) -> Meter:
    """The two sides take turns in one job."""
    meter = Meter()
    for _ in range(task["steps"]):
        _time_load(task, task["config"], meter)
        _time_load(task, None, meter)
    return meter


def step(task: Json) -> Meter:
    meter = Meter()
    model = _load(task["config"] if task["side"] == "Python" else None, task["model"]).train()
    optimizer = torch.optim.AdamW(
        model.parameters(), **task["config"]["optimizer"]["params"], fused=True
    )
    if task["side"] == "Python":
        optimizer = zs.Optimizer(model, optimizer, {**task["config"], "gradient_clipping": 0})
    for number in range(task["steps"]):
        draw = torch.Generator().manual_seed(100 * number + dist.get_rank())
        tokens = torch.randint(model.config.vocab_size, (1, task["length"]), generator=draw).to(
            DEVICE
        )
        with meter.timing():
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        meter.losses.append(loss.item())
    return meter


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    dist.init_process_group("nccl" if CUDA else "gloo")
    (load if given["work"] == "load" else step)(given).report()
