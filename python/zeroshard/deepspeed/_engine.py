"""The engine that `deepspeed.initialize` returns, with its calls for saving and loading."""

from __future__ import annotations

import contextlib
import warnings
from pathlib import Path
from typing import Any

import torch

from zeroshard._checkpoints import load_weights
from zeroshard._config import StrPath
from zeroshard._error import Error
from zeroshard._schedules import WarmupCosineLR, WarmupLR
from zeroshard.deepspeed import _checkpoints
from zeroshard.deepspeed._setup import refuse
from zeroshard.deepspeed._stepping import SteppingEngine
from zeroshard.hf._saving import on_rank_0

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")


class DeepSpeedEngine(SteppingEngine):
    """What `initialize` returns. The calls below are collective."""

    def _frozen_names(self) -> list[str]:
        named = self.module.named_parameters(remove_duplicate=False)
        return [name for name, each in named if not each.requires_grad]

    def save_checkpoint(
        self,
        save_dir: StrPath,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves a zeroshard checkpoint, which loads at any world size.

        It lacks the gradients of an unfinished accumulation. Frozen weights are left out if their
        model's own files have them. `exclude_frozen_parameters` hides them from `zero_to_fp32`.
        """
        if save_dir is None:
            raise ValueError("save_checkpoint needs a folder, and was given None")
        state = {"client": client_state or {}, **{key: getattr(self, key) for key in _COUNTERS}}
        if self.lr_scheduler is not None:
            state["scheduler"] = self.lr_scheduler.state_dict()
        saved = _checkpoints.user_state(state, self._frozen_names(), exclude_frozen_parameters)
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        pointer = _checkpoints.keeping_latest(Path(save_dir))
        with contextlib.nullcontext() if save_latest else pointer:
            self.engine.save_checkpoint(save_dir, tag=name, user_state=saved)
        return True

    def _load_schedule(self, state: dict[str, Any], path: Path) -> None:
        if "scheduler" in state:
            self.lr_scheduler.load_state_dict(state["scheduler"])
        elif isinstance(self.lr_scheduler, (WarmupLR, WarmupCosineLR)):
            # An engine that follows the config's schedule itself saves only its count.
            self.lr_scheduler.step(self.global_steps - 1)
        else:
            raise Error(f"{path} has no scheduler. Pass load_lr_scheduler_states=False.")

    def load_checkpoint(
        self,
        load_dir: StrPath,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        **others: Any,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the path and the client's state, or two Nones if the folder has no checkpoint."""
        refuse("load_checkpoint", **others)
        folder, name = Path(load_dir), "" if tag is None else str(tag)
        if not name and not any((folder / each).exists() for each in ("latest", "manifest.json")):
            warnings.warn(f"{folder} has no `latest` file, so nothing was loaded", stacklevel=2)
            return None, None
        saved = _checkpoints.read_user_state(folder, name)
        state = _checkpoints.saved_state({} if saved is None else saved)
        weights_only = load_module_only or not load_optimizer_states or self._hosted is None
        if weights_only and (not load_module_strict or saved is None):
            strictness = dict.fromkeys(
                ("allow_missing", "allow_unexpected"), not load_module_strict
            )
            load_weights(self.module, folder, tag=name, **strictness)  # type: ignore[arg-type]
            path, steps = folder / name, 0
        else:
            options = {"weights_only": weights_only, "keep_group_settings": weights_only}
            loaded = self.engine.load_checkpoint(folder, tag=name, **options)  # type: ignore[arg-type]
            path, steps = loaded.path, loaded.steps
        if load_module_only or saved is None:
            return str(path), state["client"]
        self.global_steps = state.get("global_steps", steps)
        self.global_samples = state.get("global_samples", steps * self.train_batch_size())
        self.skipped_steps, self.micro_steps = state.get("skipped_steps", 0), 0
        self.zero_grad()
        groups = self._hosted.param_groups if self._hosted else []
        # A checkpoint of format 1 or 2 has the optimizer's rates here.
        for group, rate in zip(groups, state.get("rates", ()), strict=False):
            group["lr"] = rate
        if load_lr_scheduler_states and self.lr_scheduler is not None:
            self._load_schedule(state, path)
        return str(path), state["client"]

    def module_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any]:
        """Not collective. Returns the model's state dict."""
        frozen = self._frozen_names() if exclude_frozen_parameters else []
        return {name: each for name, each in self.module.state_dict().items() if name not in frozen}

    def load_module_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        """Loads the whole weights in `checkpoint["module"]`."""
        self.engine.load_state_dict(checkpoint["module"], strict=strict)

    def optimizer_name(self) -> Any:
        """Not collective. Returns the config's type of optimizer, in lower case, or None."""
        return self._settings.get("optimizer.type")

    def scheduler_name(self) -> Any:
        """Not collective. Returns the class of the config's scheduler, or None."""
        return self._settings.get("scheduler.type") and type(self.lr_scheduler).__name__

    def get_batch_info(self) -> tuple[int, int, int]:
        """Not collective. Returns the sizes of a batch and a micro-batch, and the accumulation."""
        sizes = (self.train_batch_size(), self.train_micro_batch_size_per_gpu())
        return (*sizes, self.gradient_accumulation_steps())

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Not collective. Returns whether `save_16bit_model` saves at stage 3."""
        keys = ("stage3_gather_16bit", "stage3_gather_fp16", "gather_16bit")
        return any(self._settings.get(f"zero_optimization.{k}_weights_on_model_save") for k in keys)

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, torch.Tensor] | None:
        state = self.engine.state_dict(device="cpu", rank0_only=True)
        copies: dict[int, torch.Tensor] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                state.pop(name, None)
            elif name in state:
                state[name] = copies.setdefault(id(parameter), state[name].to(parameter.dtype))
        return state if self.global_rank == 0 else None

    def save_16bit_model(
        self,
        save_dir: StrPath,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the state dict whole, in the dtype in which the model computes.

        As in DeepSpeed, stage 3 needs `stage3_gather_16bit_weights_on_model_save`, and otherwise
        this returns False.
        """
        if (
            self.zero_optimization_stage() == 3
            and not self.zero_gather_16bit_weights_on_model_save()
        ):
            warnings.warn(
                "nothing was saved, since stage3_gather_16bit_weights_on_model_save is not true",
                stacklevel=2,
            )
            return False
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        on_rank_0(lambda: Path(save_dir).mkdir(parents=True, exist_ok=True))
        on_rank_0(lambda: torch.save(state, Path(save_dir, save_filename)))
        return True

    save_fp16_model = save_16bit_model
