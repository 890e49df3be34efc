"""Saves a tiny version of transformers' architectures, beside the stock `save_pretrained`."""

import collections

import folders
import pytest
import tiny
import torch
import transformers

import zeroshard as zs

SAMPLE = ["deepseek_v3", "gpt_oss", "jamba", "llava", "qwen3_vl_moe", "t5", "vit", "whisper"]


def save_stock(folder, name):
    """Returns the model's class, or None if transformers itself cannot save and load it."""
    transformers.logging.set_verbosity_error()
    try:
        model = tiny.build(name)
        model.save_pretrained(folder / "start")
        twin, report = type(model).from_pretrained(
            folder / "start", dtype=torch.bfloat16, output_loading_info=True
        )
        twin.save_pretrained(folder / "stock")
    except Exception:
        return None
    drawn = {key: twin.state_dict()[key] for key in report["missing_keys"]}
    torch.save(drawn, folder / "drawn.pt")
    return type(model).__name__


def save_sharded(folder, kind):
    transformers.logging.set_verbosity_error()
    with zs.ZeroInit():
        model = getattr(transformers, kind).from_pretrained(folder / "start", dtype=torch.bfloat16)
    model.load_state_dict(torch.load(folder / "drawn.pt"), strict=False)
    model.save_pretrained(folder / "live")
    zs.save_checkpoint(model, folder / "run")
    if zs.rank() > 0:
        return None
    folders.assert_same(folder / "live", folder / "stock")
    try:
        zs.consolidate(folder / "run", folder / "later")
    except zs.Error as error:
        assert "zeroshard.hf.save_pretrained" in str(error)
        return "needs Python"
    folders.assert_same(folder / "later", folder / "stock")
    return "same"


def outcome(ranks, folder, name):
    kind = ranks(1, save_stock, folder, name, HF_HUB_OFFLINE=1, ZEROSHARD_DEVICE="cpu")
    return ranks(2, save_sharded, folder, kind, HF_HUB_OFFLINE=1) if kind else "not built"


@pytest.mark.parametrize("name", SAMPLE)
def test_the_folder_is_the_stock_one(ranks, tmp_path, name):
    assert outcome(ranks, tmp_path, name) == "same"


@pytest.mark.full
def test_no_architecture_differs(ranks, tmp_path):
    names = collections.defaultdict(list)
    for name in tiny.ARCHITECTURES:
        try:
            names[outcome(ranks, tmp_path / name, name)].append(name)
        except AssertionError:
            names["failed"].append(name)
    print({key: len(each) for key, each in names.items()})
    print({key: each for key, each in names.items() if key != "same"})
    assert names["failed"] == []
    assert len(names["same"]) > 0.85 * len(tiny.ARCHITECTURES)
