"""What an engine takes and returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters with their own optimizer settings. A setting of None is taken from the config."""

    parameters: Iterable[torch.Tensor]
    learning_rate: float | None = None
    weight_decay: float | None = None


@dataclass(frozen=True)
class StepTimes:
    """How this rank spent the seconds since the previous update.

    Attributes:
        compute: All time that the other attributes do not count, including loading data.
        gather: Waiting for parameters to be gathered.
        reduce: Reducing gradients.
        update: Updating the weights.
    """

    compute: float
    gather: float
    reduce: float
    update: float


@dataclass(frozen=True)
class StepResult:
    """The outcome of `Engine.step`. Neither flag is set until the last accumulation step.

    Attributes:
        applied: The optimizer updated the weights.
        skipped: No rank updated anything, for example because a gradient was not finite.
        loss: The mean over all ranks and micro-batches, by their weights if they have any.
        gradient_norm: The L2 norm of the mean gradient, before clipping.
        clipped_norm: The same norm after clipping.
        learning_rate: The rate of the first parameter group in this update.
        loss_scale: The loss scale that this step's backward passes used.
        times: None unless the config enables `wall_clock_breakdown`.
        stop_requested: Some rank has called `Engine.request_stop` since the last update.
        expert_imbalance: Under expert parallelism, the busiest expert's tokens divided by the mean
            of its layer. Otherwise None.
    """

    applied: bool
    skipped: bool
    loss: float
    gradient_norm: float
    clipped_norm: float
    learning_rate: float
    loss_scale: float
    times: StepTimes | None
    stop_requested: bool
    expert_imbalance: float | None


@dataclass(frozen=True)
class DiskStats:
    """What this rank keeps under `nvme_path`, and its traffic there since the files were opened.

    Attributes:
        bytes: The part of `EngineStats.offloaded_bytes` that is on disk.
        bytes_read: All that has been read.
        bytes_written: All that has been written.
        busy_seconds: The time during which the disk was reading or writing.
        waiting_seconds: The time during which the program was waiting for the disk.
    """

    bytes: int
    bytes_read: int
    bytes_written: int
    busy_seconds: float
    waiting_seconds: float


@dataclass(frozen=True)
class EngineStats:
    """This rank's memory and communication.

    Attributes:
        weight_bytes: The weights that the rank keeps.
        gradient_bytes: The gradients that the rank keeps.
        optimizer_bytes: The optimizer state, including the master weights.
        offloaded_bytes: The part of those three sizes that the config offloads.
        gathered_bytes: The full weights that are gathered at this moment.
        peak_memory_bytes: The peak of the whole process on the engine's device.
        collectives: The collectives that this rank has run on the mesh so far.
        bytes_sent: The bytes that this rank has sent in those collectives.
        disk: The state that is offloaded to disk.
    """

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    offloaded_bytes: int
    gathered_bytes: int
    peak_memory_bytes: int
    collectives: int
    bytes_sent: int
    disk: DiskStats
