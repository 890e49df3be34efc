"""Times one side's steps of a transformers model in bf16, with fp32 master weights.

The arguments are the side, the model's config, a file for the losses, and batches such as 4x2048.
"""

from __future__ import annotations

import contextlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from frameworks import Plain
from hf_frameworks import HfFsdp2, from_config
from measure import CUDA, DEVICE, peak_mib, reset_peak, settle
from results import figure
from runner import WARM_UP_STEPS
from tables import config_of

_TIMED_STEPS = 5
# At this rate the loss falls smoothly, so the sides' rounding errors do not grow.
_CONFIG = {**config_of(bf16=True), "optimizer": {"type": "AdamW", "params": {"lr": 2e-5}}}


class Side:
    def __init__(self, name: str, shape: dict[str, Any]) -> None:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.model = from_config(shape)
        self.autocasts = name == "plain"
        if name == "zeroshard":
            import zeroshard  # It changes parts of PyTorch, and so the other sides do without it.

            engine = zeroshard.Engine(self.model, _CONFIG)
            self.backward: Any = engine.backward
            self.update: Any = engine.step
            return
        if name == "FSDP2":
            dist.init_process_group("nccl" if CUDA else "gloo")
            HfFsdp2(_CONFIG, trains=True).shard(self.model)
        self.optimizer = Plain(_CONFIG, trains=True).optimizer(self.model)
        self.backward, self.update = torch.Tensor.backward, self._clip_and_update

    def _clip_and_update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), _CONFIG["gradient_clipping"])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self, tokens: Any) -> tuple[float, float, float]:
        """Returns the loss, the host's time for launching both passes, and the step's time."""
        start = settle()
        with torch.autocast(DEVICE, torch.bfloat16) if self.autocasts else contextlib.nullcontext():
            loss = self.model(input_ids=tokens, labels=tokens).loss
        self.backward(loss)
        launched = time.perf_counter()
        self.update()
        end = settle()
        return loss.item(), launched - start, end - start


def _gpu_seconds(side: Side, tokens: Any) -> float:
    """The sum of the durations of a step's kernels and copies."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        side.step(tokens)
    on_gpu = torch.autograd.DeviceType.CUDA
    events = [each for each in profile.events() if each.device_type == on_gpu]
    return float(sum(each.device_time for each in events if not each.is_user_annotation) / 1e6)


def main(name: str, config: str, record: str, *sizes: str) -> None:
    shape = json.loads(Path(config).read_text())
    side, batches, losses = Side(name, shape), {}, []
    for size in sizes:
        rows, length = map(int, size.split("x"))
        tokens = torch.arange(rows * length).view(rows, length).square() % shape["vocab_size"]
        batches[size] = tokens = tokens.to(side.model.device)
        steps = [side.step(tokens) for _ in range(WARM_UP_STEPS)]
        reset_peak()
        steps += [side.step(tokens) for _ in range(_TIMED_STEPS)]
        losses += [loss for loss, _, _ in steps]
        _, host, whole = map(statistics.median, zip(*steps[WARM_UP_STEPS:]))
        figure(
            f"{name}, {size} tokens: {whole * 1e3:.1f} ms a step, the host launches forward and "
            f"backward in {host * 1e3:.1f} ms, peak {peak_mib():.0f} MiB"
        )
    Path(record).write_text(json.dumps(losses))
    # The profiler comes last, because it slows every later launch.
    for size, tokens in batches.items() if CUDA else ():
        figure(
            f"{name}, {size} tokens: the GPU works for {_gpu_seconds(side, tokens) * 1e3:.1f} ms"
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
