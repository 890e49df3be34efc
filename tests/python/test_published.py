"""Folders in FP8, MXFP4 and NVFP4."""

import functools
import json

import folders
import mixtures
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import zeroshard as zs
import zeroshard.hf

load = hf.AutoModelForCausalLM.from_pretrained
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 32]}
# The family, how it is encoded, its settings, and the stock way to decode it, if that is right.
FORMATS = {
    "fp8": (
        "qwen3_moe", functools.partial(mixtures.fp8, block=(8, 32)), FP8, hf.FineGrainedFP8Config,
    ),
    "ue8m0": (
        "deepseek_v3", functools.partial(mixtures.fp8, block=(8, 32), scales=torch.uint8),
        FP8 | {"scale_fmt": "ue8m0"}, hf.FineGrainedFP8Config,
    ),
    "partial blocks": (
        "deepseek_v3", functools.partial(mixtures.fp8, block=(24, 48)),
        FP8 | {"weight_block_size": [24, 48]}, None,
    ),
    "mxfp4": ("gpt_oss", mixtures.mxfp4, {"quant_method": "mxfp4"}, hf.Mxfp4Config),
    "nvfp4": ("mixtral", mixtures.nvfp4, {"quant_method": "modelopt"}, None),
}  # fmt: skip


def assert_same_weights(model, expected):
    for name, parameter in expected.named_parameters():
        assert torch.equal(model.get_parameter(name).cpu(), parameter), name


def load_in_every_way(name, folder):
    family, encode, settings, stock = FORMATS[name]
    folders.first_rank(lambda: mixtures.publish(family, folder, encode, settings))
    for dtype in (torch.float32, torch.bfloat16):
        expected = load(folder / "values", dtype=dtype)
        options = {"quantization_config": stock(dequantize=True)} if stock else {}
        if stock and zs.device().type == "cpu":
            assert_same_weights(load(folder / "codes", dtype=dtype, **options), expected)
        with zs.ZeroInit():
            model = load(folder / "codes", dtype=dtype, **options)
        assert_same_weights(model, expected)
    zeroshard.hf.save_pretrained(model, folder / "saved")
    assert "quantization_config" not in json.loads((folder / "saved/config.json").read_text())
    assert_same_weights(load(folder / "saved", dtype=dtype), expected)

    with zs.ZeroInit({"zeroshard": {"quantize_frozen": "stored"}}):
        kept = load(folder / "codes", dtype=dtype).requires_grad_(False)
    zs.shard(kept)
    assert_same_weights(kept, expected)
    stack = zs.info(kept.model.layers[1].mlp.experts.gate_up_proj)
    assert stack.bytes <= stack.numel * (0.75 if "fp4" in name else 1.25)

    expected = load(folder / "values")
    with zs.ZeroInit():
        empty = hf.AutoModelForCausalLM.from_config(mixtures.config(family))
    zs.load_weights(empty, folder / "codes")
    assert_same_weights(empty, expected)
    folders.first_rank(lambda: zs.consolidate(folder / "codes", folder / "whole"))
    assert "quantization_config" not in json.loads((folder / "whole/config.json").read_text())
    assert_same_weights(load(folder / "whole"), expected)


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.gpu] * ("fp" in each)) for each in FORMATS]
)
def test_codes_load_as_their_values_and_can_stay_codes(ranks, tmp_path, name):
    ranks(3, load_in_every_way, name, tmp_path)


def load_damaged(folder):
    mixtures.publish("qwen3_moe", folder, FORMATS["fp8"][1], FP8)
    tensors = {}
    for file in (folder / "codes").glob("model*"):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    name = "model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"
    scales = tensors.pop(name)
    for changed in ({}, {name: scales.T.contiguous()}, {name: scales[:1, :1].contiguous()}):
        save_file(tensors | changed, folder / "codes/model.safetensors", {"format": "pt"})
        with pytest.raises(zs.Error, match=name), zs.ZeroInit():
            load(folder / "codes")


def test_missing_or_misshapen_scales_are_named(ranks, tmp_path):
    ranks(1, load_damaged, tmp_path)
