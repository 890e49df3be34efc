"""Times building, loading and QLoRA for transformers' models in bf16.

The arguments are the config to load, the config to build and tune, and the tokens of a QLoRA step.
"""

from __future__ import annotations

import gc
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from hf_frameworks import Zeroshard, from_config
from measure import DEVICE, peak_mib, reset_peak, settle
from results import figure, run_checks
from runner import WARM_UP_STEPS
from shapes import shrunk
from tables import config_of

import zeroshard as zs

_CONFIG = config_of(bf16=True)
_OURS = Zeroshard(_CONFIG, trains=False)


def _timed(name: str, work: Callable[[], Any]) -> Any:
    gc.collect()  # An earlier model must not count toward the peak.
    torch.cuda.empty_cache()
    reset_peak()
    before, start = peak_mib(), settle()
    result = work()
    figure(f"{name}: {settle() - start:.3g} s, peak {peak_mib() - before:.0f} MiB above the start")
    return result


def init(shape: dict[str, Any]) -> str:
    _OURS.initialize(shrunk(shape))  # This starts CUDA, and imports the model's code.
    model = _timed("Llama 8B's init in Python", lambda: _OURS.initialize(shape))
    spread = zs.local_shard(model.lm_head.weight).float().std().item()
    wanted = model.config.initializer_range
    assert abs(spread / wanted - 1) < 0.05, f"the head's deviation is {spread}, and not {wanted}"
    return f"the head's deviation is {spread:.4f}"


def load(shape: dict[str, Any]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(DEVICE):
            from_config(shape).bfloat16().save_pretrained(folder)

        def load_ours() -> Any:
            model = _OURS.load(shape, Path(folder))
            zs.shard(model)
            return model

        def load_plain() -> Any:
            return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE)

        ours = _timed("loading Llama 1B from the page cache", load_ours).state_dict()
        plain = _timed("the same with transformers alone", load_plain).state_dict()
        for name, weight in plain.items():
            assert torch.equal(ours[name].to(DEVICE), weight), f"{name} differs"
    return f"{len(plain)} weights equal those of transformers alone"


def qlora(shape: dict[str, Any], length: int) -> str:
    config = {**_CONFIG, "zeroshard": {"quantize_frozen": "nf4"}}

    def build() -> tuple[Any, zs.Engine]:
        with zs.ZeroInit(config):
            model = from_config(shape)
        zs.add_lora(model, 8)
        return model, zs.Engine(model, config)

    model, engine = _timed("building Llama 8B in NF4", build)
    tokens = (torch.arange(length).square() % shape["vocab_size"]).view(1, -1).to(zs.device())
    losses, seconds = [], []
    for _ in range(WARM_UP_STEPS + 3):
        start = settle()
        engine.backward(model(input_ids=tokens, labels=tokens).loss)
        losses.append(engine.step().loss)
        seconds.append(settle() - start)
    step = statistics.median(seconds[WARM_UP_STEPS:])
    figure(
        f"QLoRA of Llama 8B, {length} tokens: {step * 1e3:.0f} ms a step, peak {peak_mib():.0f} MiB"
    )
    assert losses[-1] < losses[0], f"the losses on one batch are {losses}"
    return f"the loss on one batch falls from {losses[0]:.3f} to {losses[-1]:.3f}"


if __name__ == "__main__":
    small, large = (json.loads(Path(path).read_text()) for path in sys.argv[1:3])
    checks = {
        "init": lambda: init(large),
        "loading": lambda: load(small),
        "QLoRA": lambda: qlora(large, int(sys.argv[3])),
    }
    run_checks(checks, list(checks))
