"""Scripts for accelerate, each run under DDP and under `zeroshard.hf.enable`."""

import copy
import subprocess
import sys

import accelerate
import families
import folders
import pytest
import safetensors.torch
import torch
import transformers as hf
import twin
from conftest import SIMULATED, free_port
from torch import nn

import zeroshard as zs
import zeroshard.hf

load = hf.AutoModelForCausalLM.from_pretrained


def start(sharded, config=None, **options):
    if sharded:
        zeroshard.hf.enable(config)
    torch.manual_seed(0)
    return accelerate.Accelerator(cpu=not (sharded and SIMULATED), **options)


def is_sharded(model):
    return all("sharded" in repr(each) for each in model.parameters() if each.dim() > 1)


def save_start(folder):
    families.llama().save_pretrained(folder / "start")


def rows(count):
    draw = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, families.VOCABULARY, (count, 7), generator=draw)
    return [{"input_ids": each, "labels": each} for each in tokens]


def fine_tune(folder, name, sharded, precision="no", resume=None, config=None):
    """Saves its state on rank 0 alone, with a hook, as diffusers' scripts do."""
    accelerator = start(sharded, config, gradient_accumulation_steps=2, mixed_precision=precision)
    model = load(folder / "start")
    assert is_sharded(model) == (sharded and config is None)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-4)
    ranks = accelerator.num_processes
    loader = torch.utils.data.DataLoader(rows(54), 6 // ranks)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8 ** (step / ranks))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    schedule = accelerator.prepare(schedule)

    def save_hook(models, weights, output):
        accelerator.unwrap_model(models[0]).save_pretrained(f"{output}/model")
        weights.pop()

    def load_hook(models, source):
        accelerator.unwrap_model(models.pop()).load_state_dict(load(f"{source}/model").state_dict())

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    if resume:
        accelerator.load_state(folder / resume / "state")
        schedule.scheduler.last_epoch = 2 * ranks
    log = []
    for index, batch in enumerate(loader):
        if resume and index < 4:
            continue
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            log.append(accelerator.gather(loss.detach()[None]).mean().item())
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                log.append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if index == 3 and accelerator.is_main_process:
            accelerator.save_state(folder / name / "state")
    state = accelerator.get_state_dict(model)
    accelerator.unwrap_model(model).save_pretrained(
        folder / name / "model", is_main_process=accelerator.is_main_process, state_dict=state
    )
    accelerator.save_model(model, folder / name / "bare")
    if accelerator.is_main_process:
        accelerator.save(optimizer.state_dict(), folder / name / "optimizer.pt")
        safetensors.torch.save_file(state, folder / name / "bare/own.safetensors")
    accelerator.wait_for_everyone()
    return log


@pytest.mark.gpu
def test_a_loop_gives_ddps_results_and_resumes_at_another_size(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    expected = ranks(2, fine_tune, tmp_path, "ddp", False, ZEROSHARD_DEVICE="cpu")
    assert ranks(2, fine_tune, tmp_path, "ours", True) == pytest.approx(expected, abs=1e-5)
    assert len(expected) == 9 + 5
    for part in ("model", "bare", "state/model"):
        folders.assert_same(tmp_path / "ours" / part, tmp_path / "ddp" / part, 1e-5)
    ours, stock = (torch.load(tmp_path / name / "optimizer.pt", "cpu") for name in ("ours", "ddp"))
    torch.testing.assert_close(ours["state"], stock["state"], atol=1e-5, rtol=0)
    for source in ("ours", "ddp"):
        resumed = ranks(1 if SIMULATED else 3, fine_tune, tmp_path, "resumed", True, "no", source)
        assert resumed == pytest.approx(expected[6:], abs=1e-5)


@pytest.mark.parametrize(
    ("precision", "config"), [("bf16", None), ("no", {"zero_optimization": {"stage": 1}})]
)
def test_other_precisions_and_stages_give_ddps_results(ranks, tmp_path, precision, config):
    ranks(1, save_start, tmp_path)
    expected = ranks(2, fine_tune, tmp_path, "ddp", False, precision)
    found = ranks(2, fine_tune, tmp_path, "ours", True, precision, None, config)
    assert found == pytest.approx(expected, abs=1e-5)
    folders.assert_same(tmp_path / "ours/model", tmp_path / "ddp/model", 1e-5)


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="There is no GPU. Run `tools/dev python --simulate`.")
def test_fp16_is_scaled_and_unscaled(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    expected = ranks(2, fine_tune, tmp_path, "ddp", False, ZEROSHARD_DEVICE="cpu")
    config = {"fp16": {"initial_scale_power": 10}, "zero_optimization": {"stage": 2}}
    found = ranks(2, fine_tune, tmp_path, "ours", True, "fp16", None, config)
    assert found == pytest.approx(expected, abs=5e-3) and found != expected


def train_several(sharded, layout):
    accelerator = start(sharded)
    first, second = (nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5)) for _ in range(2))
    teacher = accelerator.prepare_model(copy.deepcopy(first), evaluation_mode=True)
    parts = {
        "each its own": [first.parameters(), second.parameters()],
        "one for both": [[*first.parameters(), *second.parameters()]],
        "two for one": [first[0].parameters(), first[2].parameters(), second.parameters()],
    }[layout]
    kinds = (torch.optim.AdamW, torch.optim.Adafactor, torch.optim.RMSprop)
    optimizers = [kind(each, lr=0.01) for kind, each in zip(kinds, parts)]
    # One comes before its model, and the others after.
    optimizers[0] = accelerator.prepare(optimizers[0])
    first, second = accelerator.prepare(first, second)
    optimizers[1:] = map(accelerator.prepare, optimizers[1:])
    for step in range(6):
        draw = torch.Generator().manual_seed(10 * step + accelerator.process_index)
        x = torch.randn(3, 5, generator=draw)
        with torch.no_grad():
            target = teacher(x)
        accelerator.backward((second(first(x)) - target).square().mean())
        optimizers[step % len(optimizers)].step()
        for each in optimizers:
            each.zero_grad()
    return [each.tolist() for model in (first, second) for each in model.parameters()]


@pytest.mark.parametrize("layout", ["each its own", "one for both", "two for one"])
def test_several_models_and_optimizers(ranks, layout):
    expected = ranks(3, train_several, False, layout)
    torch.testing.assert_close(ranks(3, train_several, True, layout), expected, atol=1e-5, rtol=0)


def train_with_a_plugin(folder, sharded):
    sys.modules["deepspeed"] = None
    auto = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
    config = {
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}},
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-4}},
        "scheduler": {"type": "WarmupLR", "params": {**auto, "warmup_type": "linear"}},
    }
    plugin = {"deepspeed_plugin": accelerate.DeepSpeedPlugin(hf_ds_config=config)}
    accelerator = start(sharded, **(plugin if sharded else {"gradient_accumulation_steps": 2}))
    model = load(folder / "start")
    if sharded:
        assert is_sharded(model) and accelerator.state.deepspeed_plugin.zero_stage == 3
        optimizer = accelerate.utils.DummyOptim(model.parameters(), lr=0.01)
        schedule = accelerate.utils.DummyScheduler(optimizer, warmup_num_steps=2)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, weight_decay=0)
        rise = lambda step: min(max(step // 2 - 1, 0) / 2, 1)  # noqa: E731
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rise)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    for step in range(10):
        with accelerator.accumulate(model):
            loss = model(**twin.batch_of(families.text, step, accelerator.process_index)).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients and not sharded:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return [each.tolist() for each in model.parameters()]


def test_a_deepspeed_plugin_becomes_the_config(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    ours, expected = (ranks(2, train_with_a_plugin, tmp_path, each) for each in (True, False))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def make_models(folder, sharded):
    accelerator = start(sharded)
    classifier = hf.AutoModelForSequenceClassification.from_pretrained(folder / "start")
    fresh = hf.AutoModelForCausalLM.from_config(families.gpt2_config())
    resized = load(folder / "start", device_map="cpu")
    resized.resize_token_embeddings(families.VOCABULARY + 4)
    models = [classifier, fresh, resized, copy.deepcopy(resized), load(folder / "start").bfloat16()]
    assert [is_sharded(each) for each in models] == [sharded] * 5
    if accelerator.is_main_process:
        assert not any(map(zs.info, load(folder / "start").parameters()))
    with accelerator.main_process_first():
        models.append(load(folder / "start"))
    values = [each.tolist() for model in models for each in model.parameters()]
    accelerator.wait_for_everyone()
    return values


def test_models_are_born_sharded_with_the_values_of_ddp(ranks, tmp_path):
    ranks(1, save_start, tmp_path)
    assert ranks(2, make_models, tmp_path, True) == ranks(2, make_models, tmp_path, False)


def save_diffusion_start(folder):
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [10], "norm_num_groups": 5, "attention_head_dim": 2}
    unet = diffusers.UNet2DConditionModel(
        4, 3, 3, layers_per_block=1, cross_attention_dim=20, **blocks, **sizes
    )
    unet.save_pretrained(folder / "unet")
    hf.CLIPTextModel(hf.CLIPTextConfig(**families.ENCODER, vocab_size=53)).save_pretrained(
        folder / "encoder"
    )


def train_diffusion(folder, name, sharded, resume=None):
    import diffusers
    from diffusers.training_utils import EMAModel

    accelerator, kind = start(sharded), diffusers.UNet2DConditionModel
    encoder = hf.CLIPTextModel.from_pretrained(folder / "encoder").requires_grad_(False)
    encoder.to(accelerator.device, dtype=torch.bfloat16)
    unet = kind.from_pretrained(folder / "unet")
    assert is_sharded(unet) == is_sharded(encoder) == sharded
    ema = EMAModel(unet.parameters(), model_cls=kind, model_config=unet.config)

    def save_hook(models, weights, output):
        ema.save_pretrained(f"{output}/ema")
        accelerator.unwrap_model(models[0]).save_pretrained(f"{output}/unet")
        weights.pop()

    def load_hook(models, source):
        ema.load_state_dict(EMAModel.from_pretrained(f"{source}/ema", kind).state_dict())
        saved = kind.from_pretrained(source, subfolder="unet")
        accelerator.unwrap_model(models.pop()).load_state_dict(saved.state_dict())

    accelerator.register_save_state_pre_hook(save_hook)
    accelerator.register_load_state_pre_hook(load_hook)
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), eps=1e-4))
    if resume:
        accelerator.load_state(folder / resume)
    log = []
    for step in range(2 if resume else 0, 4):
        draw = torch.Generator().manual_seed(step)
        own = slice(accelerator.process_index, None, accelerator.num_processes)
        images = torch.randn(6, 3, 4, 4, generator=draw)[own]
        prompts = encoder(torch.randint(53, (6, 5), generator=draw)[own])[0].float()
        loss = (unet(images, 7, prompts).sample - images).square().mean()
        log.append(accelerator.gather(loss.detach()[None]).mean().item())
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())
        if step == 1 and accelerator.is_main_process:
            accelerator.save_state(folder / name)
            ema.store(unet.parameters())
            ema.copy_to(unet.parameters())
            with torch.no_grad():
                log.append(accelerator.unwrap_model(unet)(images, 7, prompts).sample.mean().item())
            ema.restore(unet.parameters())
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        ema.copy_to(unet.parameters())
        accelerator.unwrap_model(unet).save_pretrained(folder / name / "final")
    accelerator.wait_for_everyone()
    return log


def test_a_diffusers_loop_with_an_average_gives_ddps_results(ranks, tmp_path):
    ranks(1, save_diffusion_start, tmp_path)
    expected = ranks(2, train_diffusion, tmp_path, "ddp", False)
    assert ranks(2, train_diffusion, tmp_path, "ours", True) == pytest.approx(expected, abs=1e-5)
    resumed = ranks(3, train_diffusion, tmp_path, "resumed", True, "ours")
    assert resumed == pytest.approx(expected[3:], abs=1e-5)
    for part in ("ours/final", "resumed/final", "ours/ema", "ours/unet"):
        folders.assert_same(tmp_path / part, tmp_path / "ddp" / part.split("/")[1], 1e-5)


SCRIPT = """
import os, sys
assert "transformers" not in sys.modules and __name__ == "__main__"
import accelerate, transformers
accelerator = accelerate.Accelerator()
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
assert "sharded" in repr(model.lm_head.weight) and sys.argv[2:] == ["--config", "own"]
sys.stdout.write(f"rank {accelerator.process_index} has loaded\\n")
"""


@pytest.mark.parametrize(
    "launcher",
    [
        "zeroshard launch -n 2 {python}",
        pytest.param(
            "torch.distributed.run --nproc-per-node=2 --master-port={port}", marks=pytest.mark.full
        ),
        pytest.param(
            "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port={port}",
            marks=pytest.mark.full,
        ),
    ],
    ids=["launch", "torchrun", "accelerate"],
)
def test_an_unchanged_script_runs_under_the_module(ranks, tmp_path, launcher):
    ranks(1, save_start, tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "zero.json").write_bytes(b'\xef\xbb\xbf{"Zero_Optimization": {"stage": 3}} // Mine')
    words = [each.format(python=sys.executable, port=free_port()) for each in launcher.split()]
    script = ["--config", "zero.json", "train.py", "start", "--config", "own"]
    done = subprocess.run(
        [sys.executable, "-m", *words, "-m", "zeroshard.hf", *script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and done.stdout.count("has loaded") == 2, done.stderr
