"""Makes accelerate's `Accelerator` train with ZeRO. It believes that it is running DDP."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _hosting, _lone_calls, _switch
from .._error import Error
from .._hosting import HostedOptimizer
from .._job import device, world_size
from .._job_config import JobConfig
from .._patches import Call, Patch, require
from . import _accelerate_state, _batches
from ._host import Host, host_of

_REFUSED = {
    "fsdp_plugin": "ACCELERATE_USE_FSDP",
    "megatron_lm_plugin": "ACCELERATE_USE_MEGATRON_LM",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
# Rank 0 may go on saving after the other ranks' scripts have dropped their Accelerator.
_latest: list[Host] = []


def _present_config() -> JobConfig:
    return _switch.config() or JobConfig()


def _take_plugin(call: Call) -> Any:
    given = call.get("deepspeed_plugin") or call.get("deepspeed_plugins")
    call.set("deepspeed_plugin", None)
    call.set("deepspeed_plugins", None)
    plugin = next(iter(given.values())) if isinstance(given, dict) else given
    if plugin is not None:
        _switch.adopt(JobConfig(plugin.deepspeed_config))
    return plugin


def _init(call: Call) -> None:
    for name, variable in _REFUSED.items():
        if call.get(name) is not None or os.environ.get(variable, "").lower() == "true":
            raise Error(f"zeroshard shards the model itself. Remove accelerate's {name}.")
    accelerator, plugin = call["self"], _take_plugin(call)
    config = _present_config()
    if not call.get("mixed_precision") and "ACCELERATE_MIXED_PRECISION" not in os.environ:
        stated = (key for key in ("bf16", "fp16") if config.get(f"{key}.enabled"))
        call.set("mixed_precision", next(stated, None))
    call.run()
    if (accelerator.num_processes, accelerator.device.type) != (world_size(), device().type):
        raise Error(
            f"accelerate sees {accelerator.num_processes} ranks on {accelerator.device.type}, but "
            f"zeroshard sees {world_size()} on {device().type}. Start the job with `zeroshard "
            "launch` or torchrun. To train on the CPU, pass use_cpu=True and set "
            "ZEROSHARD_DEVICE=cpu."
        )
    if accelerator.mixed_precision == "fp8":
        raise Error("zeroshard does not train in FP8. Use bf16.")
    steps = config.get("gradient_accumulation_steps")
    if steps and call.get("gradient_accumulation_plugin") is None:
        accelerator.gradient_accumulation_steps = int(steps)
    # The optimizer scales the loss itself.
    if require(accelerator, "scaler") is not None:
        accelerator.scaler = torch.amp.GradScaler(enabled=False)

    def read_config() -> JobConfig:
        if plugin is None:
            return config
        _switch.adopt(JobConfig(plugin.deepspeed_config))
        return _present_config()

    accelerator._zeroshard = Host(read_config, accelerator.mixed_precision, plugin)
    if _switch.is_enabled():
        _latest[:] = [accelerator._zeroshard]


@contextlib.contextmanager
def _preparing(host: Host) -> Iterator[None]:
    """The outermost call ends by making units of what has been prepared."""
    was_preparing, host.is_preparing = host.is_preparing, True
    try:
        yield
    finally:
        host.is_preparing = was_preparing
    if not was_preparing:
        host.bind()


def _from_config(objects: list[Any], config: JobConfig) -> list[Any]:
    """Replaces the stand-ins for the optimizer and the scheduler of a DeepSpeed config."""
    stand_ins = importlib.import_module("accelerate.utils.deepspeed")
    made: dict[int, Any] = {}
    for each in (each for each in objects if isinstance(each, stand_ins.DummyOptim)):
        for key, value in {"lr": each.lr, "weight_decay": each.weight_decay, **each.kwargs}.items():
            if config.get(f"optimizer.params.{key}") is None:
                config.set(f"optimizer.params.{key}", value)
        made[id(each)] = config.make_optimizer(each.params)
    for each in (each for each in objects if isinstance(each, stand_ins.DummyScheduler)):
        optimizer = made.get(id(each.optimizer), each.optimizer)
        made[id(each)] = (
            each.lr_scheduler_callable(optimizer)
            if each.lr_scheduler_callable
            else config.make_scheduler(
                optimizer,
                warmup_max_lr=optimizer.defaults["lr"],
                warmup_num_steps=each.warmup_num_steps,
                total_num_steps=each.total_num_steps,
            )
        )
    return [made.get(id(each), each) for each in objects]


def _prepare(call: Call, host: Host) -> Any:
    accelerator, given = call["self"], call["args"]
    objects = _from_config(list(given), host.config())
    for index, each in enumerate(objects):
        # DeepSpeed steps its schedule once for each update, whatever the number of ranks.
        if each is not given[index] and not isinstance(each, torch.optim.Optimizer):
            objects[index] = accelerator.prepare_scheduler(each)
            objects[index].split_batches = True
    with _preparing(host):
        return call.run(args=tuple(objects))


def _prepare_model(call: Call, host: Host) -> Any:
    model = call["model"]
    with _preparing(host):
        host.add_model(model, only_evaluated=call["evaluation_mode"])
        # In evaluation mode it gets autocast and compilation, and no DDP.
        return call.run(device_placement=False, evaluation_mode=True)


def _prepare_optimizer(call: Call, host: Host) -> Any:
    if getattr(call["optimizer"], "_is_accelerate_prepared", False):
        return call.run()
    with _preparing(host):
        host.add_optimizer(hosted := HostedOptimizer(call["optimizer"]))
        return call.run(optimizer=hosted, device_placement=False)


def _free_memory(call: Call, host: Host) -> Any:
    host.keep_only([])
    return call.run()


@contextlib.contextmanager
def _no_sync(call: Call, host: Host) -> Iterator[None]:
    with contextlib.ExitStack() as blocks:
        for unit in _hosting.units_of(call["model"]):
            blocks.enter_context(unit.sharded.no_sync())
        yield


def _clip(call: Call, host: Host) -> Any:
    return torch.nn.utils.clip_grad_norm_(call["parameters"], call["max_norm"], call["norm_type"])


def _save_model(call: Call, host: Host) -> None:
    accelerator, model = call["self"], call["model"]
    if accelerator.is_main_process:
        model = accelerator.unwrap_model(model)
        with _lone_calls.showing(model, _lone_calls.whole_copies(model.state_dict())):
            call.run()


def _save(call: Call, host: Host) -> None:
    """To find tied weights, accelerate would ask for the pointers of sharded ones."""
    if not call["safe_serialization"] or not isinstance(call["obj"], dict):
        call.run()
    elif call["self"].is_local_main_process:
        call.run(obj=type(call["obj"])(_lone_calls.whole_copies(call["obj"])))


def _step(call: Call) -> None:
    call.run()
    wrapper = call["self"]
    if isinstance(wrapper.optimizer, HostedOptimizer):
        wrapper._is_overflow = wrapper.optimizer.step_was_skipped


def for_hosts(replacement: Callable[[Call, Host], Any]) -> Callable[[Call], Any]:
    def either(call: Call) -> Any:
        host = host_of(getattr(call["self"], "accelerator", call["self"]))
        return call.run() if host is None else replacement(call, host)

    return either


def _show_plugin(state: Any) -> None:
    """Scripts read and change their config through the state."""
    stock = require(state, "deepspeed_plugin")
    state.deepspeed_plugin = property(lambda own: _latest[0].plugin if _latest else stock.fget(own))


def patch(module: Any) -> None:
    kind = require(module, "Accelerator")

    def method(name: str, arguments: list[str], replacement: Callable[[Call, Host], Any]) -> Patch:
        return Patch(kind, name, ["self", *arguments], for_hosts(replacement), lambda: True)

    for each in [
        Patch(kind, "__init__", ["deepspeed_plugin"], _init, _switch.hosts_accelerators),
        method("prepare", ["args"], _prepare),
        method("prepare_model", ["model", "device_placement", "evaluation_mode"], _prepare_model),
        method("prepare_optimizer", ["optimizer", "device_placement"], _prepare_optimizer),
        method("prepare_data_loader", [], _batches.prepare_data_loader),
        method(
            "gather_for_metrics", ["input_data", "use_gather_object"], _batches.gather_for_metrics
        ),
        method("free_memory", [], _free_memory),
        method("no_sync", ["model"], _no_sync),
        method("clip_grad_norm_", ["parameters", "max_norm", "norm_type"], _clip),
        method("save", ["obj", "safe_serialization"], _save),
        method("save_model", ["model"], _save_model),
        method("save_state", [], _accelerate_state.save),
        method("load_state", [], _accelerate_state.load),
        Patch(require(module, "AcceleratedOptimizer"), "step", ["self"], _step, lambda: True),
    ]:
        each.install()
    _show_plugin(require(module, "AcceleratorState"))
