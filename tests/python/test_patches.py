"""What happens when a library changes a function that zeroshard replaces."""

import re
from pathlib import Path

import families
import pytest
import transformers as hf
from transformers import core_model_loading

import zeroshard as zs
import zeroshard.hf

LIBRARY = f"transformers {hf.__version__}"


def open_a_scope_after(change):
    if change == "renamed":
        del hf.PreTrainedModel._finalize_model_loading
    else:
        core_model_loading.spawn_materialize = lambda pool, source: None
    named = "_finalize_model_loading" if change == "renamed" else "spawn_materialize"
    for _ in range(2):
        with pytest.raises(zs.Error, match=f"{LIBRARY}.*{named}"), zs.ZeroInit():
            pass


@pytest.mark.parametrize("change", ["renamed", "other arguments"])
def test_a_changed_target_is_an_error_that_names_the_release(ranks, change):
    ranks(1, open_a_scope_after, change)


def load_with_a_new_keyword(folder):
    original, seen = core_model_loading.spawn_materialize, []

    def newer(thread_pool, tensor, device=None, dtype=None, novelty=None, **others):
        seen.append(novelty)
        return original(thread_pool, tensor, device, dtype, **others)

    core_model_loading.spawn_materialize = newer
    families.llama().save_pretrained(folder)
    with zs.ZeroInit():
        patched = core_model_loading.spawn_materialize
        core_model_loading.spawn_materialize = lambda *a, **k: patched(*a, novelty=7, **k)
        model = hf.LlamaForCausalLM.from_pretrained(folder)
    assert set(seen) == {7} and all(map(zs.info, model.parameters()))


def test_a_new_keyword_is_passed_on(ranks, tmp_path):
    ranks(1, load_with_a_new_keyword, tmp_path)


def make_a_changed_trainer():
    del hf.Trainer._load_best_model
    with pytest.raises(zs.Error, match=f"{LIBRARY}.*_load_best_model"):
        zeroshard.hf.Trainer(families.llama())


def test_the_trainer_checks_what_it_replaces(ranks):
    ranks(1, make_a_changed_trainer)


def test_the_manual_lists_every_patch():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    sources = "".join(
        each.read_text() for each in Path(zs.__file__).resolve().parent.glob("**/*.py")
    )
    names = re.findall(
        r'(?:Patch\(|require\(| method\((?="))\s*[^"\n]*"(\w+)"', sources, re.MULTILINE
    )
    names += re.findall(r'_replace\("(\w+)"', sources)
    names = [name for name in names if name != "self"]
    assert len(names) > 60
    assert [name for name in names if not re.search(rf"\b{name}`", manual)] == []
