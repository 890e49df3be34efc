"""Trains layers whose code takes the address of a weight. The arguments name the checks."""

# mypy: allow-subclassing-any
from __future__ import annotations

import os
import shutil
import sys
from typing import Any

import torch
from results import run_checks
from torch import nn
from twin import WIDTH, stack, train_beside_twin


class Recurrent(nn.LSTM):
    def forward(self, x: Any) -> Any:
        return super().forward(x)[0]


def lstm() -> str:
    return train_beside_twin(lambda: stack(Recurrent(WIDTH, WIDTH, num_layers=2)))


def _linear() -> Any:
    return nn.Linear(WIDTH, WIDTH, bias=False)


def triton() -> str:
    from triton_linear import TritonLinear  # The other checks need no Triton.

    return train_beside_twin(
        lambda: stack(TritonLinear(WIDTH, WIDTH, bias=False)), lambda: stack(_linear())
    )


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), _linear()

    def forward(self, x: Any) -> Any:
        return x + self.linear(self.norm(x)).tanh()


def compiled() -> str:
    simulated = "ZEROSHARD_SIMULATOR_GPUS" in os.environ
    backend = "inductor" if shutil.which("g++") and not simulated else "aot_eager"

    def build() -> Any:
        blocks = [Block(), Block()]
        for block in blocks:
            block.compile(backend=backend, fullgraph=True)
        return stack(*blocks)

    agreement = train_beside_twin(build, lambda: stack(Block(), Block()))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert graphs in (1, 2), f"two blocks were compiled into {graphs} graphs"
    return f"with {backend}, {agreement}"


if __name__ == "__main__":
    run_checks({"LSTM": lstm, "Triton": triton, "compile": compiled}, sys.argv[1:])
