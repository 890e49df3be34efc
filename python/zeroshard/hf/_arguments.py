"""Checks `TrainingArguments`, and settles a config with them."""

from __future__ import annotations

import math
from typing import Any

from .. import _switch
from .._error import Error
from .._job import device
from .._job_config import JobConfig
from .._patches import Call, Patch, require
from ._host import PRECISIONS

SOURCE = "the Trainer's arguments give"
_OWN_CONFIG = "_zeroshard_config"
_UNSUPPORTED = {
    "deepspeed_plugin": "Call zeroshard.hf.enable() before you make the arguments.",
    "fsdp": "Remove it, since zeroshard shards the model.",
    "parallelism_config": "Remove it. The config's sequence_parallel_size divides sequences.",
    "auto_find_batch_size": "Choose a batch size.",
    "save_on_each_node": "Save to a file system that all ranks see.",
    "bf16_full_eval": "Use bf16, which also applies to evaluation.",
    "fp16_full_eval": "Use fp16, which also applies to evaluation.",
}
# These update inside backward, or swap the weights for evaluation.
_UNSUPPORTED_OPTIMIZERS = ("lomo", "layerwise", "schedule_free")


def optimizer_name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))


def check(args: Any) -> None:
    for name, remedy in _UNSUPPORTED.items():
        if getattr(args, name):
            raise Error(f"zeroshard does not support the Trainer's `{name}`. {remedy}")
    if any(each in optimizer_name(args) for each in _UNSUPPORTED_OPTIMIZERS):
        raise Error(
            f'zeroshard does not support optim="{optimizer_name(args)}", which changes the weights '
            'outside its step. To save memory, use "adamw_8bit" or offload.'
        )
    if args.n_gpu > 1:
        raise Error(
            f"one process sees {args.n_gpu} GPUs. Start a rank for each with `zeroshard launch` or "
            "torchrun, or choose one with CUDA_VISIBLE_DEVICES."
        )


def settled(given: JobConfig, args: Any) -> JobConfig:
    """The Trainer itself accumulates and clips, so the config may only repeat its arguments."""
    config, limit = JobConfig(given), args.max_grad_norm or 0
    steps = args.gradient_accumulation_steps
    wanted = {
        "train_micro_batch_size_per_gpu": args.per_device_train_batch_size,
        "gradient_accumulation_steps": steps,
        "train_batch_size": args.train_batch_size * steps * config.mesh().data_size(),
        "gradient_clipping": limit if 0 < limit < math.inf else 0,
    }
    config.settle(wanted, SOURCE)
    for key in wanted:
        del config.values[key]
    if "optimizer" in config.values:
        rates = {"lr": args.learning_rate, "weight_decay": args.weight_decay}
        if str(config.get("optimizer.type", "adam")).startswith("adam"):
            rates |= {"betas": [args.adam_beta1, args.adam_beta2], "eps": args.adam_epsilon}
        config.settle({f"optimizer.params.{key}": each for key, each in rates.items()}, SOURCE)
    return config


def _post_init(call: Call) -> None:
    """transformers does not see the script's DeepSpeed config, and so never imports DeepSpeed."""
    args = call["self"]
    source, args.deepspeed = args.deepspeed, None
    _switch.forget_taken()
    if source:
        is_text = isinstance(source, str) and source.lstrip().startswith("{")
        _switch.adopt(JobConfig.from_text(source) if is_text else JobConfig(source))
    args.use_cpu = args.use_cpu or device().type == "cpu"
    call.run()
    if source:
        config = JobConfig(_switch.config())
        config.settle_precision(PRECISIONS.get(args.mixed_precision), SOURCE)
        _switch.adopt(config)
        vars(args)[_OWN_CONFIG] = config.values


def take_config(args: Any) -> None:
    """Puts in force the `deepspeed=` of these arguments, and not that of an earlier Trainer's."""
    own = vars(args).get(_OWN_CONFIG)
    _switch.take(None if own is None else JobConfig(own))


def patch(module: Any) -> None:
    kind = require(module, "TrainingArguments")
    Patch(kind, "__post_init__", ["self"], _post_init, _switch.is_enabled).install()
