"""An optimizer of torch.optim in the form that the extension drives."""

from __future__ import annotations

import torch

from ._error import Error


class Plugin:
    """The optimizer has one parameter, which is this rank's flat shard of a model's parameter."""

    def __init__(self, optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> None:
        groups = getattr(optimizer, "param_groups", [])
        if [id(each) for group in groups for each in group["params"]] != [id(weight)]:
            raise Error(
                "the function given as `optimizer` must return a torch.optim.Optimizer for its "
                "argument's parameters, as `lambda group: torch.optim.RMSprop(group.parameters)`."
            )
        self._optimizer = optimizer
        self._weight = weight

    def step(self, rate: float) -> None:
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()

    def read_state(self) -> list[tuple[str, torch.Tensor]]:
        state = []
        for key, value in self._optimizer.state[self._weight].items():
            if isinstance(value, (int, float)):
                value = torch.tensor(value, dtype=torch.float64)
            if value is None:
                continue
            if not isinstance(value, torch.Tensor) or value.shape not in ((), self._weight.shape):
                raise Error(
                    f"{type(self._optimizer).__name__} keeps `{key}`, which is neither a number "
                    "nor one value for each weight, so it cannot be sharded. Use an optimizer "
                    "that updates every element independently."
                )
            state.append((key, value))
        return state

    def write_state(self, key: str, value: torch.Tensor) -> None:
        """A trial step has already given the state its keys and their types."""
        state = self._optimizer.state[self._weight]
        if isinstance(state[key], torch.Tensor):
            state[key].copy_(value)
        else:
            state[key] = type(state[key])(value.item())
