"""Mixtures of experts from transformers, divided among the ranks, quantized and adapted."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import families
import folders
import mixtures
import peft
import pytest
import tiny
import torch
import transformers as hf
from mixtures import divided

import zeroshard as zs
import zeroshard.hf

load = hf.AutoModelForCausalLM.from_pretrained
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def saved(family, folder):
    folders.first_rank(lambda: mixtures.save(family, folder / "base"))
    return folder / "base"


def loss_of(model, step, rank):
    """The ranks' lengths differ, and the shortest batch leaves most experts idle."""
    draw = torch.Generator().manual_seed(10 * step + rank)
    tokens = torch.randint(3, 53, (1, 2 + 5 * ((step + rank) % 3)), generator=draw).to(zs.device())
    return model(input_ids=tokens, labels=tokens).loss


def assert_trains_alike(model, plain, config, tolerance=1e-4, steps=2, loss_of=loss_of):
    """Compares every gradient, the norm, and the weights after the steps."""
    optimizers = [
        torch.optim.SGD([each for each in net.parameters() if each.requires_grad], 0.1)
        for net in (model, plain)
    ]
    optimizers[0] = zs.Optimizer(model, optimizers[0], config)
    for step in range(steps):
        loss_of(model, step, zs.rank()).backward()
        for rank in range(zs.world_size()):
            (loss_of(plain, step, rank) / zs.world_size()).backward()
        norms = [torch.nn.utils.clip_grad_norm_(net.parameters(), 1e3) for net in (model, plain)]
        assert float(norms[0]) == pytest.approx(float(norms[1]), rel=tolerance)
        for (name, theirs), ours in zip(plain.named_parameters(), model.parameters(), strict=True):
            if theirs.grad is not None:
                gap = (ours.grad.float() - theirs.grad.float()).norm()
                assert gap <= tolerance * (theirs.grad.norm() + 1e-3 * norms[1]), (step, name)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return optimizers[0]


def train_family(family, degree, folder):
    base = saved(family, folder)
    for stage, dtype, reentrant in [
        (3, torch.float32, None), (1, torch.float32, False), (2, torch.float32, True),
        (3, torch.bfloat16, False),
    ]:  # fmt: skip
        config = divided(degree, stage)
        plain = load(base, dtype=dtype).to(zs.device()).train()
        with zs.ZeroInit(config):
            model = load(base, dtype=dtype).train()
        for net in (model, plain) * (reentrant is not None):
            net.gradient_checkpointing_enable({"use_reentrant": reentrant})
        is_exact = dtype == torch.float32
        tolerance, steps = (1e-4, 2) if is_exact else (0.03, 1)
        with assert_trains_alike(model, plain, config, tolerance, steps) as optimizer:
            assert optimizer.last_step.expert_imbalance > 1
            if stage == 3 and is_exact:
                model.save_pretrained(folder / "ours")
                folders.first_rank(lambda plain=plain: plain.save_pretrained(folder / "stock"))
                folders.assert_same(folder / "ours", folder / "stock", 1e-5)


@pytest.mark.parametrize(
    ("family", "count", "degree"),
    [
        pytest.param("qwen3_moe", 4, 2, marks=pytest.mark.gpu),
        pytest.param("gpt_oss", 2, 2, marks=pytest.mark.gpu),
        ("mixtral", 3, 3),
        ("deepseek_v3", 2, 2),
        ("glm4_moe", 2, 2),
    ],
)
def test_every_gradient_is_the_twins(ranks, tmp_path, family, count, degree):
    ranks(count, train_family, family, degree, tmp_path)


def train_in_fp16(folder):
    base, config = saved("mixtral", folder), divided(2, fp16={"loss_scale": 64})
    with zs.ZeroInit(config):
        model = load(base, dtype=torch.float16)
    assert_trains_alike(model, load(base, dtype=torch.float16), config, 0.03, 1)


def test_a_rank_that_holds_its_experts_alone_scales_them_rightly_in_fp16(ranks, tmp_path):
    ranks(2, train_in_fp16, tmp_path)


def swap_the_backward_passes(folder):
    with zs.ZeroInit(divided(2)):
        model = load(saved("mixtral", folder))
    with zs.Optimizer(model, torch.optim.SGD(model.parameters())):
        losses = [loss_of(model, step, 0) for step in (0, 3)]
        with pytest.raises(RuntimeError, match="in one order"):
            losses[zs.rank()].backward()


def test_backward_passes_in_different_orders_are_refused(ranks, tmp_path):
    ranks(2, swap_the_backward_passes, tmp_path)


def generate_unevenly(folder):
    base = saved("qwen3_moe", folder)
    options = {"use_cache": True, "output_router_logits": False}
    plain = load(base, **options).to(zs.device())
    with zs.ZeroInit(divided(2)):
        model = load(base, **options)
    prompt = torch.tensor([[5, 7 + zs.rank()]], device=zs.device())
    count = 3 + 4 * zs.rank()
    ours, theirs = (
        net.generate(prompt, min_new_tokens=count, max_new_tokens=count) for net in (model, plain)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.gpu
def test_ranks_generate_different_lengths(ranks, tmp_path):
    ranks(2, generate_unevenly, tmp_path)


def refuse(folder):
    base = saved("mixtral", folder)
    with pytest.raises(zs.Error, match=r"autoep_size.*12 experts"), zs.ZeroInit(divided(5)):
        load(base)
    with zs.ZeroInit(divided(5)):
        dense = families.llama()
    with pytest.raises(zs.Error, match="LlamaForCausalLM has no stacks"):
        zs.Engine(dense, divided(5))


def test_a_wrong_degree_and_a_dense_model_are_refused(ranks, tmp_path):
    ranks(5, refuse, tmp_path)


def adapt_with_peft(family, codes, degree, folder):
    base, config = saved(family, folder), divided(degree, zeroshard={"quantize_frozen": codes})
    lora = peft.LoraConfig(
        r=3, target_modules=["o_proj"], target_parameters=STACKS, init_lora_weights=False
    )
    with zs.ZeroInit(config):
        model = peft.get_peft_model(load(base), copy.deepcopy(lora))
    zs.shard(model)
    stack = zs.info(model.get_base_model().model.layers[1].mlp.experts.get_base_layer().down_proj)
    assert stack.bytes <= stack.numel * {"nf4": 0.57, "int8": 1.2, "none": 4}[codes]
    plain = peft.get_peft_model(load(base), lora).to(zs.device())
    plain.load_state_dict(model.state_dict())
    with assert_trains_alike(model, plain, config):
        model.save_pretrained(folder / "ours")
        folders.first_rank(lambda: plain.save_pretrained(folder / "stock"))
        ours, stock = (folder / each / "adapter_model.safetensors" for each in ("ours", "stock"))
        folders.assert_same_tensors(folders.tensors_in(ours)[0], folders.tensors_in(stock)[0], 1e-5)
        zeroshard.hf.save_pretrained(model, folder / "merged", merge=True)
    expected = peft.PeftModel.from_pretrained(
        load(base), folder / "stock", torch_device="cpu"
    ).merge_and_unload()
    torch.testing.assert_close(load(folder / "merged").state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("family", "codes", "degree"),
    [pytest.param("gpt_oss", "nf4", 2, marks=pytest.mark.gpu), ("qwen3_moe", "int8", 1)],
)
def test_quantized_stacks_take_pefts_adapters(ranks, tmp_path, family, codes, degree):
    ranks(2, adapt_with_peft, family, codes, degree, tmp_path)


def adapt_with_ours(family, folder):
    base, config = saved(family, folder), divided(2, optimizer={"params": {"lr": 0.03}})
    with zs.ZeroInit(config):
        model = load(base)
    zs.add_lora(model, 3, targets=[*STACKS, "o_proj"])
    engine = zs.Engine(model, config)
    for step in range(3):
        engine.backward(loss_of(model, step, zs.rank()))
        engine.step()
    checkpoint = engine.save_checkpoint(folder / "run")
    folders.first_rank(lambda: zs.consolidate(checkpoint, folder / "adapters"))
    folders.first_rank(lambda: zs.consolidate(checkpoint, folder / "merged", merge=True))
    with zs.ZeroInit():
        again = load(base)
    zs.load_lora(again, folder / "adapters")
    others = [
        peft.PeftModel.from_pretrained(load(base), folder / "adapters", torch_device="cpu"),
        load(folder / "merged"),
    ]
    with torch.no_grad():
        expected = loss_of(model, 5, 0)
        assert abs(expected - loss_of(load(base).to(zs.device()), 5, 0)) > 1e-2
        for other in (again, *(each.to(zs.device()) for each in others)):
            torch.testing.assert_close(loss_of(other, 5, 0), expected)
        name = "model.layers.1.mlp.experts.down_proj"
        torch.testing.assert_close(model.get_parameter(name) + 0, others[1].get_parameter(name))


@pytest.mark.parametrize("family", [pytest.param("gpt_oss", marks=pytest.mark.gpu), "mixtral"])
def test_our_adapters_on_stacks_export_for_peft_and_merge(ranks, tmp_path, family):
    ranks(2, adapt_with_ours, family, tmp_path)


def parametrize_for_one_pass():
    layer = torch.nn.Linear(3, 3).to(zs.device())
    with zs.Engine(layer, {"optimizer": {"type": "SGD"}}) as engine:
        # As PEFT does to a parameter that is no stack. The weight then comes after the bias.
        parametrize = torch.nn.utils.parametrize
        parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
        loss = layer(torch.ones(3, device=zs.device())).sum()
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
        engine.backward(loss)
        assert engine.step().applied


def test_a_parameter_may_move_within_its_module(ranks):
    ranks(2, parametrize_for_one_pass)


def train_under_the_trainer(folder, config):
    if config:
        zeroshard.hf.enable(config)
    draw = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 53, (9,), generator=draw) for _ in range(12)]
    arguments = hf.TrainingArguments(
        folder / "run", use_cpu=True, max_steps=3, per_device_train_batch_size=1, logging_steps=1,
        gradient_accumulation_steps=2, learning_rate=1e-2, save_strategy="no",
    )  # fmt: skip
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = hf.Trainer(load(folder / "base"), arguments, train_dataset=data)
    trainer.train()
    return [line[key] for line in trainer.state.log_history[:3] for key in ("loss", "grad_norm")]


def test_the_stock_trainer_gets_the_results_of_ddp(ranks, tmp_path):
    ranks(1, mixtures.save, "qwen3_moe", tmp_path / "base")
    ours, stock = (ranks(2, train_under_the_trainer, tmp_path, each) for each in (divided(2), None))
    assert ours == pytest.approx(stock, rel=1e-4)


def plan(folder, *flags):
    command = ["zeroshard", "plan", "--json", "--model", folder, *map(str, flags)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@pytest.mark.parametrize("family", [*mixtures.SIZES, "qwen2_moe"])
def test_plan_counts_the_parameters_of_the_default_config(tmp_path, family):
    config = hf.AutoConfig.for_model(family)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    assert plan(tmp_path)["parameters"] == model.num_parameters()


def test_plan_recommends_a_degree_by_the_tokens(tmp_path):
    hf.Qwen3MoeConfig().save_pretrained(tmp_path)
    short, long = (plan(tmp_path, "-n", 24, "--seq-len", each) for each in (1024, 200_000))
    assert (short["recommended_expert_size"], long["recommended_expert_size"]) == (8, 1)
    peak = plan(tmp_path, "-n", 24, "--seq-len", 1024, "--ep", 8)["peak"]
    assert peak["total_bytes"] < short["peak"]["total_bytes"]


def with_stacked_experts():
    models = Path(sys.modules["transformers"].__file__).parent / "models"
    return sorted(
        name
        for name in hf.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        for file in (
            models / hf.models.auto.configuration_auto.model_type_to_module_name(name)
        ).glob("modeling_*.py")
        if "@use_experts_implementation" in file.read_text()
    )


def sweep(names):
    """Returns the families that could be compared."""
    compared = []

    def loss_of(model, step, rank):
        tokens = torch.arange(3, 7 + 2 * rank).view(1, -1)
        return model(input_ids=tokens, use_cache=False)[0].float().sin().mean()

    for name in names:
        torch.manual_seed(0)
        try:
            plain = tiny.build(name).float().eval()
            with torch.no_grad():
                for each in plain.parameters():
                    each.mul_(0.1)
            loss_of(plain, 0, 0).backward()
        except Exception:  # The small config does not run in transformers itself.
            continue
        plain.zero_grad()
        counts = [len(each.down_proj) for each in plain.modules() if "has_gate" in vars(each)]
        if counts and not any(count % 2 for count in counts):
            print(name, flush=True)
            assert_trains_alike(copy.deepcopy(plain), plain, divided(2), 1e-3, 1, loss_of).close()
            compared.append(name)
    return compared


@pytest.mark.full
def test_every_family_with_stacked_experts(ranks):
    names = with_stacked_experts()
    compared = ranks(2, sweep, names, seconds=1800)
    print(f"{len(compared)} of {len(names)} compared. Left: {sorted(set(names) - set(compared))}")
    assert len(compared) > len(names) / 2
