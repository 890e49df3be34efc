"""Turns `TrainingArguments` into an engine's config."""

from __future__ import annotations

import math
from typing import Any

import torch
from transformers import TrainingArguments

from .._config import Config
from .._error import Error
from .._job import device, world_size


def check_arguments(args: TrainingArguments) -> None:
    unsupported = {
        "deepspeed": "Pass that config as the Trainer's `config`.",
        "fsdp": "Remove it, since zeroshard shards the model.",
        "parallelism_config": "Remove it.",
        "torch_compile": "Call `block.compile()` on each block of the model.",
        "auto_find_batch_size": "Choose a batch size.",
        "save_on_each_node": "Save to a file system that all ranks see.",
    }
    for name, remedy in unsupported.items():
        if getattr(args, name):
            raise Error(f"zeroshard.hf.Trainer does not support `{name}`. {remedy}")
    if args.n_gpu > 1:
        raise Error(
            f"one process sees {args.n_gpu} GPUs. Start a rank for each with `zeroshard launch` or "
            "torchrun, or choose one with CUDA_VISIBLE_DEVICES."
        )
    if (args.world_size, args.device.type) != (world_size(), device().type):
        raise Error(
            f"transformers sees {args.world_size} ranks on {args.device.type}, but zeroshard sees "
            f"{world_size()} on {device().type}. Start the job with `zeroshard launch` or "
            "torchrun. To train on the CPU, pass use_cpu=True and set ZEROSHARD_DEVICE=cpu."
        )


def precision(args: TrainingArguments) -> torch.dtype | None:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None


def _settle(section: dict[str, Any], wanted: dict[str, Any], path: str = "") -> None:
    """Writes the arguments' values into a section, which may only repeat them."""
    for key, value in wanted.items():
        if isinstance(value, dict):
            _settle(section.setdefault(key, {}), value, f"{path}{key}.")
            continue
        stated = section.get(key)
        if not (stated is None or _plain(stated) in ("auto", _plain(value))):
            raise Error(
                f"the config has {stated} for {path}{key}, but the Trainer's arguments give "
                f'{value}. Set the key to "auto", or change the argument.'
            )
        section[key] = value


def _plain(value: Any) -> Any:
    """A config may write a number as text, and a word in any letter case."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    try:
        return float(value)
    except ValueError:
        return value.lower()


def _section_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What a config's `optimizer` may say of the Trainer's."""
    defaults = optimizer.defaults
    params = {key: defaults[key] for key in ("eps", "momentum") if key in defaults}
    if "betas" in defaults:
        params["betas"] = [float(each) for each in defaults["betas"]]
    return {"type": type(optimizer).__name__, "params": params}


def engine_config(
    config: Config, args: TrainingArguments, optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    """The Trainer itself accumulates, clips and makes the optimizer, so those keys are removed."""
    settled = config._as_dict()
    limit = args.max_grad_norm or 0
    section = _section_of(optimizer)
    section["params"] |= {"lr": args.learning_rate, "weight_decay": args.weight_decay}
    wanted = {
        "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
        "gradient_accumulation_steps": args.gradient_accumulation_steps,
        "train_batch_size": args.train_batch_size * args.gradient_accumulation_steps * world_size(),
        "gradient_clipping": limit if 0 < limit < math.inf else 0,
        "optimizer": section,
    }
    _settle(settled, wanted)
    return {key: value for key, value in settled.items() if key not in wanted}
