"""One rank beside transformers' own sharding. It takes peer.py's task."""

from __future__ import annotations

import json
import sys
from typing import Any

import torch
import torch.distributed as dist
import transformers
from measure import CUDA, DEVICE, Meter, warm_memory

import zeroshard as zs

Json = dict[str, Any]


def _load(task: Json, folder: str) -> Any:
    load = transformers.AutoModelForCausalLM.from_pretrained
    if task["side"] == "Python":
        with zs.ZeroInit(task["config"]):
            return load(folder)
    layout = transformers.distributed.DistributedConfig(fsdp_size=dist.get_world_size())
    return load(folder, distributed_config=layout)


def load(task: Json) -> Meter:
    _load(task, task["warm_up"])  # The first load imports the model's code, which must not count.
    warm_memory(task["warm_mib"])
    meter = Meter()
    with meter.timing():
        # A loader may leave the file mapped, and so put its work off until the first update.
        model = _load(task, task["model"])
        for parameter in model.parameters():
            (
                zs.local_shard(parameter) if zs.info(parameter) else parameter.detach().to_local()
            ).mul_(1)
    return meter


def step(task: Json) -> Meter:
    meter = Meter()
    model = _load(task, task["model"]).train()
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
