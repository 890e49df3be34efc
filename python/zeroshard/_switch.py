"""Makes the models that an unchanged script loads come out sharded, with no scope in the script."""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import _C, _experts, _loading, _lone_calls, _whole
from ._block import Block
from ._error import Error
from ._imports import after_import
from ._job_config import JobConfig
from ._patches import Call, Patch, require
from ._scope import ZeroInit


class _State:
    is_enabled = False
    given: JobConfig | None = None  # To `enable`. It overrides the script's.
    of_script: JobConfig | None = None  # From `deepspeed=` or a DeepSpeedPlugin.
    is_taken = False  # Whether a Trainer has taken `of_script`, which no other may then inherit.
    of_block: JobConfig | None = None
    # As in transformers, an HfDeepSpeedConfig counts for as long as the script keeps it.
    kept: Callable[[], Any] = staticmethod(lambda: None)


_state = _State()


def config() -> JobConfig | None:
    """None if the switch is off."""
    kept = _state.kept()
    found = _state.of_block or _state.given or (kept and JobConfig(kept.config)) or _state.of_script
    return found or (JobConfig() if _state.is_enabled else None)


def is_enabled() -> bool:
    return _state.is_enabled


def hosts_accelerators() -> bool:
    """Whether an Accelerator that is made now is zeroshard's."""
    return _state.is_enabled or _state.of_block is not None


def enable(given: JobConfig | None) -> None:
    _lone_calls.allow()
    _state.is_enabled, _state.given = True, given
    install()


def adopt(of_script: JobConfig) -> None:
    if _state.given:
        _whole.print_once(
            "the config given to zeroshard.hf replaces the script's DeepSpeed config."
        )
    _state.of_script, _state.is_taken, _state.kept = of_script, False, lambda: None


def forget_taken() -> None:
    if _state.is_taken:
        _state.of_script, _state.is_taken = None, False


def take(own: JobConfig | None) -> None:
    """Call this as a Trainer is made, with the config of its own arguments."""
    adopt(own) if own else forget_taken()
    _state.is_taken = True


@contextlib.contextmanager
def turned_on(given: JobConfig) -> Iterator[None]:
    install()
    before, _state.of_block = _state.of_block, given
    try:
        yield
    finally:
        _state.of_block = before


def _applies() -> bool:
    is_on = _state.is_enabled or _state.of_block or _state.kept()
    return bool(is_on) and not _C.in_scope() and not _C.is_paused()


def _shards(call: str) -> JobConfig | None:
    """The config, if all ranks are making this call at stage 3. A lone rank gets a whole model."""
    found = config()
    if not found or found.get("zero_optimization.stage", 3) != 3:
        return None
    if _lone_calls.all_came(call):
        return JobConfig(found)
    _whole.print_once(f"the ranks did not come to {call} together, so that model is whole.")
    return None


def _run_whole(call: Call) -> Any:
    with Block(_C.pause):
        return call.run()


def _quantization(wanted: Any) -> str | None:
    """What zeroshard has for a BitsAndBytesConfig."""
    options = wanted if isinstance(wanted, dict) or wanted is None else wanted.to_dict()
    if not options or not (options.get("load_in_4bit") or options.get("load_in_8bit")):
        return None
    if not all(map(_C.names_a_head, options.get("llm_int8_skip_modules") or ())):
        raise Error(
            "zeroshard quantizes every frozen linear layer but the head, and so cannot honour "
            "llm_int8_skip_modules. Remove it."
        )
    return "nf4" if options.get("load_in_4bit") else "int8"


def _freeze_linear_layers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not _C.names_a_head(name):
            module.weight.requires_grad_(False)
        for stack in _experts.stacks_of(module).values():
            stack.requires_grad_(False)


def _from_pretrained(call: Call) -> Any:
    settings = _shards("from_pretrained")
    if settings is None:
        return _run_whole(call)
    if call.get("device_map") is not None:
        call.set("device_map", None)
    if codes := _quantization(call.get("quantization_config")):
        call.set("quantization_config", None)
        settings.set("zeroshard.quantize_frozen", codes)
    with ZeroInit(settings.sharding()), _loading.drawing_as_stock():
        loaded = call.run()
    if codes:
        _freeze_linear_layers(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _then_shard(call: Call, settings: JobConfig, model: nn.Module | None = None) -> Any:
    """Runs the call as it is, so that it draws the numbers that it would under DDP."""
    result = _run_whole(call)
    with ZeroInit(settings.sharding()):
        _loading.declare_all(result if model is None else model)
        _loading.finish(result if model is None else model)
    return result


def _from_config(call: Call) -> Any:
    settings = _shards("from_config")
    if settings is None:
        return _run_whole(call)
    with Block(_C.pause), torch.device("meta"), torch.random.fork_rng(devices=[]):
        size = sum(each.numel() for each in call.run().parameters())
    if size <= _loading.MOST_DRAWN_WHOLE:
        return _then_shard(call, settings)
    with ZeroInit(settings.sharding()):
        return call.run()


def _resize(call: Call) -> Any:
    is_sharded = any(map(_C.is_intercepted, call["self"].parameters()))
    settings = is_sharded and _shards("resize_token_embeddings")
    return _then_shard(call, settings, call["self"]) if settings else call.run()


def _copy_parameter(call: Call) -> Any:
    settings = _C.is_intercepted(call["self"]) and _shards("deepcopy")
    if not settings:
        return call.run()
    with ZeroInit(settings.sharding()):
        return call.run()


def _keep_config(call: Call) -> None:
    """transformers does not learn of the config, and so never calls DeepSpeed."""
    own, source = call["self"], call["config_file_or_dict"]
    base = importlib.import_module("accelerate.utils.deepspeed").HfDeepSpeedConfig
    base.__init__(own, JobConfig(source).values)
    _state.kept = weakref.ref(own)


def _patch_transformers(modeling: Any) -> None:
    models = require(modeling, "PreTrainedModel")
    Patch(models, "from_pretrained", [], _from_pretrained, _applies).install()
    Patch(models, "_from_config", [], _from_config, lambda: _applies() and not _is_meta()).install()
    Patch(models, "resize_token_embeddings", ["self"], _resize, _applies).install()


def _is_meta() -> bool:
    """Whether the script is building a skeleton, as under accelerate's `init_empty_weights`."""
    return bool(nn.ParameterList([torch.empty(0)])[0].is_meta)


def _patch_deepspeed_config(integration: Any) -> None:
    kind = require(integration, "HfDeepSpeedConfig")
    Patch(kind, "__init__", ["config_file_or_dict"], _keep_config, lambda: True).install()


def _patch_diffusers(modeling: Any) -> None:
    models = require(modeling, "ModelMixin")
    Patch(models, "from_pretrained", [], _from_pretrained, _applies).install()


@functools.cache
def install() -> None:
    after_import("transformers.modeling_utils", _patch_transformers)
    after_import("diffusers.models.modeling_utils", _patch_diffusers)
    Patch(nn.Parameter, "__deepcopy__", ["self"], _copy_parameter, _applies).install()


@functools.cache
def take_deepspeed_configs() -> None:
    """From now on, an HfDeepSpeedConfig turns the switch on."""
    install()
    after_import("transformers.integrations.deepspeed", _patch_deepspeed_config)
