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
from conftest import SIMULATED

import zeroshard as zs

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = sorted(set(ROOT.glob("docs/*.md")) - {TUTORIAL})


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


def run_the_readme(folder):
    os.chdir(folder)
    (example,) = blocks(ROOT / "README.md", "python")
    exec(example, names := {})
    model, matrix = names["model"], "model.layers.7.mlp.up_proj.weight"
    assert zs.device().type == ("cuda" if SIMULATED else "cpu") and model.dtype == torch.bfloat16
    assert all("sharded" in repr(each) for each in model.parameters() if each.dim() == 2)
    masters = names["optimizer"].engine.state_dict(device="cpu", rank0_only=True)
    if zs.rank() == 0:
        start = transformers.AutoModelForCausalLM.from_pretrained(names["name"])
        assert (masters[matrix] != start.get_parameter(matrix)).float().mean() > 0.9
        chat = transformers.pipeline("text-generation", "tuned", device="cpu")
        assert torch.equal(chat.model.get_parameter(matrix), masters[matrix].bfloat16())
        question = [{"role": "user", "content": "What is the capital of France?"}]
        answer = chat(question, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]
        assert "Paris" in answer["content"]


@pytest.mark.gpu
def test_the_readmes_example_fine_tunes_a_real_model(ranks, tmp_path):
    ranks(2, run_the_readme, tmp_path, seconds=1200)


@pytest.mark.full
def test_the_tutorial_ships_a_model_that_has_learned_its_name(tmp_path):
    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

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
