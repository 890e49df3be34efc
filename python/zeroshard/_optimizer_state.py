"""An optimizer's state for one parameter, as the tensors that the library keeps and saves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._error import Error
from ._extra_state import pickled, unpickled
from ._names import NamedTensors

# Under this name, the state of a whole tensor has all its members that are no tensors.
_REST = "rest.pickle"


def encode(state: Mapping[str, Any], owner: str, *, is_whole: bool) -> NamedTensors:
    """`owner` names the optimizer in errors."""
    tensors = {key: each for key, each in state.items() if isinstance(each, Tensor)}
    rest = {key: each for key, each in state.items() if key not in tensors}
    if is_whole:
        return [
            *((k, v.detach()) for k, v in tensors.items()),
            (_REST, pickled(f"the state of {owner}", rest)),
        ]
    for key, value in rest.items():
        if isinstance(value, (int, float)):
            tensors[key] = torch.tensor(value, dtype=torch.float64)
        elif value is not None:
            raise Error(
                f"{owner} keeps `{key}`, which is neither a number nor a tensor, so it cannot be "
                "sharded. Do not declare that optimizer element-wise."
            )
    return [(key, each.detach()) for key, each in tensors.items()]


def decode(tensors: NamedTensors, *, keeps_scalars: bool) -> dict[str, Any]:
    """If `keeps_scalars`, the optimizer holds its numbers as tensors, as PyTorch's own do."""
    state: dict[str, Any] = dict(tensors)
    if _REST in state:
        rest = unpickled(state.pop(_REST))
        return {**state, **rest}
    for key, value in state.items():
        if not keeps_scalars and value.dim() == 0 and value.dtype == torch.float64:
            state[key] = int(value) if float(value).is_integer() else float(value)
    return state
