"""Checkpoints and exports of models with adapters, beside PEFT's own."""

import shutil
from pathlib import Path

import families
import folders
import peft
import pytest
import torch
import transformers as hf
import twin

import zeroshard as zs
import zeroshard.hf

LORA = {"r": 3, "task_type": "CAUSAL_LM", "init_lora_weights": False}
METHODS = {
    "lora": lambda: peft.LoraConfig(**LORA, target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "experts": lambda: peft.LoraConfig(
        **LORA, target_modules=["v_proj"], target_parameters=["experts.down_proj"]
    ),
    "embedding": lambda: peft.LoraConfig(**LORA, target_modules=["embed_tokens"]),
    "dora": lambda: peft.LoraConfig(**LORA, target_modules=["o_proj"], use_dora=True),
    "tokens": lambda: peft.LoraConfig(
        **LORA, target_modules=["q_proj"], trainable_token_indices=[4]
    ),
    "oft": lambda: peft.OFTConfig(oft_block_size=4, target_modules=["q_proj"]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
load = hf.AutoModelForCausalLM.from_pretrained


def write_base(folder, build=families.mixtral, **options):
    folders.first_rank(lambda: build().save_pretrained(folder / "base", **options))


def train(engine, model, first=0, draw_batch=families.text):
    losses = []
    for step in range(first, first + 2):
        engine.backward(model(**twin.batch_of(draw_batch, step, 0)).loss)
        losses.append(engine.step().loss)
    return losses


def adapted(folder, method, **options):
    model = peft.get_peft_model(load(folder / "base", **options), METHODS[method]())
    if method == "lora":
        model.add_adapter("second", peft.LoraConfig(**LORA, target_modules=["k_proj"]))
    return model


def save_peft(folder, method):
    write_base(folder)
    with zs.ZeroInit():
        model = adapted(folder, method)
    with zs.Engine(model, twin.config(3)) as engine:
        train(engine, model)
        state = engine.state_dict()
        saved = engine.save_checkpoint(folder / "run")
        model.save_pretrained(folder / "live")
        if method != "prompt":
            zeroshard.hf.save_pretrained(model, folder / "live-merged", merge=True)
        losses = train(engine, model, 2)
    if zs.rank() > 0:
        return None
    held = zs.inspect_checkpoint(saved)["tensors"]
    assert not [name for name in held if name.endswith(("gate_up_proj", "base_layer.weight"))]
    with zs.ZeroInit.Pause():
        plain = adapted(folder, method)
    plain.load_state_dict(state)
    plain.save_pretrained(folder / "stock")
    zs.consolidate(saved, folder / "later")
    (folder / "card").mkdir()
    (folder / "card/README.md").write_text("mine")
    zs.consolidate(saved, folder / "card")
    assert (folder / "card/README.md").read_text() == "mine"
    for name in ("live", "later"):
        folders.assert_same(folder / name, folder / "stock")
    if method in ("prompt", "dora", "tokens", "oft"):
        with pytest.raises(zs.Error, match=r"cannot be merged|merge=True"):
            zs.consolidate(saved, folder / "later-merged", merge=True)
    else:
        zs.consolidate(saved, folder / "later-merged", merge=True)
        folders.assert_same(folder / "later-merged", folder / "live-merged")
    if method != "prompt":
        plain.merge_and_unload().save_pretrained(folder / "merged")
        folders.assert_same(folder / "live-merged", folder / "merged", 1e-6)
    return losses


def resume_peft(folder, method):
    with zs.ZeroInit():
        model = adapted(folder, method)
    with zs.Engine(model, twin.config(3)) as engine:
        engine.load_checkpoint(folder / "run")
        return train(engine, model, 2)


@pytest.mark.parametrize(
    "method", [pytest.param("lora", marks=pytest.mark.gpu), *list(METHODS)[1:]]
)
def test_pefts_adapters_are_saved_merged_and_resumed(ranks, tmp_path, method):
    expected = ranks(2, save_peft, tmp_path, method)
    assert ranks(3, resume_peft, tmp_path, method) == pytest.approx(expected, abs=1e-5)


def refuse_another_base(folder):
    write_base(folder, variant="fp16")
    with zs.ZeroInit():
        model = adapted(folder, "experts", variant="fp16")
    zs.save_checkpoint(model, folder / "run")
    if zs.rank() == 0:
        zs.consolidate(folder / "run", folder / "merged", merge=True)
    write_base(folder / "other")
    with zs.ZeroInit():
        other = adapted(folder / "other", "experts")
    with zs.Engine(other, {}) as engine, pytest.raises(zs.Error, match=r"fp16.*other values"):
        engine.load_checkpoint(folder / "run")
    # The running job needs no files.
    folders.first_rank(lambda: shutil.rmtree(folder / "base"))
    zeroshard.hf.save_pretrained(model, folder / "live", merge=True)
    folders.assert_same(folder / "live", folder / "merged")


def test_a_checkpoint_knows_its_base_and_a_job_outlives_it(ranks, tmp_path):
    ranks(2, refuse_another_base, tmp_path)


def labelled(draw):
    return {"input_ids": families.text(draw)["input_ids"], "labels": torch.tensor([0, 1])}


def keep_a_new_head(folder, library, stage):
    write_base(folder, families.llama)
    kind = hf.AutoModelForSequenceClassification
    with zs.ZeroInit():
        model = kind.from_pretrained(folder / "base", pad_token_id=0)
        if library == "peft":
            model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj"]))
    if library == "zeroshard":
        zs.add_lora(model, 3)
    changed = next(each for name, each in model.named_parameters() if "up_proj" in name)
    with zs.GatheredParameters(changed, source_rank=0), torch.no_grad():
        changed[3] += 1
    batch = twin.batch_of(labelled, 9, 0)
    with zs.Engine(model, twin.config(stage)) as engine:
        train(engine, model, draw_batch=labelled)
        expected = model.eval()(**batch).logits.detach()
        engine.save_checkpoint(folder / "run")
        if stage == 3 or zs.rank() == 0:
            model.save_pretrained(folder / "live")
    if zs.rank() > 0:
        return
    zs.consolidate(folder / "run", folder / "later")
    zs.consolidate(folder / "run", folder / "merged", merge=True)
    with zs.ZeroInit.Pause():
        loaded = [
            kind.from_pretrained(folder / name, pad_token_id=0) for name in ("live", "merged")
        ]
        base = kind.from_pretrained(folder / "base", pad_token_id=0)
        loaded.append(peft.PeftModel.from_pretrained(base, folder / "later"))
    for each in loaded:
        torch.testing.assert_close(each.eval()(**batch).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("library", "stage"), [("peft", 3), ("peft", 2), ("zeroshard", 3)])
def test_what_the_base_lacks_is_in_every_export(ranks, tmp_path, library, stage):
    ranks(2, keep_a_new_head, tmp_path, library, stage)


def keep_fp32_adapters(folder):
    write_base(folder, families.llama)
    config = twin.config(3, bf16={"enabled": True})
    with zs.ZeroInit():
        model = adapted(folder, "embedding", dtype=torch.bfloat16)
    with zs.Engine(model, config) as engine:
        train(engine, model)
        masters = engine.state_dict()
        model.save_pretrained(folder / "live")
    name = "base_model.model.model.embed_tokens.lora_embedding_A"
    saved = folders.tensors_in(folder / "live/adapter_model.safetensors")[0][name]
    assert torch.equal(saved, masters[f"{name}.default"])
    assert not torch.equal(saved, saved.bfloat16().float())


def test_fp32_adapters_are_not_rounded_under_bf16(ranks, tmp_path):
    ranks(2, keep_fp32_adapters, tmp_path)


def open_version_3(folder):
    fixture = Path(__file__).parents[1] / "fixtures/checkpoint-v3"
    with zs.ZeroInit():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"])
        model = peft.get_peft_model(load(fixture / "base"), config)
    with zs.Engine(model, {"optimizer": {"type": "AdamW"}}) as engine:
        loaded = engine.load_checkpoint(fixture / "run")
        assert (loaded.steps, loaded.user_state) == (2, {"seed": 2**100})
        trained = next(each for each in model.parameters() if each.requires_grad)
        assert engine.optimizer_state(trained)["exp_avg_sq"].min() > 0
        resumed = dict(zs.full_tensors(model, merge=True))
    for name, file in (("adapters", "adapter_model.safetensors"), ("merged", "model.safetensors")):
        options = {"merge": name == "merged", "base": fixture / "base"}
        zs.consolidate(fixture / "run", folder / name, **options)
        found, expected = (folders.tensors_in(each / name / file)[0] for each in (folder, fixture))
        folders.assert_same_tensors(found, expected, 1e-6)
    folders.assert_same_tensors(resumed, expected, 1e-6)


def test_the_checkpoint_of_version_3_still_opens(ranks, tmp_path):
    ranks(3, open_version_3, tmp_path)
