"""`deepspeed.initialize`, and the engine that it returns."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from .._checkpoints import list_checkpoints
from .._client import Client
from .._config import Config, ConfigLike, StrPath
from .._engine import Engine, Loop
from .._engine_types import ParameterGroup, StepResult
from .._error import Error
from .._job import rank, world_size
from ._setup import init_distributed, missing_name, refuse


def _encode(state: Any) -> str:
    """A client's state may hold tensors, and keys that are not strings."""
    torch.save(state, buffer := io.BytesIO())
    text = base64.b64encode(buffer.getvalue()).decode()
    _decode(text)  # What cannot be loaded must fail now.
    return text


def _decode(text: str) -> Any:
    return torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)


class DeepSpeedEngine(nn.Module):  # type: ignore[misc]
    """What `initialize` returns. Calling it calls the model.

    Attributes:
        module: The model.
        engine: The `zeroshard.Engine` that does the work.
    """

    def __init__(
        self,
        module: nn.Module,
        engine: Engine,
        optimizer: torch.optim.Optimizer | None,
        scheduler: Any,
    ) -> None:
        super().__init__()
        self.module, self.engine, self.lr_scheduler = module, engine, scheduler
        self.device, self.global_rank, self.world_size = engine.device(), rank(), world_size()
        self.local_rank = self.device.index or 0
        self._optimizer = optimizer
        self._update: StepResult | None = None
        self._micro_steps = 0

    def __getattr__(self, name: str) -> Any:
        module = self._modules["module"]
        if name != "module" and not hasattr(module, name):
            raise missing_name(f"the engine's {name}")
        return module if name == "module" else getattr(module, name)

    @property
    def global_steps(self) -> int:
        """The number of updates so far."""
        return self.engine.steps()

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Runs the model."""
        return self.module(*inputs, **options)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, **others: Any
    ) -> torch.Tensor:
        """Accumulates the gradients, and returns the loss divided by the accumulation steps."""
        refuse("backward", scale_wrt_gas=not others.pop("scale_wrt_gas", True), **others)
        self.engine.backward(loss, retain_graph=retain_graph)
        return loss.detach() / self.engine.accumulation_steps()

    def step(self) -> None:
        """Ends a micro-batch. At an accumulation boundary, updates the weights and the schedule."""
        result = self.engine.step()
        self._micro_steps += 1
        if result.applied or result.skipped:
            self._update, self._micro_steps = result, 0
        if result.applied and self._optimizer and self.lr_scheduler is not None:
            self._optimizer._opt_called = True
            self.lr_scheduler.step()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Returns whether the next `step` updates the weights."""
        return self._micro_steps + 1 == self.engine.accumulation_steps()

    def gradient_accumulation_steps(self) -> int:
        """Returns the number of micro-batches in an update."""
        return self.engine.accumulation_steps()

    def train_micro_batch_size_per_gpu(self) -> int | None:
        """Returns the config's micro-batch size."""
        return self.engine.micro_batch_size()

    def get_global_grad_norm(self) -> float | None:
        """Returns the gradient norm of the last update."""
        return self._update.gradient_norm if self._update else None

    def save_checkpoint(
        self,
        save_dir: StrPath,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        **others: Any,
    ) -> bool:
        """Saves a zeroshard checkpoint, which loads at any world size."""
        refuse("save_checkpoint", save_latest=not save_latest, **others)
        state: dict[str, Any] = {"client": client_state or {}}
        if self.lr_scheduler is not None:
            state["scheduler"] = self.lr_scheduler.state_dict()
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        self.engine.save_checkpoint(save_dir, tag=name, user_state={"deepspeed": _encode(state)})
        return True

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
        weights_only = load_module_only or not load_optimizer_states
        refuse(
            "load_checkpoint",
            load_module_strict=not load_module_strict,
            load_lr_scheduler_states=not (load_lr_scheduler_states or weights_only),
            **others,
        )
        folder = Path(load_dir)
        if tag is None and not (
            folder.exists()
            and (
                list_checkpoints(folder)
                or any((folder / name).exists() for name in ("latest", "manifest.json"))
            )
        ):
            warnings.warn(f"{folder} has no checkpoint, so nothing was loaded", stacklevel=2)
            return None, None
        loaded = self.engine.load_checkpoint(
            folder,
            tag="" if tag is None else str(tag),
            weights_only=weights_only,
        )
        self._micro_steps = 0
        saved = loaded.user_state
        ours = isinstance(saved, dict) and "deepspeed" in saved
        state = _decode(saved["deepspeed"]) if ours else {"client": saved}
        # A checkpoint of format 1 or 2 has the optimizer's rates here.
        if not weights_only and self._optimizer:
            for group, rate in zip(
                self._optimizer.param_groups, state.get("rates", ()), strict=False
            ):
                group["lr"] = rate
        if not weights_only and self.lr_scheduler is not None:
            if "scheduler" not in state:
                raise Error(f"{loaded.path} has no state for lr_scheduler. Pass load_module_only.")
            self.lr_scheduler.load_state_dict(state["scheduler"])
        return str(loaded.path), state["client"]


def _groups(model: nn.Module, parameters: Iterable[Any] | None) -> list[ParameterGroup]:
    given = list(model.parameters() if parameters is None else parameters)
    dicts: list[Any] = given if given and isinstance(given[0], dict) else [{"params": given}]
    groups = []
    for each in dicts:
        known = {"params", "lr", "weight_decay", "name"}
        refuse("a group of model_parameters", **dict.fromkeys(each.keys() - known, True))
        groups.append(
            ParameterGroup(list(each["params"]), each.get("lr"), each.get("weight_decay"))
        )
    return groups


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    collate_fn: Any = None,
    config: ConfigLike | None = None,
    config_params: ConfigLike | None = None,
    dist_init_required: bool | None = None,
    **others: Any,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Returns the engine, the optimizer, the data loader and the scheduler, as DeepSpeed does.

    An optimizer or a scheduler that the config describes is inside the engine, and is returned as
    None.
    """
    refuse("initialize", **others)
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    source = next((each for each in sources if each is not None), None)
    if model is None or source is None:
        raise Error("deepspeed.initialize needs a model and a config. Pass both.")
    init_distributed()
    settings = Config(source)._as_dict()
    if optimizer is None:
        refuse("initialize without an optimizer object", lr_scheduler=lr_scheduler)
        if "optimizer" not in settings:
            raise Error(
                "deepspeed.initialize has no optimizer. Pass one, or name one in the config."
            )
        groups = _groups(model, model_parameters)
        listed = {id(each) for group in groups for each in group.parameters}
        excluded = [each for each in model.parameters() if id(each) not in listed]
        engine = Engine(model, source, groups=groups, excluded_parameters=excluded)
    else:
        if callable(lr_scheduler):
            lr_scheduler = lr_scheduler(optimizer)
        settings.pop("optimizer", None)
        if lr_scheduler is not None:
            settings.pop("scheduler", None)
        engine = Engine(model, settings, optimizer=Loop(Client([optimizer]), is_plain=False))
    loader = None
    if training_data is not None:
        sampler = DistributedSampler(training_data, world_size(), rank())
        size = engine.micro_batch_size()
        loader = DataLoader(training_data, size or 1, sampler=sampler, collate_fn=collate_fn)
    return DeepSpeedEngine(model, engine, optimizer, lr_scheduler), optimizer, loader, lr_scheduler
