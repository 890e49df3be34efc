"""zeroshard.hf.Trainer beside the stock Trainer, which runs on one process."""

import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import families
import folders
import peft
import pytest
import torch
import transformers as hf
from conftest import SIMULATED
from safetensors.torch import load_file

import zeroshard as zs
import zeroshard.hf

# The number of samples in a micro-batch, over all ranks.
BATCH = 6


def samples(count):
    """Each sample has its own number of labels, so that a plain mean of losses would be wrong."""
    draw = torch.Generator().manual_seed(count)
    tokens = torch.randint(3, families.VOCABULARY, (count, 9), generator=draw)
    hidden = torch.arange(9) < torch.randint(7, (count, 1), generator=draw)
    return [{"input_ids": a, "labels": b} for a, b in zip(tokens, tokens.masked_fill(hidden, -100))]


class Steps(hf.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_optimizer_step(self, args, state, control, **others):
        self.seen.append(state.global_step)


def train(folder, name, sharded, changes, resume=None):
    changes = dict(changes)
    adapts = changes.pop("adapters", False)
    arguments = hf.TrainingArguments(
        output_dir=str(folder / name),
        per_device_train_batch_size=BATCH // zs.world_size(),
        per_device_eval_batch_size=BATCH // zs.world_size(),
        **{
            "gradient_accumulation_steps": 2,
            "max_steps": 6,
            "learning_rate": 1e-2,
            "adam_epsilon": 1e-4,
            "weight_decay": 0.1,
            "warmup_steps": 2,
            "logging_steps": 1,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_steps": 3,
            "use_cpu": zs.device().type == "cpu",
            "disable_tqdm": True,
            **changes,
        },
    )
    with zs.ZeroInit() if sharded else zs.ZeroInit.Pause():
        model = hf.AutoModelForCausalLM.from_pretrained(folder / "start")
        if adapts:
            model = peft.PeftModel.from_pretrained(model, folder / "adapters", is_trainable=True)
    steps = Steps()
    trainer = (zeroshard.hf.Trainer if sharded else hf.Trainer)(
        model, arguments, train_dataset=samples(54), eval_dataset=samples(12), callbacks=[steps]
    )
    trainer.train(resume_from_checkpoint=resume and str(folder / resume))
    trainer.save_model()
    assert steps.seen == list(range(3 if resume else 0, 6))
    history = trainer.state.log_history
    keys = ("loss", "eval_loss", "grad_norm", "learning_rate")
    return {key: [line[key] for line in history if key in line] for key in keys}


def save_start(folder):
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(families.gpt2_config())
    model.save_pretrained(folder / "start")
    config = peft.LoraConfig(r=3, target_modules=["c_fc"], task_type="CAUSAL_LM")
    peft.get_peft_model(model, config).save_pretrained(folder / "adapters")


def compare_results(folder, names):
    expected, *others = (
        hf.AutoModelForCausalLM.from_pretrained(folder / name).state_dict() for name in names
    )
    for other in others:
        torch.testing.assert_close(other, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"optim": "rmsprop", "learning_rate": 1e-4, "load_best_model_at_end": True},
        {"adapters": True},
    ],
    ids=["adamw", "rmsprop", "adapters"],
)
def test_losses_match_the_stock_trainers_across_a_resume(ranks, tmp_path, changes):
    ranks(1, save_start, tmp_path)
    expected = ranks(1, train, tmp_path, "stock", False, changes)
    first = ranks(2, train, tmp_path, "two", True, changes)
    resumed = ranks(3, train, tmp_path, "three", True, changes, "two/checkpoint-3")
    for key, values in expected.items():
        assert len(values) == (2 if key == "eval_loss" else 6)
        assert first[key] == pytest.approx(values, abs=1e-5), key
        assert resumed[key] == pytest.approx(values, abs=1e-5), key
    ranks(1, compare_results, tmp_path, ["stock", "two", "three"])
    folders.assert_same(tmp_path / "two", tmp_path / "stock", 1e-5, skipping="checkpoint-")


def compare_movements(folder):
    start, expected, ours = (
        torch.nn.utils.parameters_to_vector(
            hf.AutoModelForCausalLM.from_pretrained(folder / name).parameters()
        )
        for name in ("start", "stock", "bf16")
    )
    assert ours.dtype == torch.float32
    assert (ours - expected).norm() < 0.05 * (expected - start).norm()


def test_bf16_moves_the_weights_as_the_stock_trainers_does(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    ranks(1, train, tmp_path, "stock", False, {"bf16": True})
    ranks(2, train, tmp_path, "bf16", True, {"bf16": True})
    ranks(1, compare_movements, tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="There is no GPU. Run `tools/dev python --simulate`.")
def test_gpus_give_the_stock_trainers_results_across_a_resume(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    expected = ranks(1, train, tmp_path, "stock", False, {}, ZEROSHARD_DEVICE="cpu")
    ranks(2, train, tmp_path, "two", True, {})
    resumed = ranks(2, train, tmp_path, "resumed", True, {}, "two/checkpoint-3")
    assert resumed["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    ranks(1, compare_results, tmp_path, ["stock", "two", "resumed"])


def train_with_frozen_layers(folder):
    with zs.ZeroInit():
        model = hf.AutoModelForCausalLM.from_pretrained(folder / "start")
    model.transformer.h[0].requires_grad_(False)
    arguments = hf.TrainingArguments(folder / "out", max_steps=1, bf16=True, use_cpu=True)
    trainer = zeroshard.hf.Trainer(model, arguments, train_dataset=samples(16))
    trainer.train()
    trainer.save_model()
    start, saved = (
        folders.tensors_in(folder / f"{n}/model.safetensors")[0] for n in ("start", "out")
    )
    for name, before in start.items():
        assert torch.equal(saved[name], before) == (".h.0." in name), name


def test_bf16_does_not_round_the_frozen_layers_of_an_fp32_model(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    ranks(2, train_with_frozen_layers, tmp_path)


def train_until_killed(folder, point):
    """Kills itself at the second checkpoint's `point`-th change of a file. Returns the losses."""
    changes = itertools.count()

    def kill(event, arguments):
        is_change = event in ("os.mkdir", "os.remove") or (event == "open" and arguments[2] & 3)
        if is_change and "checkpoint-2" in str(arguments[0]) and next(changes) == point:
            if event == "open":
                os.close(os.open(arguments[0], os.O_CREAT))
            os.kill(os.getpid(), signal.SIGKILL)

    with zs.ZeroInit():
        model = hf.AutoModelForCausalLM.from_pretrained(folder.parent / "start")
    options = {"max_steps": 3, "save_steps": 1, "logging_steps": 1, "save_total_limit": 1}
    arguments = hf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    trainer = zeroshard.hf.Trainer(model, arguments, train_dataset=samples(24))
    sys.addaudithook(kill)
    trainer.train(resume_from_checkpoint=point is None)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.full
def test_a_resume_picks_a_finished_checkpoint_after_any_kill(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    expected = ranks(1, train_until_killed, tmp_path / "whole", -1)
    for point in itertools.count(0):
        try:
            ranks(1, train_until_killed, tmp_path / str(point), point)
            break
        except AssertionError:
            assert ranks(1, train_until_killed, tmp_path / str(point), None) == expected
    assert point >= 10


def refuse(folder):
    model = families.llama()
    arguments = {"output_dir": str(folder), "use_cpu": True, "max_steps": 1}
    with pytest.raises(zs.Error, match="auto_find_batch_size"):
        zeroshard.hf.Trainer(model, hf.TrainingArguments(**arguments, auto_find_batch_size=True))
    for changes, config, cause in (({}, {"gradient_clipping": 3}, "gradient_clipping"),):
        args = hf.TrainingArguments(**arguments, **changes)
        with pytest.raises(zs.Error, match=cause):
            zeroshard.hf.Trainer(model, args, train_dataset=samples(8), config=config).train()


def test_what_cannot_be_honoured_is_refused(ranks, tmp_path):
    ranks(1, refuse, tmp_path)


@pytest.mark.full
def test_the_example_teaches_a_chat_model_its_name(tmp_path):
    example = Path(__file__).parents[2] / "examples/finetune_chat.py"
    launch = [sys.executable, "-m", "zeroshard", "launch", "-n", "2", sys.executable]
    done = subprocess.run(
        [*launch, "-m", "zeroshard.hf", example, "--out", tmp_path],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Shardy" in done.stdout.rpartition("Answer:")[2]


def train_twice_and_cast(folder):
    zeroshard.hf.enable()
    rows = [{"input_ids": torch.arange(3, 9), "labels": torch.arange(3, 9)}] * 8
    common = {"max_steps": 1, "per_device_train_batch_size": 1, "save_strategy": "no"}
    configs = [{"optimizer": {"type": "SGD"}}, None]
    for config, kind in zip(configs, (torch.optim.SGD, torch.optim.AdamW), strict=True):
        arguments = hf.TrainingArguments(folder / "run", deepspeed=config, **common)
        trainer = hf.Trainer(families.llama(), arguments, train_dataset=rows)
        trainer.train()
        assert trainer.optimizer.defaults.keys() == kind([torch.ones(1)]).defaults.keys()
    expected = trainer.model.lm_head.weight.clone().half()
    if zs.rank() == 0:
        trainer.model.to(torch.float16).save_pretrained(folder / "half")
        assert torch.equal(load_file(folder / "half/model.safetensors")["lm_head.weight"], expected)
    torch.distributed.barrier()


def test_a_config_counts_for_one_trainer_and_rank_0_may_cast_alone(ranks, tmp_path):
    ranks(2, train_twice_and_cast, tmp_path)
