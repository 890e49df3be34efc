"""The switch for a whole process."""

from __future__ import annotations

import functools
import os
from typing import Any

from .. import _lone_calls, _switch
from .._config import ConfigLike
from .._imports import after_import
from .._job import device
from .._job_config import JobConfig
from .._patches import Call, Patch
from . import _accelerate, _arguments, _trainer


def _write_whole(call: Call) -> Any:
    return call.run(tensors=_lone_calls.whole_copies(call["tensors"]))


def _patch_safetensors(module: Any) -> None:
    Patch(module, "_flatten_as_ptr", ["tensors"], _write_whole, _switch.is_enabled).install()


@functools.cache
def install() -> None:
    """These patches leave alone each Accelerator that was made with the switch off."""
    after_import("accelerate.accelerator", _accelerate.patch)
    after_import("transformers.trainer", _trainer.patch)
    after_import("transformers.training_args", _arguments.patch)
    after_import("safetensors.torch", _patch_safetensors)


def enable(config: ConfigLike | None = None) -> None:
    """Collective. From now on, models are loaded sharded, and accelerate trains them with ZeRO.

    Call it before the script makes a model, an `Accelerator` or `TrainingArguments`.

    Args:
        config: A dict, the path of a JSON file, or a `Config`. The default is the script's own
            DeepSpeed config, or else stage 3.
    """
    _switch.enable(None if config is None else JobConfig(config))
    _switch.take_deepspeed_configs()
    install()
    if device().type == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    # `accelerate launch --use_deepspeed` describes its plug-in in other variables.
    if os.environ.pop("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        from accelerate import DeepSpeedPlugin

        _switch.adopt(JobConfig(DeepSpeedPlugin().deepspeed_config))
