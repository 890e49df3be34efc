"""The engine."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from . import _C, _compile, _experts, _extra_state, _libraries, _long, _plugin, _user_state
from ._checkpoints import (
    LoadedCheckpoint,
    ModelConfig,
    Progress,
    integers_of_any_size,
    save_options,
)
from ._client import Client
from ._config import AutoValues, Config, ConfigLike, StrPath
from ._engine_types import DiskStats, EngineStats, ParameterGroup, StepResult, StepTimes
from ._error import Error
from ._job import Mesh, enter_library
from ._model import view_of

_Record = TypeVar("_Record", StepResult, StepTimes, DiskStats, EngineStats)


def _copy(kind: type[_Record], native: Any, **given: Any) -> _Record:
    fields = {field.name: getattr(native, field.name) for field in dataclasses.fields(kind)}
    return kind(**{**fields, **given})


def _step_result(native: Any) -> StepResult:
    return _copy(StepResult, native, times=native.times and _copy(StepTimes, native.times))


@dataclasses.dataclass(frozen=True)
class Loop:
    """Internal. The optimizers of a plain loop. The flags are those of EngineUse in C++."""

    client: Client
    saves_at_any_time: bool
    has_fp16_autocast: bool


def _use_of(optimizer: Any) -> _C.EngineUse:
    if isinstance(optimizer, Loop):
        flags = (optimizer.saves_at_any_time, optimizer.has_fp16_autocast)
        return _C.EngineUse(_C.ClientOptimizer(optimizer.client), None, True, *flags)
    if optimizer is None:
        return _C.EngineUse(None, None, False, False, False)
    if not callable(optimizer):
        raise Error(
            "`optimizer` must be a function that makes an optimizer, such as `lambda group: "
            "torch.optim.RMSprop(group.parameters, group.learning_rate)`. To use an optimizer that "
            "you have made, call zs.Optimizer(model, optimizer)."
        )
    return _C.EngineUse(
        None, lambda group: _plugin.native(_plugin.Plugins(optimizer, group)), False, False, False
    )


def _is_trained(model: nn.Module, optimizer: Any) -> bool:
    if not isinstance(optimizer, Loop):
        return any(each.requires_grad for each in model.parameters())
    return any(
        group["params"] for each in optimizer.client.optimizers for group in each.param_groups
    )


class Engine:
    """Trains a model. The engine owns the gradients and the optimizer.

    The constructor and every method are collective unless their documentation says otherwise. The
    ranks may run the model differently. An engine is a context manager, which closes itself.

    Args:
        model: A module that was built inside or outside a `ZeroInit`.
        config: A dict, the path of a JSON file, or a `Config`.
        mesh: The ranks to train on. The default is the scope's mesh, or else all ranks.
        device: The default is the scope's device, or else `zs.device()`.
        automatic: Values for the keys that the config leaves out or sets to "auto".
        groups: Parameters with their own learning rate or weight decay.
        fp32_parameters: Parameters that stay in fp32 under 16-bit precision.
        excluded_parameters: Parameters that are never updated, even if they require grad.
        optimizer: A function that replaces the config's optimizer. It is called for each trained
            parameter, with a group that holds a stand-in for it. For PyTorch's element-wise
            optimizers that is this rank's flat shard. Any other gets the whole tensor, on one rank.
        schedule: A function that replaces the config's scheduler. Given the number of updates so
            far, it returns the factor by which each group's learning rate is multiplied.
    """

    def __init__(
        self,
        model: nn.Module,
        config: ConfigLike,
        *,
        mesh: Mesh | None = None,
        device: torch.device | str | None = None,
        automatic: AutoValues | None = None,
        groups: Iterable[ParameterGroup] = (),
        fp32_parameters: Iterable[Tensor] = (),
        excluded_parameters: Iterable[Tensor] = (),
        optimizer: Callable[[ParameterGroup], torch.optim.Optimizer] | Loop | None = None,
        schedule: Callable[[int], float] | None = None,
    ) -> None:
        groups = list(groups)
        if not all(isinstance(each, ParameterGroup) for each in groups):
            raise Error("each of `groups` must be a zs.ParameterGroup(parameters, learning_rate).")
        use = _use_of(optimizer)
        enter_library()
        _libraries.install()
        self._native = _C.Engine(
            view_of(model),
            Config(config)._native,
            mesh._native if mesh else None,
            None if device is None else torch.device(device),
            (automatic or AutoValues()).native(),
            [
                _C.ParameterGroup(list(each.parameters), each.learning_rate, each.weight_decay)
                for each in groups
            ],
            list(fp32_parameters),
            schedule,
            list(excluded_parameters),
            use,
        )
        # This also runs when Python exits, so that an asynchronous save ends first.
        self._release = weakref.finalize(self, self._native.close)
        if isinstance(optimizer, Loop):
            optimizer.client.hand_over_state(self._native)
        _experts.follow(model)
        try:
            _long.follow(model, trains=_is_trained(model, optimizer))
        except Error:
            self._release()
            raise
        _compile.note_trained(model)
        self._stateful = weakref.WeakValueDictionary(_extra_state.owners(model))

    def close(self) -> None:
        """Not collective. Frees the gradients and the optimizer state, and releases the model.

        After stage 3 the model's parameters stay sharded. Otherwise they become ordinary tensors.
        The call waits for an asynchronous save, and raises its error if it has failed.
        """
        try:
            if self._release.alive:
                self._native.wait_for_checkpoint()
        finally:
            self._release()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def backward(
        self, loss: Tensor, *, weight: float | None = None, retain_graph: bool = False
    ) -> None:
        """Runs the backward pass, and accumulates the gradients.

        Args:
            loss: The mean loss of one micro-batch.
            weight: How much the micro-batch counts, such as its number of labelled tokens. Either
                all or none of an update's backward passes must have a weight.
            retain_graph: Whether another backward pass may run through the same graph.
        """
        self._native.backward(loss, None if weight is None else float(weight), retain_graph)

    def step(self) -> StepResult:
        """Ends a micro-batch. One call in every `accumulation_steps()` updates the weights."""
        return _step_result(self._native.step())

    def end_accumulation(self) -> StepResult:
        """Updates the weights now, with the micro-batches since the last update, if any."""
        return _step_result(self._native.end_accumulation())

    def zero_grad(self) -> None:
        """Drops the gradients that have been accumulated. A step does that too."""
        self._native.zero_grad()

    def state_dict(
        self, *, device: torch.device | str | None = None, rank0_only: bool = False
    ) -> dict[str, Tensor]:
        """Returns copies of the full weights, in fp32 if there are master weights, and buffers.

        It also has the modules' extra state. With `rank0_only`, the other ranks get an empty dict.
        """
        place = None if device is None else torch.device(device)
        state = dict(self._native.state_dict(place, rank0_only))
        extra = {key: module.get_extra_state() for key, module in self._stateful.items()}
        return state and state | extra

    def load_state_dict(
        self, state: Mapping[str, Tensor], *, rank0_only: bool = False, strict: bool = True
    ) -> None:
        """Overwrites the weights and buffers with full tensors.

        With `rank0_only`, rank 0 sends its values, and the other ranks' dicts are ignored. With
        `strict`, missing and unexpected keys are errors.
        """
        tensors = [(key, each) for key, each in state.items() if key not in self._stateful]
        self._native.load_state_dict(tensors, rank0_only, strict)
        extra = {key: each for key, each in state.items() if key in self._stateful}
        if rank0_only and self._stateful:
            extra = _extra_state.take_rank_0s(extra, self.mesh())
        for key, each in extra.items():
            self._stateful[key].set_extra_state(each)

    def local_state_dict(self, *, flat: bool = False) -> dict[str, Tensor]:
        """Not collective. Returns copies of this rank's shards, joined if `flat`, and buffers."""
        return dict(self._native.local_state_dict(flat))

    def load_local_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Loads what `local_state_dict` returned on the same rank of a job of the same size."""
        self._native.load_local_state_dict(list(state.items()))

    def gradient(self, parameter: Tensor) -> Tensor:
        """Returns the full mean gradient since the last update, before clipping."""
        return self._native.gradient(parameter)

    def optimizer_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Returns the parameter's full optimizer state, under names such as "exp_avg"."""
        return dict(self._native.optimizer_state(parameter))

    def save_checkpoint(
        self,
        folder: StrPath,
        *,
        tag: str = "",
        user_state: Any = None,
        model_config: ModelConfig = "",
        keep_last: int | None = None,
        asynchronous: bool = False,
        permanent: bool = False,
    ) -> Path:
        """Saves all that training needs to resume, and returns the new folder inside `folder`.

        Args:
            folder: The folder of checkpoints.
            tag: The name of the new folder. The default is `step-N`.
            user_state: Plain values, such as a scheduler's state or a place in the data. Only rank
                0's value is saved.
            model_config: What `consolidate` will write to config.json, as a dict or as text.
            keep_last: If given, only this many of the newest checkpoints are kept.
            asynchronous: Whether to return after a copy in memory, and write in the background.
            permanent: Whether `keep_last` must never delete this checkpoint.
        """
        options = save_options(tag, user_state, model_config, keep_last, asynchronous, permanent)
        return self._native.save_checkpoint(folder, options)

    def load_checkpoint(
        self,
        folder: StrPath,
        *,
        tag: str = "",
        weights_only: bool = False,
        progress: Progress | None = None,
        keep_group_settings: bool = False,
    ) -> LoadedCheckpoint:
        """Loads a checkpoint that was saved with any world size, stage, precision and offload.

        If the checkpoint is incompatible or damaged, the engine is unchanged.

        Args:
            folder: A checkpoint, or a folder of checkpoints.
            tag: Selects one checkpoint of a folder. The default is the latest.
            weights_only: Whether to keep the optimizer state, counters and random state.
            progress: Is called with the bytes done so far and the total.
            keep_group_settings: Whether the settings in `groups` replace the saved ones.
        """
        options = _C.LoadOptions(tag, weights_only, progress, keep_group_settings)
        loaded = self._native.load_checkpoint(folder, options)
        with integers_of_any_size():
            return LoadedCheckpoint(
                loaded.path, loaded.steps, _user_state.decode(loaded.user_state)
            )

    def wait_for_checkpoint(self) -> None:
        """Waits until the last asynchronous save is on disk, and raises its error if it failed."""
        self._native.wait_for_checkpoint()

    def mesh(self) -> Mesh:
        """Not collective. Returns the ranks that train the model."""
        return Mesh._of(self._native.mesh())

    def device(self) -> torch.device:
        """Not collective. Returns the device on which the model computes."""
        return self._native.device()

    def steps(self) -> int:
        """Not collective. Returns the number of updates so far, including skipped ones."""
        return self._native.steps()

    def accumulation_steps(self) -> int:
        """Not collective. Returns the number of micro-batches in an update."""
        return self._native.accumulation_steps()

    def micro_batch_size(self) -> int | None:
        """Not collective. Returns None if neither the config nor `automatic` has a batch size."""
        return self._native.micro_batch_size()

    def stats(self) -> EngineStats:
        """Not collective. Measures this rank's memory and communication."""
        native = self._native.stats()
        return _copy(EngineStats, native, disk=_copy(DiskStats, native.disk))

    def request_stop(self) -> None:
        """Not collective. Sets `StepResult.stop_requested` on every rank at the next update."""
        self._native.request_stop()

    def log(self, name: str, value: float) -> None:
        """Not collective. Writes a value to TensorBoard on rank 0, if the config enables that."""
        self._native.log(name, float(value))
