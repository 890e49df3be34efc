"""Checks that a resumed run draws the dropout of a run that never stopped.

Run it with `FOLDER save`, and then with `FOLDER resume`. That takes two processes, because PyTorch
holds back a GPU's seed until a process first uses CUDA, and could then overwrite the loaded state.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch
from results import compare_losses, run_checks
from torch import nn
from twin import CONFIG, loss_of, stack

import zeroshard as zs

_SAVED_STEPS = 2
_STEPS = 6


def _train(folder: Path, resumes: bool) -> list[float]:
    """Returns the losses of the steps after the checkpoint."""
    torch.manual_seed(0)
    with zs.ZeroInit(CONFIG):
        model = stack(nn.Dropout(0.5))
    with zs.Engine(model, CONFIG) as engine:

        def train_until(last: int) -> list[float]:
            losses = []
            for step in range(engine.steps(), last):
                engine.backward(loss_of(model, step, 0))
                losses.append(engine.step().loss)
            return losses

        if resumes:
            engine.load_checkpoint(folder)
        else:
            train_until(_SAVED_STEPS)
            engine.save_checkpoint(folder)
        return train_until(_STEPS)


def main(folder: Path, part: str) -> None:
    record = folder.with_suffix(".json")

    def resume() -> str:
        return compare_losses(_train(folder, resumes=True), json.loads(record.read_text()), 1e-4)

    if part == "save":
        record.write_text(json.dumps(_train(folder, resumes=False)))
    else:
        run_checks({"resuming with dropout": resume}, ["resuming with dropout"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
