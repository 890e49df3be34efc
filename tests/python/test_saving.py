"""`save_pretrained`, `full_tensors` and `consolidate` of whole models, beside the stock save."""

import json
import os
import time
from pathlib import Path

import families
import folders
import memory
import pytest
import tokenizers
import torch
import transformers as hf
import twin
from transformers import core_model_loading

import zeroshard as zs
import zeroshard.hf


def load_both(folder, kind, **options):
    with zs.ZeroInit():
        model = kind.from_pretrained(folder, **options)
    with zs.ZeroInit.Pause():
        return model, kind.from_pretrained(folder, **options)


def save_after_training(folder, name, stage):
    build, draw_batch = families.FAMILIES[name]
    folders.first_rank(lambda: build().save_pretrained(folder / "start"))
    model, plain = load_both(folder / "start", type(build()))
    with zs.Engine(model, twin.config(stage)) as engine:
        twin.train_beside(engine, model, plain.to(zs.device()), draw_batch, steps=2)
        plain.load_state_dict(engine.state_dict())
        folders.first_rank(lambda: plain.save_pretrained(folder / "stock"))
        zeroshard.hf.save_pretrained(model, folder / "live.pt")
        engine.save_checkpoint(folder / "run")
        stock, _ = folders.tensors_in(folder / "stock/model.safetensors")
        folders.assert_same_tensors(dict(zs.full_tensors(model, bucket_bytes=3000)), stock)
        halves = dict(zs.full_tensors(model, dtype=torch.half, device="cpu", rank0_only=True))
    if zs.rank() > 0:
        assert halves == {}
        return
    assert all(torch.equal(halves[key], each.to(halves[key].dtype)) for key, each in stock.items())
    assert torch.half in {each.dtype for each in halves.values()}
    zs.consolidate(folder / "run", folder / "later")
    for ours in ("live.pt", "later"):
        folders.assert_same(folder / ours, folder / "stock")


@pytest.mark.parametrize(
    ("name", "stage"), [pytest.param("mixtral", 3, marks=pytest.mark.gpu), ("gpt2", 1), ("vit", 2)]
)
def test_a_trained_model_is_saved_as_its_twin_is(ranks, tmp_path, name, stage):
    ranks(2, save_after_training, tmp_path, name, stage)


def save_with_options(folder):
    with zs.ZeroInit():
        model = families.mixtral()
    plain = twin.plain_copy(families.mixtral, model)
    for each in (model, plain):
        each.generation_config.max_new_tokens = 17
    variants = (
        lambda _: {"max_shard_size": "9KB", "variant": "tuned"},
        lambda _: {"save_original_format": False},
        lambda m: {"state_dict": {k: v for k, v in m.state_dict().items() if "norm" not in k}},
    )
    for name, options in enumerate(variants):
        model.save_pretrained(folder / f"ours-{name}", **options(model))
        if zs.rank() == 0:
            plain.save_pretrained(folder / f"stock-{name}", **options(plain))
            folders.assert_same(folder / f"ours-{name}", folder / f"stock-{name}")


def test_the_stock_methods_options_are_honoured(ranks, tmp_path):
    ranks(3, save_with_options, tmp_path)


def save_on_one_rank(folder):
    with zs.ZeroInit():
        model = families.llama()
    zs.shard(model)
    if zs.rank() == 0:
        with pytest.raises(zs.Error, match="remove any check of the rank"):
            model.save_pretrained(folder / "out")
        (folder / "done").touch()
    while not (folder / "done").exists():
        time.sleep(0.1)
    assert not (folder / "out").exists()


@pytest.mark.full
def test_a_call_on_one_rank_is_an_error_with_the_remedy(ranks, tmp_path):
    ranks(2, save_on_one_rank, tmp_path, seconds=120)


def save_a_diffusion_model(folder):
    import diffusers

    kind = diffusers.AutoencoderKL
    sizes = {"block_out_channels": (7,), "norm_num_groups": 7}
    folders.first_rank(lambda: kind(**sizes).save_pretrained(folder / "start"))
    model, plain = load_both(folder / "start", kind)
    zs.save_checkpoint(model, folder / "run")
    for name, options in enumerate(
        ({}, {"max_shard_size": "5KB", "variant": "ema"}, {"safe_serialization": False})
    ):
        model.save_pretrained(folder / f"ours-{name}", **options)
        if zs.rank() == 0:
            plain.save_pretrained(folder / f"stock-{name}", **options)
            folders.assert_same(folder / f"ours-{name}", folder / f"stock-{name}")
    if zs.rank() == 0:
        zs.consolidate(folder / "run", folder / "later")
        folders.assert_same(folder / "later", folder / "stock-0")


def test_a_model_of_diffusers_is_saved_as_its_twin_is(ranks, tmp_path):
    ranks(2, save_a_diffusion_model, tmp_path)


def tokenizer_of(*words):
    vocabulary = {word: index for index, word in enumerate(("?", *words))}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner)


def keep_the_newest_tokenizer(folder):
    def write():
        families.llama().save_pretrained(folder / "start")
        tokenizer_of("old").save_pretrained(folder / "start")
        tokenizer_of("old", "new").save_pretrained(folder / "own")

    folders.first_rank(write)
    model, _ = load_both(folder / "start", hf.LlamaForCausalLM)
    for name in ("own", "inherited"):
        zeroshard.hf.save_pretrained(model, folder / name)
    zs.save_checkpoint(model, folder / "run")
    with zs.ZeroInit():
        model.resize_token_embeddings(61, mean_resizing=False)
    zeroshard.hf.save_pretrained(model, folder / "resized")
    if zs.rank() > 0:
        return
    (folder / "start").rename(folder / "stock")
    tokenizer_of("old", "new").save_pretrained(folder / "stock")
    os.utime(folder / "stock/model.safetensors", (time.time() + 9,) * 2)
    for name in ("later", "stock"):
        zs.consolidate(folder / "run", folder / name)
    hf.AutoModel.from_pretrained(folder / "stock/.previous-model-1")
    for name, size in (("own", 3), ("inherited", 2), ("later", 2), ("stock", 3)):
        assert len(hf.AutoTokenizer.from_pretrained(folder / name)) == size
    assert not (folder / "resized/tokenizer.json").exists()


def test_an_old_tokenizer_never_replaces_a_new_one(ranks, tmp_path):
    ranks(2, keep_the_newest_tokenizer, tmp_path)


REMOTE_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def save_remote_code(folder):
    def write():
        families.llama().save_pretrained(folder / "start")
        (folder / "start/own.py").write_text(REMOTE_CODE)
        config = json.loads((folder / "start/config.json").read_text())
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        config |= {"model_type": "own", "auto_map": classes}
        config["transformers_weights"] = "other.safetensors"
        (folder / "start/config.json").write_text(json.dumps(config))
        (folder / "start/model.safetensors").rename(folder / "start/other.safetensors")
        plain = hf.AutoModelForCausalLM.from_pretrained(folder / "start", trust_remote_code=True)
        plain.save_pretrained(folder / "stock")

    folders.first_rank(write)
    model, _ = load_both(folder / "start", hf.AutoModelForCausalLM, trust_remote_code=True)
    model.save_pretrained(folder / "live")
    zs.save_checkpoint(model, folder / "run")
    if zs.rank() == 0:
        zs.consolidate(folder / "run", folder / "later")
        assert "own.py" in folders.files_in(folder / "stock")
        for name in ("live", "later"):
            folders.assert_same(folder / name, folder / "stock")


def test_remote_code_is_saved_with_its_model(ranks, tmp_path):
    ranks(2, save_remote_code, tmp_path, HF_MODULES_CACHE=tmp_path / "modules")


class Exponential(core_model_loading.ConversionOps):
    def convert(self, tensors, source_patterns, target_patterns, **others):
        return {target_patterns[0]: next(iter(tensors.values()))[0].exp()}

    @property
    def reverse_op(self):
        return self


def save_what_no_formula_expresses(folder):
    with zs.ZeroInit():
        model = families.llama()
    plain = twin.plain_copy(families.llama, model)
    for each in (model, plain):
        rule = core_model_loading.WeightConverter("head.weight", "lm_head.weight", [Exponential()])
        each._weight_conversions = [rule]
    model.save_pretrained(folder / "live")
    with (folder / f"printed-{zs.rank()}").open("w") as printed:
        terminal = os.dup(2)
        os.dup2(printed.fileno(), 2)
        zs.save_checkpoint(model, folder / "run")
        os.dup2(terminal, 2)
    if zs.rank() == 0:
        plain.save_pretrained(folder / "stock")
        folders.assert_same(folder / "live", folder / "stock")
        assert "zeroshard.hf.save_pretrained" in (folder / "printed-0").read_text()
        with pytest.raises(zs.Error, match=r"head\.weight.*zeroshard\.hf\.save_pretrained"):
            zs.consolidate(folder / "run", folder / "later")
        assert not (folder / "later").exists()


def test_a_conversion_that_cannot_be_recorded_is_named_at_the_save(ranks, tmp_path):
    ranks(2, save_what_no_formula_expresses, tmp_path)


def written_bytes():
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def export_within_a_bucket(folder):
    sizes = {"hidden_size": 1024, "intermediate_size": 4099, "num_hidden_layers": 9}
    with zs.ZeroInit():
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**{**families.DECODER, **sizes}))
    zs.shard(model)
    whole = 4 * model.num_parameters()
    before = written_bytes()
    with memory.growth() as grown:
        model.save_pretrained(folder)
    assert grown.peak < 160 * memory.MIB < whole / 2.5
    assert written_bytes() - before < (whole if zs.rank() == 0 else 0) + memory.MIB


def test_an_export_holds_one_bucket_and_writes_each_byte_once(ranks, tmp_path):
    ranks(2, export_within_a_bucket, tmp_path)


class Counting(torch.nn.Linear):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def counting_model():
    with zs.ZeroInit():
        return torch.nn.Sequential(Counting(5, 7), Counting(7, 3))


NUMBERS = {"pcg": 2**128 - 159, "low": -(2**63) - 1, "long": 7**9000, "text": str(2**70)}


def save_extra_state(folder):
    model = counting_model()
    model[0].state, model[1].state = {"seen": [zs.rank(), 2**70]}, torch.arange(3.0)
    with zs.Engine(model, twin.config(3)) as engine:
        engine.save_checkpoint(folder / "run", user_state=NUMBERS)
        assert engine.state_dict()["0._extra_state"] == {"seen": [zs.rank(), 2**70]}
        model[0].state = Counting
        with pytest.raises(zs.Error, match=r"0\._extra_state.*add_safe_globals"):
            engine.save_checkpoint(folder / "run")


def load_extra_state(folder):
    model = counting_model()
    with zs.Engine(model, twin.config(3)) as engine:
        assert engine.load_checkpoint(folder / "run").user_state == NUMBERS
    assert zs.inspect_checkpoint(folder / "run")["user_state"] == NUMBERS
    assert model[0].state == {"seen": [zs.rank() if zs.world_size() == 2 else 0, 2**70]}
    assert model[1].state.tolist() == [0, 1, 2]


def test_extra_state_and_long_integers_are_resumed(ranks, tmp_path):
    ranks(2, save_extra_state, tmp_path)
    for count in (2, 3):
        ranks(count, load_extra_state, tmp_path)
