"""The schedulers that a DeepSpeed config can name, with DeepSpeed's arguments and rates.

They work on any optimizer's `param_groups`. src/optim/schedule.cpp has the three warm-ups for an
engine that is given no such object.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

NAMES = ("LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
# One number, or one for each group.
Rates = float | Sequence[float]


class _Schedule:
    """`last_batch_iteration` is one less than the number of steps so far."""

    optimizer: Any

    def _for_each_group(self, value: Rates, name: str) -> list[float]:
        count = len(self.optimizer.param_groups)
        if not isinstance(value, Sequence):
            return [value] * count
        if len(value) not in (1, count):
            raise ValueError(f"{name} has {len(value)} values for {count} parameter groups")
        return list(value) * (count // len(value))

    def _peaks(self) -> list[float]:
        """A second schedule on one optimizer starts from the same rates as the first."""
        return [each.setdefault("initial_lr", each["lr"]) for each in self.optimizer.param_groups]

    def get_lr(self) -> list[float]:
        """Returns each group's rate for the next update."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """Returns the rates that the groups were last given."""
        return self._last_lr

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Goes on by one update, or to the given place."""
        self.last_batch_iteration: int = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            group["lr"] = rate

    def state_dict(self) -> dict[str, int]:
        """Returns the place in the schedule."""
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Goes to a saved place. One of PyTorch's schedulers may have saved it."""
        own = state.get("last_batch_iteration")
        self.step(state["last_epoch"] - 1 if own is None else own)


class _Warmup(_Schedule):
    def _start(self, steps: int, kind: str, last_batch_iteration: int) -> None:
        if kind not in ("log", "linear"):
            raise ValueError(f'warmup_type is "{kind}", and must be "log" or "linear"')
        self.warmup_num_steps, self.warmup_type = max(2, steps), kind
        self.step(last_batch_iteration)

    def _rise(self) -> float:
        step, length = max(self.last_batch_iteration, 0), self.warmup_num_steps
        return min(1, step / length if self.warmup_type == "linear" else math.log(step + 1, length))


class WarmupLR(_Warmup):
    """Rises from `warmup_min_lr` to `warmup_max_lr`, and stays there."""

    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.optimizer = optimizer
        highest = self._peaks() if warmup_max_lr is None else warmup_max_lr
        self.min_lrs = self._for_each_group(warmup_min_lr, "warmup_min_lr")
        self.max_lrs = self._for_each_group(highest, "warmup_max_lr")
        self._start(warmup_num_steps, warmup_type, last_batch_iteration)

    def _share(self) -> float:
        return self._rise()

    def get_lr(self) -> list[float]:
        pairs = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * self._share() for low, high in pairs]


class WarmupDecayLR(WarmupLR):
    """After the warm-up, falls in a straight line until `total_num_steps`."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        warmup = (warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)
        super().__init__(optimizer, *warmup, last_batch_iteration)

    def _share(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._rise()
        left = self.total_num_steps - self.last_batch_iteration
        return max(0.0, left / max(1, self.total_num_steps - self.warmup_num_steps))


class WarmupCosineLR(_Warmup):
    """Rises to each group's own rate, and then follows half a cosine until `total_num_steps`."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.optimizer, self.total_num_steps = optimizer, total_num_steps
        self.warmup_min_ratio, self.cos_min_ratio = warmup_min_ratio, cos_min_ratio
        self.org_lrs = self._peaks()
        self._start(warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr_ratio(self) -> float:
        """Returns the factor of each group's own rate."""
        if self.last_batch_iteration < 0:
            return 0.0
        past = self.last_batch_iteration - self.warmup_num_steps
        if past < 0:
            return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * self._rise()
        progress = min(1, (past + 1) / max(1, self.total_num_steps - self.warmup_num_steps))
        height = (1 + math.cos(math.pi * progress)) / 2
        return self.cos_min_ratio + (1 - self.cos_min_ratio) * height

    def get_lr(self) -> list[float]:
        return [each * self.get_lr_ratio() for each in self.org_lrs]


class LRRangeTest(_Schedule):
    """Raises the rate without end, to find the one at which training diverges."""

    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: Rates = 0.001,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        if lr_range_test_step_size <= 0:
            raise ValueError("lr_range_test_step_size must be above 0")
        self.optimizer, self.staircase = optimizer, lr_range_test_staircase
        self.min_lr = self._for_each_group(lr_range_test_min_lr, "lr_range_test_min_lr")
        self.step_size, self.step_rate = lr_range_test_step_size, lr_range_test_step_rate
        self.step(last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        factor = 1 + self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [each * factor for each in self.min_lr]


class OneCycle(_Schedule):
    """The rate rises and falls once, while Adam's momentum does the opposite. Then both decay."""

    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: Rates,
        cycle_max_lr: Rates,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: Rates = 0.8,
        cycle_max_mom: Rates = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self.optimizer = optimizer
        up, down = cycle_first_step_size, cycle_second_step_size
        self._up, self._down = up, up if down is None else down
        if self._up <= 0 or self._down < 0:
            raise ValueError("cycle_first_step_size must be above 0, and the second at least 0")
        up, down = cycle_first_stair_count, cycle_second_stair_count
        self._stairs = (up, up if down is None else down)
        self.min_lrs = self._for_each_group(cycle_min_lr, "cycle_min_lr")
        self.max_lrs = self._for_each_group(cycle_max_lr, "cycle_max_lr")
        self._min_moms = self._for_each_group(cycle_min_mom, "cycle_min_mom")
        self._max_moms = self._for_each_group(cycle_max_mom, "cycle_max_mom")
        self.decay_lr_rate, self.decay_mom_rate = decay_lr_rate, decay_mom_rate
        self.decay_step_size = decay_step_size
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        self.step(last_batch_iteration)

    def _height(self) -> float:
        """From 0 at the ends of the cycle to 1 at its top."""
        length = self._up + self._down
        step = (self.last_batch_iteration + 1) % length
        rises = step <= self._up
        done, span = (step, self._up) if rises else (length - step, self._down)
        stairs = self._stairs[0 if rises else 1]
        return math.floor(done * stairs / span) / stairs if stairs > 0 else done / span

    def _decay(self, rate: float) -> float | None:
        """None during the cycle."""
        past = self.last_batch_iteration - self._up - self._down
        if past < 0:
            return None
        return 1 + rate * ((past + 1) / self.decay_step_size) if self.decay_step_size else 1

    def get_lr(self) -> list[float]:
        if decay := self._decay(self.decay_lr_rate):
            return [each / decay for each in self.min_lrs]
        pairs = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * self._height() for low, high in pairs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Returns each group's betas, if the momentum cycles."""
        if not self.cycle_momentum:
            return None
        if decay := self._decay(self.decay_mom_rate):
            return [(each * decay, 0.99) for each in self._max_moms]
        pairs = zip(self._min_moms, self._max_moms, strict=True)
        return [(high - (high - low) * self._height(), 0.99) for low, high in pairs]

    def step(self, batch_iteration: int | None = None) -> None:
        super().step(batch_iteration)
        # DeepSpeed's first update has the lowest momentum, though the cycle starts at the highest.
        is_first = self.cycle_momentum and self.last_batch_iteration < 0
        betas = [(each, 0.99) for each in self._min_moms] if is_first else self.get_mom() or []
        for group, pair in zip(self.optimizer.param_groups, betas, strict=False):
            group["betas"] = pair
