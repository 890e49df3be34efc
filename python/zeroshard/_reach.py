"""Finds out whether an unknown optimizer may be given its tensors a few at a time.

Copies of it take a few steps on small tensors: once with all of them together, and once in turns,
as two ranks would. An optimizer that looks across tensors, as Prodigy does, ends differently.
"""

from __future__ import annotations

import collections
import copy
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn, optim

from . import _C
from ._block import Block
from ._error import Error
from ._job import device, rank
from ._plugin import Item, Plugin, Reach, is_elementwise, parts_of, read_settings

_SIDE = 8


def _copy_of(optimizer: optim.Optimizer) -> optim.Optimizer:
    """The copy has the same parameters, and no state or hooks."""
    parts = parts_of(optimizer).values()
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in parts}
    for part in parts:
        memo[id(part.state)] = collections.defaultdict(dict)
        memo |= {id(each): each for group in part.param_groups for each in group["params"]}
        for key, value in vars(part).items():
            if key.endswith("_hooks"):
                memo[id(value)] = type(value)()
            elif isinstance(value, nn.Module) or key == "step":
                memo[id(value)] = value
    for part in parts:
        vars(memo[id(part)]).update(copy.deepcopy(vars(part), memo))
    made = memo[id(optimizer)]
    # A schedule may start at 0.
    for group in made.param_groups:
        if "lr" in group and group["lr"] == 0:
            group["lr"] = 1e-3
    return made


def _small(tensor: Tensor) -> Tensor:
    return tensor[(slice(_SIDE),) * tensor.dim()].clone()


def _trial(optimizer: optim.Optimizer, ranks: list[list[slice]]) -> tuple[list[Tensor], list[Any]]:
    """Each rank takes the tensors of its slices in turn. Returns the movements and the settings."""
    plugins = [Plugin(_copy_of(optimizer), Reach.TENSOR) for _ in ranks]
    groups = plugins[0].optimizer.param_groups
    chosen = [(each, group) for group in groups for each in group["params"][:3]][:12]
    draw = torch.Generator().manual_seed(0)

    def values(like: Tensor) -> Tensor:
        return torch.randn([min(size, _SIDE) for size in like.shape], generator=draw).to(device())

    def initial_state(parameter: Tensor) -> Any:
        state = optimizer.state.get(parameter, {}).items()
        small = {k: _small(v) if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in state}
        return plugins[0].encode(small)

    weights = [values(parameter) for parameter, _ in chosen]
    before = [each.clone() for each in weights]
    for step in range(3):
        items = [
            Item(
                parameter,
                weights[index],
                values(parameter) * 30 ** (index % 2),
                float(group.get("lr") or 0),
                0,
                None if step else initial_state(parameter),
            )
            for index, (parameter, group) in enumerate(chosen)
        ]
        torch.default_generator.manual_seed(step)
        for plugin, turns in zip(plugins, ranks, strict=True):
            for turn in turns:
                plugin.step(list(items[turn]), turn is turns[0])
    moved = [after - start for after, start in zip(weights, before, strict=True)]
    return moved, [read_settings(each.optimizer) for each in plugins]


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_are_alike(first[k], second[k]) for k in first)
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    if isinstance(first, Tensor):
        return bool(torch.allclose(first, second, rtol=1e-4, atol=1e-7))
    return bool(first == second)


def _why_not_in_turns(optimizer: optim.Optimizer) -> str:
    gpus = [device()] if device().type == "cuda" else []
    with Block(_C.pause), torch.no_grad(), torch.random.fork_rng(gpus):
        try:
            moved, (settings,) = _trial(optimizer, [[slice(None)]])
            in_turns, apart = _trial(
                optimizer, [[slice(1), slice(1, 2)], [slice(2, None), slice(0)]]
            )
        except Exception as error:
            return f"could not be tried on a few small tensors at a time ({error!r})"
    if _are_alike(moved, in_turns) and _are_alike([settings, settings], apart):
        return ""
    return "updates each tensor with what it finds in the others"


def reach_of(optimizer: optim.Optimizer, elementwise: bool, whole_model: bool = False) -> Reach:
    name = type(optimizer).__name__
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise Error(
            f"{name} evaluates the model inside its step, with all the weights at hand, which "
            "cannot be sharded. Choose another optimizer."
        )
    if elementwise or is_elementwise(optimizer):
        return Reach.ELEMENT
    if whole_model:
        return Reach.MODEL
    if not (reason := _why_not_in_turns(optimizer)):
        return Reach.TENSOR
    if rank() == 0:
        print(
            f"zeroshard: {name} {reason}. So rank 0 gets all its weights and gradients whole for "
            "each step, and keeps all its state.",
            file=sys.stderr,
        )
    return Reach.MODEL
