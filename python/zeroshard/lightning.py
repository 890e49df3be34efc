"""A strategy for Lightning's `Trainer`."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from . import _extra_state
from ._checkpoints import inspect_checkpoint, load_weights, save_checkpoint
from ._config import ConfigLike, StrPath
from ._error import Error
from ._hosting import HostedOptimizer, Unit
from ._job_config import BATCH_KEYS, JobConfig
from ._patches import require
from ._scope import ZeroInit

__all__ = ["ZeroShardStrategy"]

_TRUE_PRECISIONS = {"16-true": "fp16", "bf16-true": "bf16"}
# In a checkpoint's user state, this key has all that Lightning saves beside weights and optimizers.
_KEY = "lightning"
# `consolidate --nested` copies the user state, where `load_from_checkpoint` looks for these.
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_PLAIN_KEYS = ("hparams_name", "epoch", "global_step", "pytorch-lightning_version")


def _without_trainer(module: LightningModule) -> nn.Module:
    """The module's tensors. An engine that referred to its trainer could never be freed."""
    if "_extra_state" in _extra_state.owners(module):
        return module
    shell = nn.Module()
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(shell)[name] = require(module, name)
    return shell


def _as_json(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in hyperparameters.items():
        try:
            kept[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            warnings.warn(
                f"the hyperparameter `{name}` is no JSON value, so a consolidated file will lack "
                "it. Give it to load_from_checkpoint then.",
                stacklevel=2,
            )
    return kept


class ZeroShardStrategy(DDPStrategy):  # type: ignore[misc]
    """ZeRO in place of DDP. A checkpoint is a folder, which loads at any world size.

    Args:
        stage: From 0 to 3. The default is the config's, or else 3.
        config: A dict, the path of a JSON file, or a `Config`, for offload and tuning. The batch
            sizes, optimizer, clipping and precision are Lightning's.
        options: For `DDPStrategy`, such as `timeout`.
    """

    strategy_name = "zeroshard"

    def __init__(
        self, stage: int | None = None, config: ConfigLike | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self._config = JobConfig({} if config is None else config)
        stage = self._config.get("zero_optimization.stage", 3) if stage is None else stage
        self._config.settle({"zero_optimization.stage": stage}, "the strategy's `stage` is")
        self._config.sharding()
        for key in ("optimizer", "scheduler"):
            if key in self._config.values:
                raise Error(f"{self._config.origin} has `{key}`. Make it in configure_optimizers.")
        self._unit: Unit | None = None
        self._unit_is_for: LightningModule | None = None
        self._loading: Path | None = None

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """The ranks of a sequence-parallel group take the same batches."""
        degree = int(self._config.get("sequence_parallel_size", 1))
        return {"num_replicas": self.world_size // degree, "rank": self.global_rank // degree}

    def _settled(self) -> JobConfig:
        config, precision = JobConfig(self._config), self.precision_plugin.precision
        if precision.startswith("transformer-engine"):
            raise Error("zeroshard does not train in FP8. Use bf16-mixed or bf16-true.")
        source = f"precision={precision!r} gives"
        if key := _TRUE_PRECISIONS.get(precision):
            config.settle({f"{key}.enabled": True, "zeroshard.buffer_dtype": key}, source)
        # Lightning does not scale this precision's loss, so it expects no step to be skipped.
        if key == "fp16" and config.get("fp16.initial_scale_power") is None:
            config.set("fp16.initial_scale_power", 0)
        dtype = (
            torch.bfloat16 if "bf16" in precision else torch.float16 if "16" in precision else None
        )
        config.settle_precision(dtype or torch.float32, source)
        return config

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Collective. At stage 3, `configure_model` and `init_module` run in a scope."""
        if self._config.get("zero_optimization.stage") < 3:
            with super().tensor_init_context(empty_init):
                yield
            return
        # `init_module` comes before `fit`, which would otherwise start the other ranks.
        if not torch.distributed.is_initialized():
            self.launcher.launch(self.setup_environment)
        with ZeroInit(self._settled().sharding(), device=self.root_device):
            yield

    def setup(self, trainer: Trainer) -> None:
        self.accelerator.setup(trainer)
        module, plugin, config = self.lightning_module, self.precision_plugin, self._settled()
        is_fitting = trainer.state.fn == TrainerFn.FITTING
        if is_fitting:
            steps = {BATCH_KEYS[2]: trainer.accumulate_grad_batches}
            clipping = {"gradient_clipping": trainer.gradient_clip_val or 0}
            config.settle(steps | clipping, "the Trainer has")
            del config.values["gradient_clipping"]
            if self._layer_sync:
                self._layer_sync.apply(module)
        if plugin.precision not in _TRUE_PRECISIONS and self._unit_is_for is not module:
            plugin.convert_module(module)
        if getattr(plugin, "scaler", None) is not None:
            plugin.scaler = None  # The optimizer scales the loss itself.
        if is_fitting:
            self.setup_optimizers(trainer)
            self.optimizers: list[Any] = [HostedOptimizer(each) for each in self.optimizers]
        if is_fitting or self._unit_is_for is not module or not self._unit or self._unit.is_closed:
            self._unit_is_for = module
            self._unit = Unit(
                _without_trainer(module),
                self.optimizers if is_fitting else [],
                config,
                has_fp16_autocast=plugin.precision == "16-mixed",
                device=self.root_device,
            )
        self.model_to_device()
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        """The engine has moved the tensors. Modules and metrics also note where they are."""
        key = _TRUE_PRECISIONS.get(self.precision_plugin.precision)
        for each in self.lightning_module.modules():
            if "_device" not in vars(each):
                continue
            if not list(each.parameters()):
                each.to(self.root_device)
            each._device = self.root_device
            if key and isinstance(each, LightningModule):
                each._dtype = torch.float16 if key == "fp16" else torch.bfloat16

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._present.sharded.no_sync():
            yield

    def teardown(self) -> None:
        """The model stays sharded, and on its device."""
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()
        self.cluster_environment.teardown()

    @property
    def _present(self) -> Unit:
        if self._unit is None:
            raise Error("the strategy has no model yet. Call fit, validate or test first.")
        return self._unit

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """It goes into the checkpoint in shards."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: StrPath, storage_options: Any = None
    ) -> None:
        """Collective."""
        folder, sharded = Path(self.broadcast(str(filepath))), self._present.sharded
        if "://" in str(filepath) or self.broadcast(folder.is_file()):
            raise Error(
                f"a checkpoint is a folder that all ranks see, and {filepath} cannot be one."
            )
        own = self.lightning_module.state_dict()
        added = {key: each for key, each in checkpoint["state_dict"].items() if key not in own}
        torch.save({**checkpoint, "state_dict": added}, stream := io.BytesIO())
        state = {key: checkpoint[key] for key in _PLAIN_KEYS if key in checkpoint}
        state |= {key: _as_json(checkpoint[key]) for key in _HYPERPARAMETERS if key in checkpoint}
        state[_KEY] = base64.b64encode(stream.getvalue()).decode()
        if "optimizer_states" in checkpoint:
            sharded.save_checkpoint(folder, user_state=state, keep_last=1)
        else:
            save_checkpoint(self._present.model, folder, user_state=state, keep_last=1)

    def load_checkpoint(self, checkpoint_path: StrPath, weights_only: bool | None = None) -> Any:
        """A file, as DDP or `consolidate --nested` writes it, goes the stock way."""
        path = Path(checkpoint_path)
        self._loading = path if path.is_dir() else None
        if self._loading is None:
            return super().load_checkpoint(checkpoint_path, weights_only)
        state = inspect_checkpoint(path, verify=False)["user_state"]
        if not isinstance(state, dict) or _KEY not in state:
            raise Error(f"{path} was not saved by ZeroShardStrategy. Load it with zs.load_weights.")
        stream = io.BytesIO(base64.b64decode(state[_KEY]))
        checkpoint = _load(stream, map_location="cpu", weights_only=weights_only)
        checkpoint["state_dict"] = self.lightning_module.state_dict() | checkpoint["state_dict"]
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        is_fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        if self._loading is None:
            self._present.sharded.engine.load_state_dict(checkpoint["state_dict"], strict=strict)
        elif is_fitting and "optimizer_states" in checkpoint:
            self._present.sharded.load_checkpoint(self._loading)
        elif strict:
            self._present.sharded.load_checkpoint(self._loading, weights_only=True)
        else:
            load_weights(self._present.model, self._loading, allow_missing=True)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._loading is None:
            for optimizer, state in zip(
                self.optimizers, checkpoint["optimizer_states"], strict=True
            ):
                optimizer.load_state_dict(state)
