"""Tells the user when weights end up whole on every rank, beside a model that is sharded."""

from __future__ import annotations

import functools
import math
import sys

import torch

from ._job import rank, world_size

_smallest_sharded = math.inf  # The elements of the smallest matrix that a scope has sharded.


@functools.cache
def print_once(notice: str) -> None:
    if rank() == 0:
        print(f"zeroshard: {notice}", file=sys.stderr)


def _note(cause: str) -> None:
    if world_size() > 1:
        remedy = "Do that inside `with zs.ZeroInit():` to keep the weights sharded."
        print_once(f"{cause}, and are whole on every rank. {remedy}")


def note_sharded(parameter: torch.Tensor) -> None:
    global _smallest_sharded
    if parameter.dim() > 1 and parameter.numel() > 0:
        _smallest_sharded = min(_smallest_sharded, parameter.numel())


def has_sharded() -> bool:
    return _smallest_sharded < math.inf


def note_built_outside(parameter: torch.Tensor) -> None:
    """Smaller parameters, such as adapters, are not worth a notice."""
    if parameter.dim() > 1 and not parameter.is_meta and parameter.numel() >= _smallest_sharded:
        _note(
            "weights are being built or loaded outside a scope, as for a reference model or by "
            "resize_token_embeddings"
        )


def note_copied_outside() -> None:
    _note("sharded weights are being copied outside a scope, as by deepcopy or AveragedModel")
