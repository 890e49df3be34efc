"""Trains a small sharded model beside a plain copy, which takes the batches of all ranks itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from results import compare_losses
from torch import nn

import zeroshard as zs

WIDTH = 32
_STEPS = 6
_RATE = 0.2
CONFIG = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "optimizer": {"type": "SGD", "params": {"lr": _RATE}},
    "gradient_clipping": 0,
}


def stack(*middle: Any) -> Any:
    """Puts layers between two linear ones."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def loss_of(model: Any, step: int, rank: int, rows: int = 8) -> Any:
    draw = torch.Generator().manual_seed(100 * step + rank)
    batch = torch.randn(rows, WIDTH, generator=draw).to(zs.device())
    return (model(batch) - batch).square().mean()


def train_beside_twin(
    build: Callable[[], Any],
    build_twin: Callable[[], Any] | None = None,
    rows: Callable[[int, int], int] = lambda step, rank: 8,
    before_step: Callable[[int], object] = lambda step: None,
) -> str:
    """Fails unless both models get the same losses and weights."""
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    with zs.ZeroInit(CONFIG):
        model = build()
    twin = (build_twin or build)().to(zs.device())
    optimizer = torch.optim.SGD(twin.parameters(), lr=_RATE, foreach=False)
    ranks, losses, expected = range(zs.world_size()), [], []
    with zs.Engine(model, CONFIG) as engine:
        first = engine.state_dict()
        twin.load_state_dict(first)
        whole_bytes = sum(each.nbytes for each in twin.parameters())
        assert len(ranks) == 1 or engine.stats().weight_bytes < whole_bytes, "nothing is sharded"
        for step in range(_STEPS):
            before_step(step)
            engine.backward(loss_of(model, step, zs.rank(), rows(step, zs.rank())))
            losses.append(engine.step().loss)
            loss = torch.stack(
                [loss_of(twin, step, each, rows(step, each)) for each in ranks]
            ).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            expected.append(loss.item())
        last = engine.state_dict()
    for name, weight in twin.state_dict().items():
        gap, moved = (
            (each[name].cpu() - weight.cpu()).abs().max().item() for each in (last, first)
        )
        assert gap < 1e-2 * moved, f"{name} is off by {gap:.1e}, and has moved by {moved:.1e}"
    return compare_losses(losses, expected, 1e-3)
