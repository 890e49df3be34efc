"""One of two ranks that differ in their batches or their fate. The arguments name the checks."""

# mypy: allow-subclassing-any
from __future__ import annotations

import os
import signal
import sys
import time
from typing import Any

import torch
from results import run_checks
from torch import nn
from twin import WIDTH, stack, train_beside_twin

import zeroshard as zs

_CHUNK = 4
# This is longer than the watchdog waits for a silent rank.
_LATE_SECONDS = 15


class ChunkedProduct(torch.autograd.Function):
    """Uses the weight once for each chunk of rows, as a chunked loss does."""

    @staticmethod
    def forward(context: Any, x: Any, weight: Any) -> Any:
        context.save_for_backward(x, weight)
        return torch.cat([chunk @ weight.t() for chunk in x.split(_CHUNK)])

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        x, weight = context.saved_tensors
        return torch.cat([chunk @ weight for chunk in gradient.split(_CHUNK)]), gradient.t() @ x


class ChunkedLinear(nn.Linear):
    def forward(self, x: Any) -> Any:
        return ChunkedProduct.apply(x, self.weight)


def _build(linear: Any = nn.Linear) -> Any:
    return stack(linear(WIDTH, WIDTH, bias=False))


def training() -> str:
    return train_beside_twin(_build)


def uneven_lengths() -> str:
    return train_beside_twin(
        lambda: _build(ChunkedLinear), _build, rows=lambda step, rank: 5 + 7 * ((step + rank) % 3)
    )


def late_rank() -> str:
    def before_step(step: int) -> None:
        if (step, zs.rank()) == (0, 1):
            time.sleep(_LATE_SECONDS)

    return train_beside_twin(_build, before_step=before_step)


def killed_rank() -> str:
    deaths = []

    def before_step(step: int) -> None:
        if step == 2:
            deaths.append(time.monotonic())
            if zs.rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    try:
        train_beside_twin(_build, before_step=before_step)
    except zs.Error as error:
        if not deaths or "rank 1" not in str(error):
            raise
        return f"after {time.monotonic() - deaths[0]:.0f} s, {str(error).splitlines()[0]}"
    raise AssertionError("training went on without rank 1")


if __name__ == "__main__":
    checks = {
        "training": training,
        "uneven lengths": uneven_lengths,
        "a late rank": late_rank,
        "a killed rank": killed_rank,
    }
    run_checks(checks, sys.argv[1:])
