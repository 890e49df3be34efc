"""Saves a tiny version of transformers' architectures, beside the stock `save_pretrained`."""

import shutil

import folders
import pytest
import tiny
import torch
import transformers

import zeroshard as zs

SAMPLE = ["deepseek_v3", "gpt_oss", "jamba", "llava", "qwen3_vl_moe", "t5", "vit", "whisper"]


def save_stock(folder, name):
    """Returns the model's class."""
    model = tiny.build(name)
    model.save_pretrained(folder / "start")
    twin, report = type(model).from_pretrained(
        folder / "start", dtype=torch.bfloat16, output_loading_info=True
    )
    twin.save_pretrained(folder / "stock")
    torch.save({key: twin.state_dict()[key] for key in report["missing_keys"]}, folder / "drawn.pt")
    return type(model).__name__


def save_sharded(folder, kind):
    with zs.ZeroInit():
        model = getattr(transformers, kind).from_pretrained(folder / "start", dtype=torch.bfloat16)
    model.load_state_dict(torch.load(folder / "drawn.pt"), strict=False)
    model.save_pretrained(folder / "live")
    zs.save_checkpoint(model, folder / "run")
    if zs.rank() == 0:
        folders.assert_same(folder / "live", folder / "stock")
        zs.consolidate(folder / "run", folder / "later")
        folders.assert_same(folder / "later", folder / "stock")


def try_each(save, folder, arguments):
    """Returns the results and the errors, by architecture."""
    transformers.logging.set_verbosity_error()
    results, errors = {}, {}
    for name, argument in arguments.items():
        try:
            results[name] = save(folder / name, argument)
        except Exception as error:
            errors[name] = repr(error)[:400]
    return results, errors


def sweep(ranks, folder, names):
    """Returns the errors of transformers alone, and those with zeroshard."""
    variables = {"HF_HUB_OFFLINE": 1, "ZEROSHARD_TIMEOUT": 120}
    kinds, unbuilt = ranks(1, try_each, save_stock, folder, {n: n for n in names}, **variables)
    _, faults = ranks(2, try_each, save_sharded, folder, kinds, **variables)
    return unbuilt, faults


def test_a_sample_of_architectures_gives_the_stock_folders(ranks, tmp_path):
    assert sweep(ranks, tmp_path, SAMPLE) == ({}, {})


@pytest.mark.full
def test_no_architecture_differs(ranks, tmp_path):
    unbuilt, faults = {}, {}
    for first in range(0, len(tiny.ARCHITECTURES), 50):
        found = sweep(ranks, tmp_path / "models", tiny.ARCHITECTURES[first : first + 50])
        unbuilt, faults = unbuilt | found[0], faults | found[1]
        shutil.rmtree(tmp_path / "models")
    print(
        f"Of {len(tiny.ARCHITECTURES)}, transformers could not make these {len(unbuilt)}: {unbuilt}"
    )
    assert faults == {}
    assert len(unbuilt) < 0.15 * len(tiny.ARCHITECTURES)
