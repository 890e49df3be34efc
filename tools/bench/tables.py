"""What the comparisons are made of."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from runner import Json, Side, loss_gap


@dataclass
class Table:
    title: str
    sides: list[Side]
    note: str = ""
    charted: bool = False


def config_of(stage: int = 3, bf16: bool = False, **zero: object) -> Json:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage, **zero},
    }


def side_of(side: str, task: Json, name: str = "", **changes: object) -> Side:
    return Side(name or side, {"side": side, "config": config_of(), **task, **changes})


def steps_of(model: Path, batch: int, length: int, steps: int) -> Json:
    return {"work": "step", "model": model, "batch": batch, "length": length, "steps": steps}


def agreement(sides: list[Side], in_bf16: bool = False) -> str:
    return f"The losses agree within {loss_gap(sides, in_bf16):.0e} of their value."
