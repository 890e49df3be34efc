"""What transformers' `Trainer` must do differently on an Accelerator that is zeroshard's."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _C, _fused, _hosting, _lone_calls, _switch
from .._error import Error
from .._job_config import JobConfig
from .._patches import Call, Patch, require
from .._publishing import Publisher
from . import _arguments, _batches, _checkpoints
from ._accelerate import for_hosts
from ._accelerate_state import FOLDER
from ._host import Host, host_of
from ._saving import load_saved, on_rank_0, publish

_SCHEDULER_FILE = "scheduler.pt"
_8BIT_ADAMS = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")


def _create_accelerator(call: Call) -> None:
    trainer = call["self"]
    _arguments.take_config(trainer.args)
    _arguments.check(trainer.args)
    call.run()
    host = host_of(trainer.accelerator)
    assert host is not None
    config = _arguments.settled(host.config(), trainer.args)
    host.read_config = lambda: config


def _init_model(call: Call, host: Host) -> Any:
    # The earlier model's memory is free before the next one is built.
    earlier = getattr(call["self"], "model", None)
    for unit in [] if earlier is None else _hosting.units_of(earlier):
        unit.close()
    with _switch.turned_on(host.config()):
        return call.run()


def _move_model(call: Call, host: Host) -> None:
    """An engine moves only this rank's shards."""


def _optimizer_class(args: Any, config: JobConfig) -> tuple[Any, dict[str, Any]] | None:
    def make(_: type, groups: list[Any]) -> Any:
        return config.make_optimizer(groups)

    if "optimizer" in config.values:
        # The Trainer gives its groups only to a class.
        return type("FromConfig", (torch.optim.Optimizer,), {"__new__": make}), {}
    adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2)}
    name = _arguments.optimizer_name(args)
    if name in (*_8BIT_ADAMS, "paged_adamw_32bit"):
        kind = _fused.AdamW8bit if name in _8BIT_ADAMS else torch.optim.AdamW
        return kind, {**adam, "eps": args.adam_epsilon}
    return None


def _create_optimizer(call: Call, host: Host) -> Any:
    trainer = call["self"]
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        return call.run()
    trainer.optimizer_cls_and_kwargs = _optimizer_class(trainer.args, host.config())
    try:
        return call.run()
    finally:
        trainer.optimizer_cls_and_kwargs = None


def _create_scheduler(call: Call, host: Host) -> Any:
    trainer, steps, config = call["self"], call["num_training_steps"], host.config()
    if trainer.lr_scheduler is None and "scheduler" in config.values:
        trainer.lr_scheduler = config.make_scheduler(
            call["optimizer"] or trainer.optimizer,
            warmup_max_lr=trainer.args.learning_rate,
            warmup_num_steps=trainer.args.get_warmup_steps(steps),
            total_num_steps=steps,
        )
        trainer._created_lr_scheduler = True
    return call.run()


def _train(call: Call, host: Host) -> Any:
    args, resume = call["self"].args, call["resume_from_checkpoint"]
    run = Path(args.output_dir)
    if resume is True:
        resume = str(_checkpoints.latest_finished(run))
    elif resume:
        _checkpoints.require_finished(Path(resume))
    if args.save_strategy != "no":
        on_rank_0(lambda: _C.check_output_folder(run))
    return call.run(resume_from_checkpoint=resume)


def _save_processor(trainer: Any, folder: Path) -> None:
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(folder)


def _save_model(call: Call, host: Host) -> None:
    trainer = call["self"]
    if not _lone_calls.all_came("save_model"):
        call.run()
        return
    folder = Path(call["output_dir"] or trainer.args.output_dir)

    def add_files(scratch: Path) -> None:
        _save_processor(trainer, scratch)
        torch.save(trainer.args, scratch / "training_args.bin")

    options: dict[str, Any] = {"add_files": add_files, "inherits_tokenizer": False}
    publish(Publisher(trainer.model, output=folder, **options), folder)
    if trainer.args.push_to_hub and not call["_internal_call"]:
        trainer.push_to_hub(commit_message="Model save", revision=trainer.args.hub_revision)


def _save_checkpoint(call: Call, host: Host) -> None:
    trainer = call["self"]
    run = require(trainer, "_get_output_dir")(trial=call["trial"])
    with _checkpoints.writing(Path(run, f"checkpoint-{trainer.state.global_step}")):
        call.run()


def _save_rng_state(call: Call, host: Host) -> None:
    """This is the last file before the one that marks the checkpoint as finished."""
    call.run()
    _checkpoints.flush(Path(call["output_dir"]))


def unit_of(trainer: Any) -> _hosting.Unit | None:
    return next(iter(_hosting.units_of(trainer.model)), None)


def _trained(trainer: Any) -> _hosting.Unit:
    unit = unit_of(trainer)
    if unit is None or not unit.trains:
        raise Error(
            "the Trainer's optimizer has no parameter of its model. Make it for that model."
        )
    return unit


def _save_optimizer(call: Call, host: Host) -> None:
    trainer, folder = call["self"], Path(call["output_dir"])
    _trained(trainer).save(str(folder / FOLDER))
    schedule = trainer.lr_scheduler.state_dict()
    # `consolidate` prefers a tokenizer that lies beside the engine's checkpoints.
    on_rank_0(lambda: _save_processor(trainer, folder / FOLDER))
    on_rank_0(lambda: torch.save(schedule, folder / _SCHEDULER_FILE))


def _load_weights(call: Call, host: Host) -> None:
    """They are loaded with the optimizer's state, once the engine exists."""


def _load_optimizer(call: Call, host: Host) -> None:
    if call["checkpoint"] is None:
        return
    trainer, folder = call["self"], Path(call["checkpoint"])
    if (folder / FOLDER).exists():
        loaded = _trained(trainer).sharded.load_checkpoint(folder / FOLDER)
        # A checkpoint of format 1 or 2 has the rates here.
        rates = loaded.user_state.get("learning_rates", ())
        for group, rate in zip(trainer.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        trainer.lr_scheduler.load_state_dict(
            torch.load(folder / _SCHEDULER_FILE, weights_only=True)
        )
        return
    has_state = (folder / _SCHEDULER_FILE).exists() or any(folder.glob("global_step*"))
    if has_state and not (folder / "optimizer.pt").exists():
        raise Error(
            f"{folder} was saved under DeepSpeed or FSDP, whose optimizer state zeroshard cannot "
            "read. Load the weights with from_pretrained, and start a new run."
        )
    load_saved(trainer.model, folder)
    call.run()


def _load_best_model(call: Call, host: Host) -> None:
    trainer = call["self"]
    folder = Path(trainer.state.best_model_checkpoint)
    if (folder / FOLDER).exists():
        _trained(trainer).sharded.load_checkpoint(folder / FOLDER, weights_only=True)
    else:
        load_saved(trainer.model, folder)


def patch(module: Any) -> None:
    kind = require(module, "Trainer")

    def method(name: str, arguments: list[str], replacement: Callable[[Call, Host], Any]) -> Patch:
        return Patch(kind, name, ["self", *arguments], for_hosts(replacement), lambda: True)

    applies = _switch.hosts_accelerators
    for each in [
        Patch(kind, "create_accelerator_and_postprocess", ["self"], _create_accelerator, applies),
        method("call_model_init", [], _init_model),
        method("_move_model_to_device", [], _move_model),
        method("create_optimizer", [], _create_optimizer),
        method("create_scheduler", ["num_training_steps", "optimizer"], _create_scheduler),
        method("train", ["resume_from_checkpoint"], _train),
        method("save_model", ["output_dir", "_internal_call"], _save_model),
        method("_save_checkpoint", ["trial"], _save_checkpoint),
        method("_save_rng_state", ["output_dir"], _save_rng_state),
        method("_save_optimizer_and_scheduler", ["output_dir"], _save_optimizer),
        method("_load_from_checkpoint", [], _load_weights),
        method("_load_optimizer_and_scheduler", ["checkpoint"], _load_optimizer),
        method("_load_best_model", [], _load_best_model),
        method("_track_num_input_tokens", [], _batches.count_tokens),
        method("floating_point_ops", [], _batches.count_operations),
    ]:
        each.install()
