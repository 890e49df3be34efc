"""One rank of the comparisons of mixtures of experts. It takes peer.py's task."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from measure import CUDA, DEVICE, Meter

import zeroshard as zs

Json = dict[str, Any]
_Update = Callable[[torch.Tensor], None]
_load = transformers.AutoModelForCausalLM.from_pretrained


def _by_engine(engine: Any) -> _Update:
    def update(loss: torch.Tensor) -> None:
        engine.backward(loss)
        engine.step()

    return update


def _ours(task: Json) -> tuple[Any, _Update]:
    with zs.ZeroInit(task["config"]):
        model = _load(task["model"])
    return model, _by_engine(zs.Engine(model, task["config"]))


def _transformers(task: Json) -> tuple[Any, _Update]:
    ranks = dist.get_world_size()
    layout = transformers.distributed.DistributedConfig(fsdp_size=ranks, ep_size=ranks)
    model = _load(task["model"], distributed_config=layout)
    # A fused step takes the tensors of one mesh only.
    by_mesh: dict[object, list[torch.Tensor]] = {}
    for parameter in model.parameters():
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    groups = [{"params": each} for each in by_mesh.values()]
    optimizer = torch.optim.AdamW(groups, **task["config"]["optimizer"]["params"], fused=True)

    def update(loss: torch.Tensor) -> None:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, update


def _deepspeed(task: Json) -> tuple[Any, _Update]:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = task["config"]
    config["optimizer"]["params"] |= {"torch_adam": True, "fused": True}
    config["expert_parallel"] |= {"preset_model": "qwen3_moe", "use_grouped_mm": CUDA}
    config["zero_optimization"]["stage"] = 1
    engine = deepspeed.initialize(model=_load(task["model"]), config=config)[0]
    return engine, _by_engine(engine)


def step(task: Json, meter: Meter) -> None:
    sides = {"Python": _ours, "transformers": _transformers, "DeepSpeed": _deepspeed}
    model, update = sides[task["side"]](task)
    model.train()
    for number in range(task["steps"]):
        draw = torch.Generator().manual_seed(100 * number + dist.get_rank())
        tokens = torch.randint(256, (1, task["length"]), generator=draw).to(DEVICE)
        with meter.timing():
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            update(loss)
        meter.losses.append(loss.item())


def write(task: Json) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**task["shape"])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(task["model"])


def qlora(task: Json, meter: Meter) -> None:
    import peft

    config: Json = {"bf16": {"enabled": True}, "zeroshard": {"quantize_frozen": "nf4"}}
    config["optimizer"] = {"type": "AdamW8bit"}
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=stacks)
    with zs.ZeroInit(config):
        shape = transformers.AutoConfig.for_model(**task["shape"], use_cache=False)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_config(shape), lora)
    update = _by_engine(zs.Engine(model.train(), config))
    tokens = torch.arange(task["length"], device=DEVICE).view(1, -1)
    meter.baseline = 0
    with meter.timing():
        update(model(input_ids=tokens, labels=tokens).loss)


def _bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def load(task: Json) -> None:
    # The first load imports the model's code, which must not count.
    with zs.ZeroInit():
        _load(task["warm_up"])
    meter, before = Meter(), _bytes_read()
    with zs.ZeroInit(task["config"]), meter.timing():
        model = _load(task["model"], dtype=torch.bfloat16)
    shards = sum(info.bytes for each in model.parameters() if (info := zs.info(each)))
    meter.disk_bytes = [_bytes_read() - before, shards]
    meter.report()


def main() -> None:
    task = json.loads(sys.argv[1])
    if task["work"] == "write":
        return write(task)
    if task["work"] == "step":
        dist.init_process_group("nccl" if CUDA else "gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if task["work"] == "load":
        return load(task)
    meter = Meter()
    (step if task["work"] == "step" else qlora)(task, meter)
    return meter.report()


if __name__ == "__main__":
    main()
