"""The comparisons with transformers' own sharding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from expert_works import experts_folder
from runner import FAST_MALLOC, LEAN_MALLOC, WARM_UP_STEPS, Json, Runner, Side
from tables import Table, agreement, config_of, side_of


def _sides(task: Json) -> list[Side]:
    task = {"script": "sharded_transformers.py", **task}
    return [side_of("Python", task, "zeroshard"), side_of("transformers", task)]


def pretrained(runner: Runner) -> Iterator[Table]:
    folders = {"Llama 88M": runner.folder("Llama 88M"), "Qwen3-MoE 160M": experts_folder(runner)}
    for (name, folder), cache in itertools.product(folders.items(), ("warm", "cold")):
        task = {"work": "load", "model": folder, "cache": cache, "warm_mib": 1000}
        ours, theirs = _sides({**task, "steps": WARM_UP_STEPS + 7})
        ours.seconds, theirs.seconds = runner.take_turns(ours, LEAN_MALLOC)
        yield Table(f"from_pretrained of {name}, with a {cache} page cache", [ours, theirs])


def long_sequences(runner: Runner) -> Iterator[Table]:
    length = 64 if runner.options.small else 4096
    task = {"work": "step", "model": runner.folder("Llama 88M"), "length": length}
    whole, theirs = _sides({**task, "warm_up": 1, "steps": 2})
    whole.name = "zeroshard with whole logits"
    config = {**config_of(), "zeroshard": {"tiled_loss": True}}
    tiled = Side("zeroshard", {**whole.task, "config": config})
    sides = runner.time([tiled, whole, theirs], FAST_MALLOC)
    runner.weigh(sides)
    yield Table(
        f"Step with a tiled loss, Llama 88M, {length} tokens a rank",
        sides,
        agreement(sides),
        charted=True,
    )
    sides = runner.time(_sides({**task, "length": 128, "steps": WARM_UP_STEPS + 6}), FAST_MALLOC)
    yield Table("Step of Llama 88M, 128 tokens a rank", sides, agreement(sides))


TRANSFORMERS_WORKS = (pretrained, long_sequences)
