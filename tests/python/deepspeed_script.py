"""A script that makes each of DeepSpeed's calls that zeroshard has. It runs under both.

Its argument names the package. Rank 0 prints what each part has seen.
"""

import argparse
import contextlib
import importlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

PACKAGE, FOLDER = sys.argv[1], Path(sys.argv[2])
deepspeed = importlib.import_module(PACKAGE)
utils = importlib.import_module(f"{PACKAGE}.utils")
to_fp32 = importlib.import_module(f"{PACKAGE}.utils.zero_to_fp32")
schedules = importlib.import_module(f"{PACKAGE}.runtime.lr_schedules")
saving = importlib.import_module(f"{PACKAGE}.checkpoint.utils")
if PACKAGE == "deepspeed":  # Nothing is compiled.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
RANK = deepspeed.comm.get_rank()


def config(stage, **more):
    zero = {"stage": stage, "stage3_allgather_sequential": True, **more.pop("zero", {})}
    adam = {"type": "AdamW", "params": {"lr": 0.05, "eps": 1e-4, "torch_adam": True}}
    sizes = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}
    return {"zero_optimization": zero, "optimizer": adam, **sizes, **more}


def build(settings, seed=0, width=13):
    is_sharded = settings["zero_optimization"]["stage"] == 3
    with deepspeed.zero.Init(config_dict_or_path=settings, enabled=is_sharded):
        model = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3))
    draw = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            parameter.data.copy_(torch.randn(parameter.shape, generator=draw))
    return model


def start(settings, width=13, **options):
    model = build(settings, 0, width)
    return deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=settings, **options
    )[0]


def loss_of(engine, step):
    draw = torch.Generator().manual_seed(10 * step + RANK)
    return engine(torch.randn(2, 5, generator=draw)).square().mean()


def train(engine, steps, backward=None):
    seen = []
    for step in steps:
        loss = loss_of(engine, step)
        seen += [loss.item(), engine.is_gradient_accumulation_boundary()]
        (backward or engine.backward)(loss)
        engine.step()
        seen += [engine.was_step_applied(), *engine.get_lr()]
    return [*seen, engine.global_steps, engine.global_samples]


def values(tensors):
    return [value for each in tensors for value in each.flatten().tolist()]


def own_optimizer_and_resume():
    def make(seed):
        model = build(settings := config(3, zero_allow_untested_optimizer=True), seed)
        optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        assert len({parameter.ds_id for parameter in model.parameters()}) == 4
        return deepspeed.initialize(None, model, optimizer, lr_scheduler=scheduler, config=settings)

    engine = make(0)[0]
    seen = train(engine, range(6))
    engine.save_checkpoint(FOLDER / "own", client_state={"args": argparse.Namespace(position=6)})
    engine.save_checkpoint(FOLDER / "own", "aside", save_latest=False)
    engine.destroy()
    engine = make(1)[0]
    position = engine.load_checkpoint(FOLDER / "own")[1]["args"].position
    seen += train(engine, range(position, 12))
    engine.load_checkpoint(FOLDER / "own", load_optimizer_states=False)
    return [*seen, engine.global_steps, engine.lr_scheduler.last_epoch]


def schedulers():
    cycle = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.1, "cycle_first_step_size": 2}
    seen = []
    for kind, params in {
        "WarmupLR": {"warmup_num_steps": 3},
        "WarmupDecayLR": {"warmup_num_steps": 2, "total_num_steps": 5, "warmup_type": "linear"},
        "WarmupCosineLR": {"warmup_num_steps": 3, "total_num_steps": 6, "warmup_min_ratio": 0.1},
        "LRRangeTest": {"lr_range_test_step_size": 2, "lr_range_test_staircase": True},
        "OneCycle": {**cycle, "decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01},
        "CosineAnnealingLR": {"T_max": 4},
    }.items():
        engine = start(config(1, scheduler={"type": kind, "params": params}))
        assert type(engine.lr_scheduler).__name__ == kind
        seen += [*train(engine, range(14)), *engine.get_mom()[0]]
    optimizer = torch.optim.Adam([torch.zeros(1)])
    stairs = schedules.OneCycle(optimizer, 0, 1, 0, 7, 5, 3, 2)
    for _ in range(15):
        stairs.step()
        seen += [*stairs.get_last_lr(), *stairs.get_mom()[0]]
    return seen


def plain_backward():
    seen = []
    for stage in (1, 2, 3):
        engine = start(config(stage))
        seen += train(engine, range(4), lambda loss, engine=engine: engine.scale(loss).backward())
        seen.append(float(engine.get_global_grad_norm()))
    return seen


def own_accumulation():
    engine = start(config(2, managed_gradient_accumulation=False))
    for step in range(3):
        engine.backward(loss_of(engine, step), scale_wrt_gas=False)
    engine.step()
    seen = [engine.global_steps, engine.global_samples, loss_of(engine, 9).item()]
    engine = start(config(1))
    with engine.no_sync():
        engine.backward(loss_of(engine, 0))
        with contextlib.suppress(AssertionError):
            seen.append(engine.step())
    engine.set_gradient_accumulation_boundary(True)
    return seen + train(engine, range(1, 3))


def fragments():
    # DeepSpeed fails here on a shape that the ranks do not divide.
    sharding = {"stage3_param_persistence_threshold": 0}
    engine = start(config(3, gradient_accumulation_steps=1, zero=sharding), width=14)
    weight, values_of = engine.module[0].weight, lambda seed: torch.full((14, 5), seed / 8)
    train(engine, range(1))
    engine.backward(loss_of(engine, 1))
    seen = [
        utils.safe_get_full_grad(weight),
        utils.safe_get_full_optimizer_state(weight, "exp_avg"),
    ]
    seen = values(seen)
    utils.safe_set_full_grad(weight, values_of(1))
    utils.safe_update_full_grad_vectorized([weight], lambda gradient, _: gradient * 2)
    utils.safe_set_full_optimizer_state(weight, values_of(3), "exp_avg_sq")
    utils.safe_set_full_fp32_param(weight, values_of(4))
    seen += values([utils.safe_get_full_grad(weight), utils.safe_get_local_grad(weight)])
    seen += values([utils.safe_get_full_optimizer_state(weight, "exp_avg_sq")])
    return seen + values([utils.safe_get_full_fp32_param(weight)])


def whole_weights():
    seen = []
    for stage in (2, 3):
        engine = start(config(stage, zero={"stage3_gather_16bit_weights_on_model_save": True}))
        train(engine, range(2))
        engine.save_checkpoint(folder := FOLDER / f"stage-{stage}")
        assert engine.save_16bit_model(str(folder))
        engine.empty_partition_cache()
        dist.barrier()
        if RANK == 0:
            to_fp32.convert_zero_checkpoint_to_fp32_state_dict(folder, folder / "whole")
            plain = to_fp32.load_state_dict_from_zero_checkpoint(build(config(0), 1), folder)
            for state in (
                to_fp32.get_fp32_state_dict_from_zero_checkpoint(folder),
                torch.load(folder / "whole/pytorch_model.bin"),
                torch.load(folder / "pytorch_model.bin"),
                saving.clone_tensors_for_torch_save(plain.state_dict()),
            ):
                seen += values(state[name] for name in sorted(state))
        dist.barrier()
    return seen


class Initialized(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(7, 3))
        if RANK == 0:
            self.weight.data[2:5].fill_(3)

    def forward(self, x):
        return x @ self.weight


def scopes_and_guards():
    settings = config(3, zero={"stage3_param_persistence_threshold": 0})
    del settings["optimizer"]
    with deepspeed.zero.Init(config_dict_or_path=settings):
        model = Initialized()
    marked = utils.set_z3_leaf_modules(model, ["Initialized"])
    engine = deepspeed.initialize(model=model, config=settings)[0]
    with deepspeed.zero.GatheredParameters(model.weight), torch.no_grad():
        model.weight.add_(1)
    with torch.no_grad():
        seen = values([engine(torch.ones(7))])
    marks = [marked == utils.get_z3_leaf_modules(model), utils.z3_leaf_parameter(model.weight)]
    return [*seen, *marks, model.weight.ds_numel, engine.local_rank]


def loaders():
    data = torch.utils.data.TensorDataset(torch.arange(10.0))
    engine = start(config(0, dataloader_drop_last=True), training_data=data)
    repeating = utils.RepeatingLoader([1, 2])
    sizes = [len(batch[0]) for batch in engine.training_dataloader]
    return [*sizes, *(next(repeating) for _ in range(5)), engine.train_batch_size()]


PARTS = (
    *(own_optimizer_and_resume, schedulers, plain_backward, own_accumulation, fragments),
    *(whole_weights, scopes_and_guards, loaders),
)
results = {part.__name__: [float(each) for each in part()] for part in PARTS}
if RANK == 0:
    print("RESULT", json.dumps(results))
dist.barrier()
