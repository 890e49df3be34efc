"""The stock trainers of transformers and TRL, each under DDP and under `zeroshard.hf.enable`."""

import json
import sys

import datasets
import families
import folders
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl

import zeroshard as zs
import zeroshard.hf

full = pytest.mark.full
ROWS = range(24)


def save_start(folder):
    words = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(families.VOCABULARY - 3))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    )
    config = hf.LlamaConfig(**families.DECODER, pad_token_id=0, eos_token_id=1)
    for name, model in (("llama", hf.LlamaForCausalLM(config)), ("t5", families.t5())):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    config.num_labels = 1
    hf.LlamaForSequenceClassification(config).save_pretrained(folder / "reward")
    tokenizer.save_pretrained(folder / "reward")


def words(row, count):
    return "".join(f" w{(7 * row + 3 * i) % 50}" for i in range(count))


def sft(folder, options, **more):
    rows = [{"text": words(row, 3 + row % 5)} for row in ROWS]
    data = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(
        str(folder / "llama"), trl.SFTConfig(**options), train_dataset=data, **more
    )


def dpo(folder, options, **more):
    rows = [
        {
            "prompt": words(row, 2),
            "chosen": words(row + 1, 4),
            "rejected": words(row + 2, 2 + row % 3),
        }
        for row in ROWS
    ]
    data = datasets.Dataset.from_list(rows)
    arguments = trl.DPOConfig(**options)
    return trl.DPOTrainer(str(folder / "llama"), args=arguments, train_dataset=data, **more)


def grpo(folder, options, **more):
    data = datasets.Dataset.from_list([{"prompt": words(row, 2)} for row in ROWS])
    arguments = trl.GRPOConfig(**options, num_generations=3, max_completion_length=9, beta=0.1)
    rewards = [
        lambda completions, **_: [len(each) / 9 for each in completions],
        str(folder / "reward"),
    ]
    return trl.GRPOTrainer(str(folder / "llama"), rewards, arguments, train_dataset=data, **more)


def seq2seq(folder, options):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder / "t5")
    rows = [tokenizer(words(row, 5), text_target=words(row + 1, 2 + row % 3)) for row in ROWS]
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "predict_with_generate": True}
    return hf.Seq2SeqTrainer(
        hf.AutoModelForSeq2SeqLM.from_pretrained(folder / "t5"),
        hf.Seq2SeqTrainingArguments(**options, **evaluation, generation_max_length=5),
        hf.DataCollatorForSeq2Seq(tokenizer),
        rows,
        rows[:7],
        compute_metrics=lambda result: {"tokens": float(result.predictions.sum())},
    )


def train(folder, name, make, adapts, changes, resume=None):
    if name != "ddp":
        zeroshard.hf.enable()
    torch.manual_seed(0)
    options = {
        "output_dir": str(folder / name),
        "per_device_train_batch_size": 6 // zs.world_size(),
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "save_steps": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-4,
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        **changes,
    }
    adapters = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
    trainer = make(folder, options, **({"peft_config": adapters} if adapts else {}))
    others = [getattr(trainer, "ref_model", None), *getattr(trainer, "reward_funcs", ())]
    for model in filter(lambda each: isinstance(each, torch.nn.Module), [trainer.model, *others]):
        assert ("sharded" in repr(model.get_input_embeddings().weight)) == (name != "ddp")
    trainer.train(resume_from_checkpoint=resume and str(folder / resume))
    trainer.save_model(folder / name / "final")
    if adapts:
        trainer.model.merge_and_unload().save_pretrained(folder / name / "merged")
    keys = ("loss", "grad_norm", "eval_loss", "eval_tokens", "reward")
    return [line[key] for line in trainer.state.log_history for key in keys if key in line]


FP32 = {"bf16": False}
CASES = [
    pytest.param(sft, False, {}, id="sft-bf16"),
    pytest.param(dpo, False, FP32, id="dpo"),
    pytest.param(grpo, True, FP32, id="grpo-peft"),
    pytest.param(seq2seq, False, {}, id="seq2seq"),
    pytest.param(sft, False, FP32, id="sft", marks=full),
    pytest.param(sft, True, FP32, id="sft-peft", marks=full),
    pytest.param(sft, True, {}, id="sft-peft-bf16", marks=full),
    pytest.param(dpo, False, {}, id="dpo-bf16", marks=full),
    pytest.param(dpo, True, FP32, id="dpo-peft", marks=full),
    pytest.param(dpo, True, {}, id="dpo-peft-bf16", marks=full),
    pytest.param(grpo, False, FP32, id="grpo", marks=full),
    pytest.param(grpo, False, {}, id="grpo-bf16", marks=full),
    pytest.param(grpo, True, {}, id="grpo-peft-bf16", marks=full),
    pytest.param(sft, False, {**FP32, "torch_compile": True}, id="sft-compiled", marks=full),
]


@pytest.mark.parametrize(("make", "adapts", "changes"), CASES)
def test_a_trainer_gives_ddps_results_and_resumes_at_another_size(
    ranks, tmp_path, make, adapts, changes
):
    ranks(1, save_start, tmp_path)
    expected = ranks(2, train, tmp_path, "ddp", make, adapts, changes)
    found = ranks(2, train, tmp_path, "ours", make, adapts, changes)
    assert len(expected) >= 8 and found == pytest.approx(expected, abs=1e-5)
    for part in ("final", "merged")[: 1 + adapts]:
        folders.assert_same(tmp_path / "ours" / part, tmp_path / "ddp" / part, 1e-5)
    # Samples and roundings depend on the number of ranks, so the oracle resumes in the same way.
    expected = ranks(3, train, tmp_path, "ddp", make, adapts, changes, "ddp/checkpoint-2")
    resumed = ranks(3, train, tmp_path, "resumed", make, adapts, changes, "ours/checkpoint-2")
    assert resumed == pytest.approx(expected, abs=1e-5)


def train_with_deepspeeds_file(folder, stage):
    sys.modules["deepspeed"] = None
    zeroshard.hf.enable()
    auto = lambda *keys: dict.fromkeys(keys, "auto")  # noqa: E731
    warmup = auto("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
    config = {
        "bf16": auto("enabled"),
        "fp16": auto("enabled"),
        "optimizer": {"type": "AdamW", "params": auto("lr", "betas", "eps", "weight_decay")},
        "scheduler": {"type": "WarmupDecayLR", "params": {**warmup, "warmup_type": "linear"}},
        "zero_optimization": {"stage": stage, **auto("reduce_bucket_size")},
        **auto("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"),
    }
    (file := folder / f"{zs.rank()}.json").write_text(json.dumps(config))
    options = {"max_steps": 5, "warmup_steps": 2, "learning_rate": 0.03, "logging_steps": 1}
    trainer = sft(folder, {**options, "output_dir": str(folder / "out"), "deepspeed": str(file)})
    weight = trainer.model.lm_head.weight
    assert ("sharded" in repr(weight)) == (stage == 3)
    trainer.train()
    assert weight.dtype == torch.bfloat16 and ("sharded" in repr(weight)) == (stage == 3)
    history = trainer.state.log_history[:5]
    assert [line["learning_rate"] for line in history] == pytest.approx([0, 0, 0.015, 0.03, 0.02])
    assert history[4]["loss"] < history[0]["loss"]


@pytest.mark.parametrize("stage", [pytest.param(2, marks=full), 3])
def test_the_deepspeed_argument_becomes_the_config(ranks, tmp_path, stage):
    ranks(1, save_start, tmp_path)
    ranks(2, train_with_deepspeeds_file, tmp_path, stage)


def train_qlora(folder):
    sys.modules["bitsandbytes"] = None
    zeroshard.hf.enable()
    codes = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    options = {"max_steps": 4, "learning_rate": 0.03, "logging_steps": 1, "optim": "adamw_8bit"}
    trainer = sft(
        folder,
        {**options, "output_dir": str(folder / "out"), "per_device_train_batch_size": 12},
        quantization_config=codes,
        peft_config=peft.LoraConfig(r=3, target_modules="all-linear"),
    )
    trainer.train()
    shard = zs.info(trainer.model.model.model.layers[0].mlp.up_proj.base_layer.weight)
    assert shard.bytes < 0.7 * shard.numel
    history = trainer.state.log_history
    assert history[3]["loss"] < history[0]["loss"]


def test_bitsandbytes_settings_map_to_zeroshards_own(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    ranks(2, train_qlora, tmp_path)
