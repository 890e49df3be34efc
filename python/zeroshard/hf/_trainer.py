"""The Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from .. import _C
from .._config import AutoValues, Config, ConfigLike
from .._engine import Engine
from .._error import Error
from .._optimizer import Optimizer
from .._patches import require
from .._publishing import Publisher
from .._scope import ZeroInit
from . import _arguments, _checkpoints
from ._saving import load_saved, on_rank_0, publish

# The folder of the engine's checkpoint, inside each of the Trainer's checkpoints.
_ENGINE_FOLDER = "zeroshard"
_SCHEDULER_FILE = "scheduler.pt"
# The undocumented methods that the class below overrides, with the arguments that it reads.
_OVERRIDDEN = {
    "create_accelerator_and_postprocess": [],
    "call_model_init": [],
    "_move_model_to_device": [],
    "_prepare_for_training": ["max_steps", "train_dataloader", "resume_from_checkpoint"],
    "_get_learning_rate": [],
    "_save_checkpoint": ["model", "trial"],
    "_save_rng_state": ["output_dir"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_load_from_checkpoint": [],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_load_best_model": [],
}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, with a `zs.Optimizer` around its optimizer, in place of DDP.

    It takes the same arguments, and one more. `train`, `evaluate` and `save_model` are collective.

    Args:
        config: A dict, the path of a JSON file, or a `Config`. The default is ZeRO stage 3. The
            batch sizes, optimizer, clipping and precision come from the `TrainingArguments`, and
            the config may repeat them or set them to "auto".

    Attributes:
        engine: The `Engine`, or None before the first call of `train`.
    """

    def __init__(self, *arguments: Any, config: ConfigLike | None = None, **options: Any) -> None:
        for name, read in _OVERRIDDEN.items():
            require(transformers.Trainer, name, read)
        self.engine: Engine | None = None
        self._config = Config(config)
        self._has_own_schedule = "scheduler" in self._config._as_dict()
        super().__init__(*arguments, **options)

    def create_accelerator_and_postprocess(self, **options: Any) -> None:
        _arguments.check_arguments(self.args)
        super().create_accelerator_and_postprocess(**options)
        require(self.accelerator, "no_sync")
        require(self.accelerator, "_optimizers")
        self.accelerator.no_sync = lambda *_, **__: self.optimizer.no_sync()
        # The optimizer scales the loss itself.
        if require(self.accelerator, "scaler") is not None:
            self.accelerator.scaler = torch.amp.GradScaler(enabled=False)

    def call_model_init(self, *arguments: Any, **options: Any) -> nn.Module:
        if self.engine is not None:
            self.engine.close()
        with ZeroInit(self._config):
            return super().call_model_init(*arguments, **options)

    def _move_model_to_device(self, *_: Any, **__: Any) -> None:
        """The engine moves only this rank's shards."""

    def _shard_optimizer(self, max_steps: int) -> Optimizer:
        if self.engine is not None:
            self.engine.close()
        lengths = {"total_steps": max_steps, "warmup_steps": self.args.get_warmup_steps(max_steps)}
        automatic = AutoValues(
            precision=_arguments.precision(self.args), **(lengths if self._has_own_schedule else {})
        )
        config = _arguments.engine_config(self._config, self.args, self.optimizer)
        return Optimizer(self.model, self.optimizer, config, automatic=automatic)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None, **_: Any
    ) -> tuple[nn.Module, Any]:
        if self._created_lr_scheduler:
            self.lr_scheduler: Any = None
        self.create_optimizer()
        # As in the stock Trainer, a second call of `train` keeps the optimizer's state.
        if not isinstance(self.optimizer, Optimizer):
            self.optimizer: Any = self._shard_optimizer(max_steps)
        self.engine = self.optimizer.engine
        if self._has_own_schedule:
            self.lr_scheduler = transformers.get_constant_schedule(self.optimizer)
        self.create_scheduler(num_training_steps=max_steps)
        # In evaluation mode this adds autocast, and no DDP.
        self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
        self.accelerator._optimizers[:] = [self.optimizer]
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(self.callback_handler, name, getattr(self, name))
        self.callback_handler.train_dataloader = train_dataloader
        return self.model, train_dataloader

    def _get_learning_rate(self, **options: Any) -> float:
        last = self._has_own_schedule and getattr(self.optimizer, "last_step", None)
        return float(last.learning_rate if last else super()._get_learning_rate(**options))

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Collective. `resume_from_checkpoint=True` picks the latest finished checkpoint."""
        run = Path(self.args.output_dir)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = str(_checkpoints.latest_finished(run))
        elif resume_from_checkpoint:
            _checkpoints.require_finished(Path(resume_from_checkpoint))
        if self.args.save_strategy != "no":
            on_rank_0(lambda: _C.check_output_folder(run))
        return super().train(resume_from_checkpoint, *arguments, **options)

    def _save_processor(self, folder: Path) -> None:
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(folder)

    def save_model(
        self, output_dir: str | None = None, _internal_call: bool = False, **_: Any
    ) -> None:
        """Collective. Writes a folder for `from_pretrained`, with the tokenizer or processor."""
        folder = Path(output_dir or self.args.output_dir)

        def add_files(scratch: Path) -> None:
            self._save_processor(scratch)
            torch.save(self.args, scratch / "training_args.bin")

        publisher = Publisher(
            self.model, add_files=add_files, inherits_tokenizer=False, output=folder
        )
        publish(publisher, folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: nn.Module, trial: Any, **options: Any) -> None:
        run = require(self, "_get_output_dir")(trial=trial)
        with _checkpoints.writing(Path(run, f"checkpoint-{self.state.global_step}")):
            super()._save_checkpoint(model, trial, **options)

    def _save_rng_state(self, output_dir: str, **options: Any) -> None:
        """This is the last file before the one that marks the checkpoint as finished."""
        super()._save_rng_state(output_dir, **options)
        _checkpoints.flush(Path(output_dir))

    def _save_optimizer_and_scheduler(self, output_dir: str, **_: Any) -> None:
        self.optimizer.save_checkpoint(Path(output_dir, _ENGINE_FOLDER), keep_last=1)
        schedule = self.lr_scheduler.state_dict()
        # `consolidate` prefers a tokenizer that lies beside the engine's checkpoints.
        on_rank_0(lambda: self._save_processor(Path(output_dir, _ENGINE_FOLDER)))
        on_rank_0(lambda: torch.save(schedule, Path(output_dir, _SCHEDULER_FILE)))

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """The weights are loaded with the optimizer's state, once the engine exists."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None, **_: Any) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        if (folder / _ENGINE_FOLDER).exists():
            loaded = self.optimizer.load_checkpoint(folder / _ENGINE_FOLDER)
            # A checkpoint of format 1 or 2 has the rates here.
            rates = () if self._has_own_schedule else loaded.user_state.get("learning_rates", ())
            for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
                group["lr"] = rate
            self.lr_scheduler.load_state_dict(
                torch.load(folder / _SCHEDULER_FILE, weights_only=True)
            )
        elif (folder / _SCHEDULER_FILE).exists():
            raise Error(
                f"{folder} was saved by another Trainer, whose optimizer state zeroshard cannot "
                "read. Load the weights with from_pretrained, and start a new run."
            )
        else:
            load_saved(self.model, folder)

    def _load_best_model(self, **_: Any) -> None:
        assert self.engine is not None
        folder = Path(self.state.best_model_checkpoint)
        if (folder / _ENGINE_FOLDER).exists():
            self.engine.load_checkpoint(folder / _ENGINE_FOLDER, weights_only=True)
        else:
            load_saved(self.model, folder)
