"""One rank of the comparisons under TRL and the Trainer. It takes peer.py's task.

Every side runs `train`, which knows nothing of zeroshard. They differ in what `main` switches on.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import accelerate
import datasets
import torch
import transformers
import trl
from measure import CUDA, DEVICE, Meter

Json = dict[str, Any]
_TOKENS = 128


class _Clock(transformers.TrainerCallback):  # type: ignore[misc]
    """Times all that lies between the ends of two steps."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._timing = meter, ExitStack()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._timing.close()
        self._timing.enter_context(self._meter.timing())

    on_train_begin = on_step_end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._timing.close()
        self._meter.seconds.pop()


def _tokens(row: int, count: int = _TOKENS) -> list[int]:
    return [100 + (37 * row + 11 * i) % 9000 for i in range(count)]


def _text(row: int) -> str:
    return "".join([" one", " two", " red", " blue"][each % 4] for each in _tokens(row, 32))


def train(task: Json, meter: Meter, **sharding: Any) -> None:
    rows = range(2 * task["steps"] * int(os.environ["WORLD_SIZE"]))
    options = {
        "output_dir": tempfile.gettempdir(),
        "max_steps": task["steps"],
        "per_device_train_batch_size": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": task["config"]["bf16"]["enabled"],
        "use_cpu": not CUDA and "deepspeed" not in sharding,
        **sharding,
    }
    if task["work"] == "DPO":
        pairs = [
            {"prompt": _text(i), "chosen": _text(i + 1), "rejected": _text(i + 2)} for i in rows
        ]
        data = datasets.Dataset.from_list(pairs)
        trainer = trl.DPOTrainer(task["model"], args=trl.DPOConfig(**options), train_dataset=data)
    elif task["work"] == "SFT":
        data = datasets.Dataset.from_list([{"input_ids": _tokens(row)} for row in rows])
        trainer = trl.SFTTrainer(task["model"], trl.SFTConfig(**options), train_dataset=data)
    else:
        arguments = transformers.TrainingArguments(**options)
        samples = [{"input_ids": _tokens(row), "labels": _tokens(row)} for row in rows]
        trainer = transformers.Trainer(_load(task), arguments, train_dataset=samples)
    trainer.add_callback(_Clock(meter))
    trainer.train()
    meter.losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]


def _load(task: Json) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        task["model"], dtype=torch.float32, use_cache=False
    )


def loop(task: Json, meter: Meter) -> None:
    import zeroshard as zs

    with zs.ZeroInit():
        model = _load(task).train()
    optimizer = zs.Optimizer(model, torch.optim.AdamW(model.parameters(), 5e-5))
    torch.distributed.init_process_group("gloo")
    for step in range(task["steps"]):
        tokens = torch.tensor([_tokens(step)], device=DEVICE)
        with meter.timing():
            model(input_ids=tokens, labels=tokens).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def _let_deepspeed_use_cpus() -> None:
    """On CPUs, accelerate would see one process, and transformers no device that has bf16."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    kinds = accelerate.DistributedType
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", kinds.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True


def _let_fsdp_use_cpus() -> None:
    """On CPUs, accelerate would ignore the plug-in and run DDP."""
    initialize = accelerate.state.AcceleratorState.__init__

    def with_plugin(state: Any, *arguments: Any, **options: Any) -> None:
        initialize(state, *arguments, **options)
        if plugin := options.get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, plugin
            accelerate.PartialState._shared_state["distributed_type"] = state.distributed_type
            if state.mixed_precision != "no":
                plugin.set_mixed_precision(state.mixed_precision)

    accelerate.state.AcceleratorState.__init__ = with_plugin


def main() -> None:
    task = json.loads(sys.argv[1])
    side, meter = task["side"], Meter()
    config = {
        **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto"),
        "bf16": {"enabled": "auto"},
        # Without it, DeepSpeed's gathers over Gloo give wrong weights.
        "zero_optimization": {"stage": 3, "stage3_allgather_sequential": not CUDA},
    }
    if side == "loop":
        loop(task, meter)
    elif side == "DeepSpeed":
        if not CUDA:
            _let_deepspeed_use_cpus()
        train(task, meter, deepspeed=config)
    elif side == "FSDP2":
        if not CUDA:
            _let_fsdp_use_cpus()
        train(task, meter, fsdp=True, fsdp_config={"version": 2})
    else:
        import zeroshard.hf

        zeroshard.hf.enable()
        train(task, meter, **({"deepspeed": config} if side == "with config" else {}))
    meter.report()


if __name__ == "__main__":
    main()
