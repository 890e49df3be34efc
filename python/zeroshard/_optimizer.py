"""PyTorch's own training loop, on a sharded model."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn, optim

from . import _C, _backward
from ._checkpoints import LoadedCheckpoint
from ._client import Client, Group
from ._config import AutoValues, Config, ConfigLike, StrPath
from ._engine import Engine, Loop
from ._engine_types import StepResult
from ._error import Error
from ._job import Mesh
from ._whole_state import WholeState


class Optimizer(optim.Optimizer):  # type: ignore[misc]
    """Makes any optimizer of torch.optim train a sharded model, in PyTorch's own loop.

    The constructor, `step`, `loss.backward()`, every use of a parameter's `grad`, and the methods
    for state and checkpoints are collective. It shards a model that is not sharded yet. It is a
    context manager, which closes itself.

    Args:
        model: A module that was built inside or outside a `ZeroInit`.
        optimizer: An optimizer for parameters of the model, or a list of them, such as Muon for
            the matrices and AdamW for the rest. Its `param_groups` are this object's too.
        config: A dict, the path of a JSON file, or a `Config`, for the stage, the precision and
            the offload. The default is stage 3. It clips only if it states `gradient_clipping`.
        elementwise: Promises that an optimizer of an unknown class updates each element by itself,
            so that it can run on shards. Otherwise it gets each tensor whole, on one rank.
        whole_model: Gives such an optimizer all tensors at once, on rank 0. Set this if it begins
            to look across tensors only after some steps, which zeroshard cannot find out.
        mesh: As for an `Engine`.
        device: As for an `Engine`.
        automatic: As for an `Engine`.
        fp32_parameters: As for an `Engine`.

    Attributes:
        engine: The `Engine` that does the work, for its state dicts and its statistics.
        last_step: The `StepResult` of the last step, which has no loss, or None.
    """

    _saves_at_any_time = False
    _has_fp16_autocast = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | Sequence[optim.Optimizer],
        config: ConfigLike | None = None,
        *,
        elementwise: bool = False,
        whole_model: bool = False,
        mesh: Mesh | None = None,
        device: torch.device | str | None = None,
        automatic: AutoValues | None = None,
        fp32_parameters: Iterable[Tensor] = (),
    ) -> None:
        given = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not given or any(isinstance(each, Optimizer) for each in given):
            raise Error("zs.Optimizer needs an optimizer of torch.optim, and not one of its own.")
        self._client = Client(given, elementwise, whole_model)
        # An earlier optimizer of this model may be garbage that has not been collected yet.
        if isinstance(model, nn.Module) and any(map(_C.has_engine, model.parameters())):
            gc.collect()
        _backward.install()
        self.engine = Engine(
            model,
            Config(config),
            mesh=mesh,
            device=device,
            automatic=automatic,
            fp32_parameters=fp32_parameters,
            optimizer=Loop(self._client, self._saves_at_any_time, self._has_fp16_autocast),
        )
        self.last_step: StepResult | None = None
        self._is_made = False
        super().__init__([{"params": []}], given[0].defaults)
        self._is_made = True
        self.state = WholeState(self.engine, self._client)

    @property
    def param_groups(self) -> list[Group]:
        """The groups of the optimizers that were given. Each step reads all their keys."""
        first, *others = self._client.optimizers
        groups: list[Group] = first.param_groups
        return (
            groups + [group for each in others for group in each.param_groups] if others else groups
        )

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        if not self._is_made:
            return
        for own, group in zip(self.param_groups, groups, strict=True):
            own.update(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group, to the first optimizer if several were given."""
        if self._is_made:
            self._client.optimizers[0].add_param_group(param_group)
            self._client.hand_over_state(self.engine._native)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights. If a gradient is not finite, all ranks skip the update."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self.state.take_changes(ends_loans=True)
        self.last_step = self.engine.step()
        # A scheduler that was made for one of these would warn that it has never stepped.
        for each in self._client.optimizers:
            each._opt_called = True
        return loss

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step left the weights as they were."""
        return self.last_step is not None and self.last_step.skipped

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Not collective. In this block, a backward pass below stage 2 sends no gradients."""
        before = self.engine._native.set_reduces(False)
        try:
            yield
        finally:
            self.engine._native.set_reduces(before)

    def state_dict(self) -> dict[str, Any]:
        """Returns the whole state, in PyTorch's form. For a large model, save a checkpoint."""
        self.state.take_changes()
        members = self.state.members()
        states = {index: self.state.read(*member) for index, member in enumerate(members)}
        indices = iter(range(len(members)))
        return {
            "state": {index: state for index, state in states.items() if state},
            "param_groups": [
                {**group, "params": [next(indices) for _ in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict` returns, here or in the unsharded optimizer, on every rank."""
        saved = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in each] for each in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise Error(
                f"the state dict has groups of {sizes[0]} parameters, and this optimizer of "
                f"{sizes[1]}. Make the same groups."
            )
        for own, group in zip(self.param_groups, saved, strict=True):
            own.update({key: value for key, value in group.items() if key != "params"})
        indices = [index for group in saved for index in group["params"]]
        self.state.take_changes(ends_loans=True)
        for index, member in zip(indices, self.state.members(), strict=True):
            self.state.write(*member, state_dict["state"].get(index, {}))

    def save_checkpoint(self, folder: StrPath, **options: Any) -> Path:
        """As `Engine.save_checkpoint`. The checkpoint also has the settings of the groups."""
        self.state.take_changes()
        return self.engine.save_checkpoint(folder, **options)

    def load_checkpoint(self, folder: StrPath, **options: Any) -> LoadedCheckpoint:
        """As `Engine.load_checkpoint`. With `keep_group_settings`, the groups stay as they are."""
        self.state.take_changes(ends_loans=True)
        return self.engine.load_checkpoint(folder, **options)

    def close(self) -> None:
        """Not collective. Does what dropping the optimizer does: see `Engine.close`."""
        self.engine.close()

    def __enter__(self) -> Optimizer:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        raise Error("a zs.Optimizer cannot be copied or pickled. Call its save_checkpoint.")
