"""Loads, tunes and saves a tiny Llama, beside transformers alone. The argument is a new folder."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from results import compare_losses, run_checks
from shapes import llama

import zeroshard as zs
import zeroshard.hf

_TOKENS = torch.arange(64).view(4, 16).square() % 251


def _load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_cache=False)


def _largest_gap(model: Any, other: Any) -> float:
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys(), "the weights have other names"
    gaps = [(ours[name].cpu() - theirs[name].cpu()).abs().max() for name in ours]
    return float(torch.stack(gaps).max())


def _loss(model: Any) -> float:
    return float(model.cpu()(input_ids=_TOKENS, labels=_TOKENS).loss.detach())


class Tuning:
    """Each check goes on from the one before it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.start = folder, folder / "start"
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**llama(2, 256, 96, 4, 256))
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.start)
        self.twin = _load(self.start)

    def load(self) -> str:
        with zs.ZeroInit():
            self.model = _load(self.start)
        assert all(zs.info(each) for each in self.model.parameters()), "a weight is not sharded"
        assert _largest_gap(self.model, self.twin) == 0, "the weights differ"
        return f"transformers {transformers.__version__} loads the same weights"

    def _losses(self, kind: Any, model: Any) -> list[float]:
        arguments = transformers.TrainingArguments(
            str(self.folder / "run"),
            bf16=True,
            max_steps=6,
            learning_rate=1e-3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            logging_steps=1,
            disable_tqdm=True,
            use_cpu=zs.device().type == "cpu",
        )
        samples = [{"input_ids": row, "labels": row} for row in _TOKENS]
        trainer = kind(model, arguments, train_dataset=samples)
        trainer.train()
        self.trainer = trainer  # Its engine has the master weights, which are saved later.
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    def train(self) -> str:
        expected = self._losses(transformers.Trainer, self.twin)
        return compare_losses(self._losses(zeroshard.hf.Trainer, self.model), expected)

    def save(self) -> str:
        zeroshard.hf.save_pretrained(self.model, self.folder / "saved", dtype=torch.float32)
        before, saved = _loss(_load(self.start)), _loss(_load(self.folder / "saved"))
        return compare_losses([before, saved], [before, _loss(self.twin)])


if __name__ == "__main__":
    tuning = Tuning(Path(sys.argv[1]))
    checks = {
        "from_pretrained in a scope": tuning.load,
        "the Trainer in bf16": tuning.train,
        "save_pretrained": tuning.save,
    }
    run_checks(checks, list(checks))
