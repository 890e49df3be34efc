"""The half of DeepSpeed's engine that trains: accumulation, steps and the schedule."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim

from zeroshard._hosting import HostedOptimizer, Unit
from zeroshard._job import rank, world_size
from zeroshard._job_config import BATCH_KEYS, JobConfig
from zeroshard.deepspeed._setup import missing_name


class _ZeroOptimizer(HostedOptimizer):
    """Stands where DeepSpeed has a wrapper around the optimizer."""

    @property
    def overflow(self) -> bool:
        return self.step_was_skipped

    @property
    def loss_scale(self) -> float:
        """That of the last step."""
        last = self.unit.sharded.last_step if self.unit else None
        return last.loss_scale if last else 1.0

    cur_scale = loss_scale


class _Divisor:
    """A plain `loss.backward()` is divided by the accumulation steps, as `engine.backward` is."""

    def __init__(self, steps: int) -> None:
        self.steps, self.applies = steps, True

    def __call__(self, gradient: Tensor) -> Tensor | None:
        return gradient / self.steps if self.applies and self.steps > 1 else None


class SteppingEngine(nn.Module):  # type: ignore[misc]
    """Calling it calls the model. `backward` and `step` are collective, and the getters are not.

    Attributes:
        module: The model, whose own attributes show through.
        engine: The `zeroshard.Engine` that does the work.
        config: The config, as a dict.
        optimizer: None if the engine only evaluates.
        global_steps: The number of updates so far, including the `skipped_steps`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: optim.Optimizer | None,
        scheduler: Any,
        config: JobConfig,
    ) -> None:
        super().__init__()
        plan = config.plan([*BATCH_KEYS, "sequence_parallel_size"])
        self.module, self.lr_scheduler, self.config = module, scheduler, config.values
        self._settings, self._micro_batch = config, plan.micro_batch or 1
        self._hosted = optimizer and _ZeroOptimizer(optimizer)
        self._unit = Unit(module, [self._hosted] if self._hosted else [], config)
        self.engine, self.basic_optimizer = self._unit.sharded.engine, optimizer
        self.optimizer = self._optimizer_to_show()
        self.device, self.global_rank, self.world_size = self.engine.device(), rank(), world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.dp_world_size = self.engine.mesh().data_size()
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0
        self.training_dataloader: Any = None
        self.inside_no_sync_ctxt = self._step_applied = False
        self._boundary: bool | None = None
        self._passes = 0
        self._divisor = _Divisor(plan.accumulation)
        trained = (each for each in module.parameters() if each.requires_grad and optimizer)
        self._unit.hooks += [each.register_hook(self._divisor) for each in trained]

    def _optimizer_to_show(self) -> Any:
        """DeepSpeed wraps the optimizer only for ZeRO or 16-bit training."""
        is_wrapped = self.zero_optimization() or self.fp16_enabled() or self.bfloat16_enabled()
        if self._hosted is None or is_wrapped:
            return self._hosted
        hosted = weakref.proxy(self._hosted)
        self._hosted.optimizer.state_dict = lambda: hosted.state_dict()
        self._hosted.optimizer.load_state_dict = lambda state: hosted.load_state_dict(state)
        return self._hosted.optimizer

    def __getattr__(self, name: str) -> Any:
        module = self._modules.get("module")
        if module is None or (name != "module" and not hasattr(module, name)):
            raise missing_name(f"the engine's {name}")
        return module if name == "module" else getattr(module, name)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Runs the model."""
        if self.fp16_enabled() and self._settings.get("fp16.auto_cast"):
            half = lambda each: each.half() if each.is_floating_point() else each  # noqa: E731
            inputs, options = torch.utils._pytree.tree_map_only(Tensor, half, (inputs, options))
        return self.module(*inputs, **options)

    def _trainer(self, call: str) -> _ZeroOptimizer:
        assert self._hosted, f"must provide optimizer during init in order to use {call}"
        return self._hosted

    def scale(self, loss: Tensor) -> Tensor:
        """Returns the loss as it is, because every backward pass applies the loss scale itself."""
        self._trainer("scale")
        assert loss.numel() == 1 and loss.requires_grad, "loss must be a scalar tensor with grad_fn"
        return loss

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Accumulates the gradients of the loss over the accumulation steps, and returns that."""
        self._trainer("backward")
        assert loss.numel() == 1 and loss.requires_grad, "loss must be a scalar tensor with grad_fn"
        steps = self._divisor.steps if scale_wrt_gas else 1
        sends = self.is_gradient_accumulation_boundary() and not self.inside_no_sync_ctxt
        self._divisor.applies = False
        self._passes += 1
        try:
            with contextlib.nullcontext() if sends else self._unit.sharded.no_sync():
                (loss / steps).backward(retain_graph=retain_graph)
        finally:
            self._divisor.applies = True
        return loss / steps

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. At an accumulation boundary, updates the weights and the schedule."""
        assert not self.inside_no_sync_ctxt, (
            "It is illegal to call Engine.step() inside no_sync context manager"
        )
        optimizer, is_managed = self._trainer("step"), self.managed_gradient_accumulation()
        updates = not is_managed or self.is_gradient_accumulation_boundary()
        self._step_applied = False
        self.micro_steps += 1
        if not updates:
            return
        optimizer.step()
        self.zero_grad()
        self._step_applied = not optimizer.step_was_skipped
        self.global_steps += 1
        self.skipped_steps += optimizer.step_was_skipped
        passes, self._passes = self._divisor.steps if is_managed else self._passes, 0
        self.global_samples += passes * self._micro_batch * self.dp_world_size
        if self._step_applied and self.lr_scheduler is not None:
            self.lr_scheduler.step(**lr_kwargs or {})

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """In this block, a backward pass sends no gradients. It needs stage 0 or 1."""
        assert self.zero_optimization_stage() < 2, (
            "no_sync context manager is incompatible with gradient partitioning logic of ZeRO "
            f"stage {self.zero_optimization_stage()}"
        )
        assert not self.inside_no_sync_ctxt, "no_sync context manager reentry is unsupported"
        self.inside_no_sync_ctxt = True
        try:
            with self._unit.sharded.no_sync():
                yield
        finally:
            self.inside_no_sync_ctxt = False

    def is_gradient_accumulation_boundary(self) -> bool:
        """Returns whether the next `step` updates the weights. False if the script accumulates."""
        counted = (self.micro_steps + 1) % self._divisor.steps == 0
        is_managed = self.managed_gradient_accumulation()
        return is_managed and (counted if self._boundary is None else self._boundary)

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on, the script says which steps update the weights."""
        assert self.managed_gradient_accumulation(), (
            "set_gradient_accumulation_boundary() is not supported with "
            "managed_gradient_accumulation=False"
        )
        self._boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of accumulation steps."""
        steps, rest = divmod(train_batch_size, self._micro_batch * self.dp_world_size)
        if rest or steps < 1:
            raise ValueError(
                "the batch size must be a multiple of the ranks' micro-batches together"
            )
        self._divisor.steps = steps

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Changes the micro-batch size, and keeps the number of accumulation steps."""
        self._micro_batch = micro_batch_size

    def destroy(self) -> None:
        """Not collective. Frees the gradients and the optimizer state, and releases the model."""
        self._unit.close()

    def empty_partition_cache(self) -> None:
        """Gives unused GPU memory back. Gathered weights are freed after each use anyway."""
        torch.cuda.empty_cache()

    def was_step_applied(self) -> bool:
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        last = self._unit.sharded.last_step
        return last.gradient_norm if last else None

    def _of_groups(self, key: str) -> list[Any]:
        return [group.get(key, 0.0) for group in self._hosted.param_groups] if self._hosted else []

    def get_lr(self) -> list[float]:
        return self._of_groups("lr")

    def get_mom(self) -> list[Any]:
        return self._of_groups("betas" if any(self._of_groups("betas")) else "momentum")

    def managed_gradient_accumulation(self) -> bool:
        return bool(self._settings.get("managed_gradient_accumulation", True))

    def gradient_accumulation_steps(self) -> int:
        return self._divisor.steps

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def train_batch_size(self) -> int:
        return self._micro_batch * self._divisor.steps * self.dp_world_size

    def gradient_clipping(self) -> float:
        return float(self._settings.get("gradient_clipping"))

    def steps_per_print(self) -> float | None:
        return self._settings.get("steps_per_print")  # type: ignore[no-any-return]

    def zero_optimization_stage(self) -> int:
        return int(self._settings.get("zero_optimization.stage"))

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def fp16_enabled(self) -> bool:
        return bool(self._settings.get("fp16.enabled"))

    def bfloat16_enabled(self) -> bool:
        return bool(self._settings.get("bf16.enabled", self._settings.get("bfloat16.enabled")))
