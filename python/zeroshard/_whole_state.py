"""What `optimizer.state` is for a sharded model."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, optim

from ._client import Client, Group
from ._engine import Engine

State = dict[str, Any]


class _Loan:
    """One parameter's state, whose copy the program may still change."""

    class Lent(State):
        """Says what it holds as it ends."""

        last: State

        def __del__(self) -> None:
            self.last.clear()
            self.last.update(_aliases(self))

        def __reduce__(self) -> tuple[Any, ...]:
            return dict, (dict(self),)

    def __init__(self, state: State) -> None:
        self._before, self._last = _copies(state), _aliases(state)
        self._tensors = [weakref.ref(each) for each in state.values() if isinstance(each, Tensor)]

    def lend(self, state: State) -> State:
        lent = _Loan.Lent(state)
        lent.last, self._lent = self._last, weakref.ref(lent)
        return lent

    def has_ended(self) -> bool:
        return all(each() is None for each in (self._lent, *self._tensors))

    def take_change(self) -> State | None:
        lent = self._lent()
        now, before = self._last if lent is None else _aliases(lent), self._before
        if now.keys() == before.keys() and all(_is_same(now[key], before[key]) for key in now):
            return None
        self._before = _copies(now)
        return now


def _aliases(state: State) -> State:
    return {key: each.detach() if isinstance(each, Tensor) else each for key, each in state.items()}


def _copies(state: State) -> State:
    return {k: v.clone() if isinstance(v, Tensor) else copy.deepcopy(v) for k, v in state.items()}


def _is_same(first: Any, second: Any) -> bool:
    leaves = [torch.utils._pytree.tree_leaves(each) for each in (first, second)]
    return len(leaves[0]) == len(leaves[1]) and all(
        torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a == b
        for a, b in zip(*leaves, strict=True)
    )


class WholeState(MutableMapping[Tensor, State]):
    """Reading one parameter's state is collective. It gives a whole copy, and what the program
    changes in that before the next step goes back to the shards."""

    def __init__(self, engine: Engine, client: Client) -> None:
        self._engine, self._client = engine, client
        self._loans: list[tuple[Tensor, _Loan]] = []

    def members(self) -> list[tuple[Tensor, optim.Optimizer, Group]]:
        optimizers = self._client.optimizers
        groups = ((each, group) for each in optimizers for group in each.param_groups)
        return [(parameter, each, group) for each, group in groups for parameter in group["params"]]

    def _member(self, parameter: Tensor) -> tuple[Tensor, optim.Optimizer, Group]:
        for member in self.members():
            if member[0] is parameter:
                return member
        raise KeyError(parameter)

    def read(self, parameter: Tensor, optimizer: optim.Optimizer, group: Group) -> State:
        tensors = self._engine._native.optimizer_state(parameter)
        return self._client.decode(optimizer, group, list(tensors))

    def write(
        self, parameter: Tensor, optimizer: optim.Optimizer, group: Group, state: State
    ) -> None:
        tensors = self._client.encode(optimizer, group, state)
        self._engine._native.load_optimizer_state(parameter, tensors)

    def take_changes(self, *, ends_loans: bool = False, reading: Tensor | None = None) -> None:
        """While `reading` one parameter, leaves the others that the program still holds."""
        for parameter, loan in self._loans:
            is_due = reading is None or reading is parameter or loan.has_ended()
            if is_due and (state := loan.take_change()) is not None:
                self.write(*self._member(parameter), state)
        self._loans = [each for each in self._loans if not (ends_loans or each[1].has_ended())]

    def __getitem__(self, parameter: Tensor) -> State:
        self.take_changes(reading=parameter)
        state = self.read(*self._member(parameter))
        self._loans.append((parameter, loan := _Loan(state)))
        return loan.lend(state)

    def __setitem__(self, parameter: Tensor, state: State) -> None:
        self._loans = [each for each in self._loans if each[0] is not parameter]
        self.write(*self._member(parameter), state)

    def __delitem__(self, parameter: Tensor) -> None:
        self[parameter] = {}

    def clear(self) -> None:
        self._loans.clear()
        for member in self.members():
            self.write(*member, {})

    def __iter__(self) -> Iterator[Tensor]:
        return (member[0] for member in self.members())

    def __len__(self) -> int:
        return len(self.members())
