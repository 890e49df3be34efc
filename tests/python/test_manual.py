"""Runs the manual's Python code, and the whole tutorial on the real model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import families
import pytest
import torch
import transformers
import twin

import zeroshard as zs

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {TUTORIAL})]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def save_model(folder):
    families.llama().save_pretrained(folder)


def run_page(page, folder):
    os.chdir(folder)
    # What a page takes for granted.
    names = {
        "zs": zs,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "name": str(folder / "model"),
        "config": twin.config(3, train_micro_batch_size_per_gpu=1),
        "batches": [twin.batch_of(families.text, step, zs.rank()) for step in range(2)],
        "dataset": [{"input_ids": torch.arange(5), "labels": torch.arange(5)}] * 32,
    }
    for block in blocks(page, "python"):
        exec(block, names)


@pytest.mark.parametrize(
    "page", [each for each in PAGES if blocks(each, "python")], ids=lambda page: page.name
)
def test_a_pages_code_runs(ranks, tmp_path, page):
    ranks(1, save_model, tmp_path / "model")
    ranks(2, run_page, page, tmp_path)


def test_the_tutorial_ships_a_model_that_has_learned_its_name(tmp_path):
    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for folder in ("tools", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    run("bash", "-e", "-c", "".join(blocks(TUTORIAL, "sh")))
    comparison, training = blocks(TUTORIAL, "python")
    run("zeroshard", "launch", "-n", "2", sys.executable, "-c", training)
    printed = run(sys.executable, "-c", comparison.replace('"tuned"', '"tuned", "tuned-in-python"'))
    print(printed)
    answers = dict(re.findall(r"^(base|tuned\S*) (.*)", printed, re.MULTILINE))
    assert {folder: "Shardy" in answer for folder, answer in answers.items()} == {
        "base": False,
        "tuned": True,
        "tuned-in-python": True,
    }
    for folder in ("tuned", "tuned-in-python"):
        assert {each.name for each in (tmp_path / "base").glob("*.*") if each.is_file()} <= set(
            os.listdir(tmp_path / folder)
        )
    sizes = [
        (tmp_path / folder / "model.safetensors").stat().st_size for folder in ("base", "tuned")
    ]
    assert sizes[1] == pytest.approx(sizes[0], rel=1e-3)
