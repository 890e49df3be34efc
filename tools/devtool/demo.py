"""What `tools/dev demo` shows."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

from . import build
from .process import BUILD, announce, run

_MODEL = ("--model", "llama-tiny", "--seq-len", "64", "--batch-size", "12")
_SCHEDULE = ("--lr", "0.004", "--schedule", "linear", "--warmup-steps", "30")


def _write_corpus(path: Path) -> None:
    """The prose of Python's language reference, which every Python has for its `help` function."""
    paragraphs = (each for topic in sorted(topics) for each in topics[topic].split("\n\n"))
    prose = (
        " ".join(each.split())
        for each in paragraphs
        if re.fullmatch(r"[A-Z].{80,}\.", each, re.DOTALL)
    )
    # Several topics repeat a paragraph, which must not be both trained on and held out.
    path.write_text("\n".join(dict.fromkeys(prose)), encoding="ascii", errors="ignore")


def demo(_: argparse.Namespace, extra: list[str]) -> None:
    """Build a share of Llama 405B, train a small model on 2 ranks, and resume it on 3."""
    made = build.native_build().make("zeroshard_cli")
    program, folder = made.program("zeroshard"), BUILD / "demo"
    # Only what an earlier demo wrote is in there.
    run("cmake", "-E", "rm", "-rf", folder, env=made.env)
    folder.mkdir(parents=True)
    _write_corpus(folder / "corpus.txt")

    announce("Building Llama 405B, as rank 0 of 512")
    run(
        program,
        "init",
        "--model",
        "llama-405b",
        "--precision",
        "bf16",
        "-n",
        "512",
        "--rehearse",
        "0",
    )

    data = (
        ()
        if any(word.startswith("--data") for word in extra)
        else ("--data", folder / "corpus.txt")
    )
    training = ("train", *_MODEL, *_SCHEDULE, *data, "--out", folder / "run", *extra)
    announce("Training a small Llama at stage 3 on 2 ranks")
    run(program, *training, "-n", "2", "--steps", "600", cwd=None)
    announce("Resuming its checkpoint on 3 ranks")
    run(program, *training, "-n", "3", "--steps", "630", "--resume", cwd=None)
    announce("A sample from the Hugging Face folder build/demo/model")
    run(program, "consolidate", folder / "run", folder / "model")
    sampling = ("--top-k", "3", "--temperature", "0.6", "--max-new-tokens", "60")
    run(
        program,
        "generate",
        "--model",
        folder / "model",
        "--prompt",
        "The ",
        "--prompt",
        "If ",
        *sampling,
    )
