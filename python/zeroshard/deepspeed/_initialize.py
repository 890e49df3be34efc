"""`deepspeed.initialize`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn, optim
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from zeroshard import _C
from zeroshard._config import ConfigLike
from zeroshard._error import Error
from zeroshard._job_config import JobConfig
from zeroshard.deepspeed._engine import DeepSpeedEngine
from zeroshard.deepspeed._setup import init_distributed, refuse
from zeroshard.deepspeed.utils.z3_leaf_module import apply_config

_PERSISTENCE = "zero_optimization.stage3_param_persistence_threshold"


def _with_deepspeeds_defaults(config: JobConfig, model: nn.Module) -> JobConfig:
    if config.get("zero_optimization.stage") is None:
        is_sharded = any(map(_C.is_intercepted, model.parameters()))
        config.set("zero_optimization.stage", 3 if is_sharded else 0)
    if config.get(_PERSISTENCE, config.get(_PERSISTENCE.replace("stage3_", ""))) is None:
        config.values["zero_optimization"].pop("param_persistence_threshold", None)
        config.set(_PERSISTENCE, 100_000)
    config.set("gradient_clipping", config.get("gradient_clipping", 1.0))
    return config


def _optimizer(given: Any, parameters: Iterable[Any], config: JobConfig) -> optim.Optimizer | None:
    if isinstance(given, optim.Optimizer):
        return given
    if given is not None:
        return given(list(parameters))
    return config.make_optimizer(parameters) if "optimizer" in config.values else None


def _scheduler(given: Any, optimizer: optim.Optimizer | None, config: JobConfig) -> Any:
    if optimizer is None:
        refuse("initialize without an optimizer", lr_scheduler=given)
        return None
    if given is not None:
        return given(optimizer) if callable(given) else given
    return config.make_scheduler(optimizer) if "scheduler" in config.values else None


def _loader(data: Any, engine: DeepSpeedEngine, config: JobConfig, collate: Any) -> Any:
    is_stream, mesh = isinstance(data, IterableDataset), engine.engine.mesh()
    return DataLoader(
        data,
        engine.train_micro_batch_size_per_gpu(),
        sampler=None if is_stream else DistributedSampler(data, mesh.data_size(), mesh.data_rank()),
        collate_fn=collate,
        drop_last=bool(config.get("dataloader_drop_last")),
    )


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    collate_fn: Any = None,
    config: ConfigLike | None = None,
    config_params: ConfigLike | None = None,
    dist_init_required: bool | None = None,
    distributed_port: int | None = None,
    **others: Any,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Collective. Returns the engine, the optimizer, the data loader and the scheduler.

    `optimizer` and `lr_scheduler` may be objects, or functions that make them. Without them, the
    config's are made. An engine with no optimizer only evaluates. The model's earlier engine ends.
    """
    refuse("initialize", **others)
    sources = (config, config_params, getattr(args, "deepspeed_config", None))
    source = next((each for each in sources if each is not None), None)
    if model is None or source is None:
        raise Error("deepspeed.initialize needs a model and a config. Pass both.")
    if isinstance(model, DeepSpeedEngine):
        model = model.module
    if isinstance(lr_scheduler, optim.lr_scheduler.LRScheduler):
        assert isinstance(optimizer, optim.Optimizer), "a scheduler object needs its optimizer"
    init_distributed()
    settings = _with_deepspeeds_defaults(JobConfig(source), model)
    apply_config(model, settings.values["zero_optimization"].get("leaf_module") or {})
    parameters = model.parameters() if model_parameters is None else model_parameters
    made = _optimizer(optimizer, parameters, settings)
    engine = DeepSpeedEngine(model, made, _scheduler(lr_scheduler, made, settings), settings)
    if training_data is not None:
        engine.training_dataloader = _loader(training_data, engine, settings, collate_fn)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
