"""Makes a model follow the config's switches for long sequences.

The hooks stay on the model. At each call they ask a parameter what its scope or engine wants.
"""

from __future__ import annotations

from torch import nn

from .. import _C
from .._error import Error


def follow(model: nn.Module, *, trains: bool = False) -> None:
    """A model that cannot follow a switch runs as it would without it, unless it `trains`."""
    asked = [_C.LongSequences.of(each) for each in model.parameters()]
    divides = any(each.parallel_size > 1 for each in asked)
    tiles_loss = any(each.tiled_loss for each in asked)
    tiles_mlp = any(each.tiled_mlp for each in asked)
    offloads = trains and any(each.offload_activations for each in asked)
    if not (divides or tiles_loss or tiles_mlp or offloads):
        return
    # These import PyTorch's compiler, which takes seconds.
    from . import _loss, _mlp, _offload, _ulysses

    problems = {
        "sequence_parallel_size": _ulysses.prepare(model) if divides else None,
        "zeroshard.tiled_loss": _loss.prepare(model) if tiles_loss else None,
        "zeroshard.tiled_mlp": _mlp.prepare(model) if tiles_mlp else None,
    }
    if divides:  # Otherwise each rank of a group would compute all of the logits.
        _loss.prepare(model)
    for key, problem in problems.items():
        if problem and trains:
            raise Error(f'the config has "{key}", but {problem}. Remove the key.')
    if offloads:
        _offload.prepare(model)
