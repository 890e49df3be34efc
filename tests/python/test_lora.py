"""LoRA and quantization, beside PEFT and bitsandbytes."""

import json

import bitsandbytes as bnb
import families
import peft
import pytest
import torch
import transformers as hf
import twin

import zeroshard as zs
import zeroshard.hf

MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**families.DECODER)),
    "gpt2": lambda: hf.GPT2LMHeadModel(families.gpt2_config()),
}
WIDE_MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**{**families.DECODER, "hidden_size": 64, "intermediate_size": 333})
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=128, n_layer=1, n_head=2, vocab_size=53)
    ),
}
load = hf.AutoModelForCausalLM.from_pretrained


def logits_of(model):
    return model.eval()(**twin.batch_of(families.text, 9, 0)).logits.detach()


def write_adapters(folder, name):
    model = MODELS[name]()
    model.save_pretrained(folder / "base")
    more = (
        {
            "modules_to_save": ["lm_head"],
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"1.mlp.up_proj": 9},
        }
        if name == "llama"
        else {"use_rslora": True}
    )
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False, **more
    )
    peft.get_peft_model(model, config).save_pretrained(folder / "theirs")


def train_beside_peft(folder, place):
    config = twin.config(3)
    config["zero_optimization"]["offload_param"] = {"device": place, "nvme_path": str(folder)}
    with zs.ZeroInit(config):
        model = load(folder / "base")
    zs.load_lora(model, folder / "theirs")
    theirs = peft.PeftModel.from_pretrained(
        load(folder / "base"), folder / "theirs", is_trainable=True, torch_device="cpu"
    )
    theirs.to(zs.device())
    torch.testing.assert_close(logits_of(model), logits_of(theirs), atol=1e-5, rtol=0)
    trained = [each for each in theirs.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=twin.RATE, momentum=0.9)
    with zs.Engine(model, config) as engine:
        for step in range(5):
            engine.backward(model(**twin.batch_of(families.text, step, zs.rank())).loss)
            loss = (
                sum(theirs(**twin.batch_of(families.text, step, rank)).loss for rank in range(3))
                / 3
            )
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=False)
            optimizer.step()
            optimizer.zero_grad()
            assert engine.step().loss == pytest.approx(loss.item(), abs=1e-5)
        saved = engine.save_checkpoint(folder / "run")
        assert not any(
            "embed" in name or "wte" in name for name in zs.inspect_checkpoint(saved)["tensors"]
        )
        zeroshard.hf.save_pretrained(model, folder / "ours")
        zeroshard.hf.save_pretrained(model, folder / "merged", merge=True)
    assert json.loads((folder / "ours/adapter_config.json").read_text())[
        "base_model_name_or_path"
    ] == str(folder / "base")
    ours = peft.PeftModel.from_pretrained(
        load(folder / "base"), folder / "ours", torch_device="cpu"
    )
    for result in (model, ours.to(zs.device()), load(folder / "merged").to(zs.device())):
        torch.testing.assert_close(logits_of(result), logits_of(theirs), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "place"), [pytest.param("llama", "nvme", marks=pytest.mark.gpu), ("gpt2", "none")]
)
def test_pefts_adapters_load_train_alike_and_go_back(ranks, tmp_path, name, place):
    ranks(1, write_adapters, tmp_path, name)
    ranks(3, train_beside_peft, tmp_path, place)


def add_adapters(folder):
    with zs.ZeroInit():
        model = load(folder / "base")
    before = logits_of(model)
    zs.add_lora(model, 2, dropout=0.5, targets="q_proj")
    assert [name for name, each in model.named_parameters() if each.requires_grad][:2] == [
        f"model.layers.0.self_attn.q_proj.lora_{side}.weight" for side in "AB"
    ]
    assert torch.equal(logits_of(model), before)
    layer = model.model.layers[0].self_attn.q_proj
    torch.nn.init.ones_(layer.lora_B.weight)
    x = torch.ones(9, 20)
    assert torch.equal(layer.eval()(x), layer(x)) and not torch.equal(layer.train()(x), layer(x))
    config = json.loads((folder / "theirs/adapter_config.json").read_text())
    (folder / f"{zs.rank()}").mkdir()
    (folder / f"{zs.rank()}/adapter_config.json").write_text(
        json.dumps({**config, "use_dora": True})
    )
    (folder / f"{zs.rank()}/adapter_model.safetensors").symlink_to(
        folder / "theirs/adapter_model.safetensors"
    )
    with pytest.raises(zs.Error, match="use_dora"):
        zs.load_lora(model, folder / f"{zs.rank()}")


def test_new_adapters_change_nothing_and_drop_out_only_in_training(ranks, tmp_path):
    ranks(1, write_adapters, tmp_path, "llama")
    ranks(2, add_adapters, tmp_path)


def quantize_with_bitsandbytes(folder, name, options):
    WIDE_MODELS[name]().save_pretrained(folder / "plain")
    model = load(
        folder / "plain", quantization_config=hf.BitsAndBytesConfig(**options), device_map="cpu"
    )
    model.save_pretrained(folder / "quantized")
    expected = {}
    for layer, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            values = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            values = module.weight.data / 127 * module.weight.SCB[:, None]
        else:
            continue
        expected[f"{layer}.weight"] = values.t() if name == "gpt2" else values
    torch.save(expected, folder / "expected.pt")


def compare_values(folder, source, kind):
    with zs.ZeroInit({"zeroshard": {"quantize_frozen": kind}}):
        model = load(folder / source)
    zs.add_lora(model)
    zs.shard(model)
    expected = torch.load(folder / "expected.pt")
    quantized = {
        name
        for name, each in model.named_parameters()
        if zs.info(each).bytes < 4 * zs.info(each).numel
    }
    assert zs.rank() > 0 or quantized == set(expected)
    for name, values in expected.items():
        assert torch.equal(model.get_parameter(name).detach().clone(), values), name


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize("name", WIDE_MODELS)
def test_nf4_values_are_those_of_bitsandbytes(ranks, tmp_path, name):
    ranks(1, quantize_with_bitsandbytes, tmp_path, name, NF4)
    for count in (1, 3):
        ranks(count, compare_values, tmp_path, "plain", "nf4")
    ranks(2, compare_values, tmp_path, "quantized", "nf4")


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({**NF4, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}, "nf4"),
        ({"load_in_8bit": True}, "int8"),
    ],
)
def test_other_folders_of_bitsandbytes_load(ranks, tmp_path, options, kind):
    ranks(1, quantize_with_bitsandbytes, tmp_path, "llama", options)
    ranks(2, compare_values, tmp_path, "quantized", kind)
