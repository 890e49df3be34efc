"""What modules return from `get_extra_state`, as tensors that a checkpoint can hold."""

from __future__ import annotations

import io
from typing import Any

import torch
from torch import nn

from . import _C, _names
from ._block import Block
from ._error import Error
from ._job import Mesh

_PICKLED = ".pickle"


def owners(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that have extra state, by its key in a state dict."""
    return {
        f"{prefix}_extra_state": module
        for prefix, module in _names.modules(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def unpickled(values: torch.Tensor) -> Any:
    return torch.load(io.BytesIO(bytes(values.tolist())), weights_only=True)


def pickled(key: str, state: Any) -> torch.Tensor:
    stream = io.BytesIO()
    try:
        torch.save(state, stream)
        torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    except Exception as error:
        raise Error(
            f"{key} could not be loaded again safely ({type(error).__name__}). Keep only tensors "
            "and Python's own types there, or allow the class with "
            "torch.serialization.add_safe_globals."
        ) from error
    return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)


def encode(model: nn.Module) -> _names.NamedTensors:
    encoded = []
    for key, module in owners(model).items():
        with Block(_C.pause):
            state = module.get_extra_state()
            if isinstance(state, torch.Tensor) and state.layout == torch.strided:
                encoded.append((key, state.detach().clone().contiguous()))
            else:
                encoded.append((key + _PICKLED, pickled(key, state)))
    return encoded


def restore(model: nn.Module, encoded: _names.NamedTensors) -> None:
    given = dict(encoded)
    for key, module in owners(model).items():
        with Block(_C.pause):
            if key in given:
                module.set_extra_state(given[key])
            elif key + _PICKLED in given:
                module.set_extra_state(unpickled(given[key + _PICKLED]))


def take_rank_0s(state: dict[str, Any], mesh: Mesh) -> dict[str, Any]:
    """Collective."""
    own = pickled("the extra state", state if mesh.data_rank() == mesh.sequence_rank() == 0 else {})
    return dict(unpickled(mesh.all_gather(own)[0]))
