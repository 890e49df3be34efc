"""The switches for long sequences, on transformers' models beside a plain twin."""

import copy
import pickle

import families
import memory
import peft
import pytest
import simulator
import torch
import transformers as hf
import twin
from conftest import SIMULATED
from test_trainer import samples
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import zeroshard as zs
import zeroshard.hf

EVERY_SWITCH = dict.fromkeys(("tiled_loss", "tiled_mlp", "offload_activations"), True)
# Three ranks cut the queries of one key head apart.
SIZES = {**families.DECODER, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "use_cache": False}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"final_logit_softcapping": 1.5, "sliding_window": 5},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {"partial_rotary_factor": 0.4},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 24},
    "qwen3_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "output_router_logits": True,
    },
}


def build(name):
    if name == "lora":
        adapters = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(build("llama"), adapters)
    if name == "gpt2":
        return hf.GPT2LMHeadModel(families.gpt2_config(use_cache=False, num_attention_heads=4))
    config = hf.AutoConfig.for_model(name, **SIZES | MODELS[name])
    attention = "eager" if name in ("gemma2", "gpt_oss") else None
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def batch_of(step, group):
    """Plain, padded, packed, and shorter than the group. Only the first third has labels."""
    length = (23, 29, 28, 2)[step] + group
    draw = torch.Generator().manual_seed(10 * step + group)
    tokens = torch.randint(3, families.VOCABULARY, (2, length), generator=draw)
    places = torch.arange(length).unsqueeze(0)
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(places > 1 + length // 3, -100)}
    if step == 1:
        batch["attention_mask"] = torch.cat([places >= 4, places < length - 7]).long()
        batch["num_items_in_batch"] = torch.tensor(50)
    if step == 2:
        batch["position_ids"] = torch.cat([places % 9, places % 17])
    return {name: each.to(zs.device()) for name, each in batch.items()}


def pair_of(make, config):
    torch.manual_seed(0)
    with zs.ZeroInit(config):
        model = make()
    return model.train(), twin.plain_copy(make, model).train()


def assert_same_gradients(model, plain, config, steps=range(4), tolerance=1e-4):
    with zs.Engine(model, config) as engine:
        mesh = engine.mesh()
        for step in steps:
            loss = model(**batch_of(step, mesh.data_rank())).loss
            engine.backward(loss)
            losses = [plain(**batch_of(step, group)).loss for group in range(mesh.data_size())]
            (sum(losses) / len(losses)).backward()
            assert loss.item() == pytest.approx(losses[mesh.data_rank()].item(), rel=tolerance)
            pairs = zip(model.parameters(), plain.named_parameters(), strict=True)
            largest = max(each.grad.norm() for each in plain.parameters() if each.grad is not None)
            for ours, (name, theirs) in pairs:
                if theirs.grad is not None:
                    gap = (engine.gradient(ours) - theirs.grad).norm()
                    assert gap <= tolerance * (theirs.grad.norm() + 1e-2 * largest), (step, name)
            engine.zero_grad()
            plain.zero_grad()


def lengths_in_attention(model):
    """A hook would keep the sequences whole."""
    attention = next(each for each in model.modules() if type(each).__name__.endswith("Attention"))
    lengths, forward = [], attention.forward

    def noting(*arguments, **options):
        output = forward(*arguments, **options)
        lengths.append(output[0].shape[1])
        return output

    attention.forward = noting
    return lengths


def train_families(names, degree, switches, stage=3):
    config = twin.config(stage, zeroshard=switches, sequence_parallel_size=degree)
    for name in names:
        model, plain = pair_of(lambda: build(name), config)  # noqa: B023
        lengths = lengths_in_attention(model)
        assert_same_gradients(model, plain, config)
        assert lengths[0] == -(-(23 + zs.rank() // degree) // degree), name


def test_every_switch_gives_the_twins_loss_and_gradients(ranks):
    ranks(3, train_families, [*MODELS, "gpt2", "lora"], 3, EVERY_SWITCH)


@pytest.mark.gpu
def test_two_groups_train_on_their_own_batches(ranks):
    ranks(4, train_families, ["llama"], 2, EVERY_SWITCH)


@pytest.mark.full
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("switch", [None, *EVERY_SWITCH])
def test_each_switch_alone_gives_the_twins_gradients(ranks, switch, stage):
    ranks(
        2,
        train_families,
        [*MODELS, "gpt2", "lora"],
        1 if switch else 2,
        {switch: True} if switch else {},
        stage,
    )


class LargestResult(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def write_then_read(logits, labels):
    rows = logits.view(-1, logits.shape[-1])
    logits[..., 0] = -5.0
    return functional.cross_entropy(rows, labels.view(-1))


def copy_then_write(logits, _):
    doubled, shifted = logits * 2, logits[:, :-1].contiguous()
    logits[..., 0] = -5.0
    return doubled.square().mean() + shifted.square().mean()


USES = [
    lambda logits, labels: logits.log_softmax(-1)[..., 3].mean(),
    lambda logits, labels: functional.cross_entropy(
        logits[:, :-1].flatten(0, 1) / 2, labels[:, 1:].flatten()
    ),
    lambda logits, labels: functional.cross_entropy(
        logits[labels > 9], labels[labels > 9], label_smoothing=0.1
    ),
    lambda logits, labels: Square.apply(logits).mean(),
    write_then_read,
    copy_then_write,
]


def read_logits():
    config = twin.config(3, zeroshard={"tiled_loss": True})
    model, plain = pair_of(lambda: build("gemma2"), config)
    tokens = batch_of(0, 0)["input_ids"]
    with zs.Engine(model, config) as engine:
        for index, use in enumerate(USES):
            losses = [use(net(tokens).logits * 1, tokens) for net in (model, plain)]
            engine.backward(losses[0])
            losses[1].backward()
            torch.testing.assert_close(*losses, msg=f"use {index}")
            for name in ("lm_head.weight", "model.norm.weight"):
                found = engine.gradient(model.get_parameter(name))
                torch.testing.assert_close(
                    found, plain.get_parameter(name).grad, msg=f"use {index}"
                )
            engine.zero_grad()
            plain.zero_grad()
        # A program may read them after the step, and on one rank alone.
        output = model(tokens, labels=tokens)
        engine.backward(output.loss)
        assert engine.step().applied
        if zs.rank() == 0:
            expected = plain(tokens).logits.detach()
            torch.testing.assert_close(pickle.loads(pickle.dumps(output.logits.detach())), expected)
            assert output.logits.argmax(-1).tolist() == expected.argmax(-1).tolist()
        plain.load_state_dict(engine.state_dict())
        generated = [
            net.generate(tokens, max_new_tokens=3, do_sample=False) for net in (model, plain)
        ]
        assert torch.equal(*generated)
    torch.testing.assert_close(copy.deepcopy(model)(tokens).logits, plain(tokens).logits)


def test_a_program_that_reads_tiled_logits_gets_their_values(ranks):
    ranks(2, read_logits)


def with_hooks(model, tokens):
    features, block = [], model.model.layers[0]
    late = torch.arange(tokens.shape[1]).unsqueeze(1) > 19
    with (
        block.mlp.down_proj.register_forward_hook(lambda *call: features.append(call[2])),
        block.input_layernorm.register_forward_hook(lambda *call: call[2] * late),
    ):
        loss = model(tokens, labels=tokens).loss
        yield loss + features[0].square().mean()


def with_attack_on_inputs(model, tokens):
    embedded = model.get_input_embeddings()(tokens)
    (slope,) = torch.autograd.grad(model(inputs_embeds=embedded, labels=tokens).loss, embedded)
    yield model(inputs_embeds=embedded + slope, labels=tokens).loss


def with_cache(model, tokens):
    cache = hf.DynamicCache()
    model(tokens[:, :9], past_key_values=cache, use_cache=True)
    yield model(tokens[:, 9:], labels=tokens[:, 9:], past_key_values=cache, use_cache=True).loss


def reach_inside():
    tokens = batch_of(0, 0)["input_ids"]
    for config in ({"sequence_parallel_size": 2}, {"zeroshard": EVERY_SWITCH}):
        model, plain = pair_of(lambda: build("llama"), config)
        with zs.Engine(model, config) as engine:
            for program in (with_hooks, with_attack_on_inputs, with_cache):
                # The hooks stay on until the loop's body has run backward.
                for ours, theirs in zip(
                    program(model, tokens), program(plain, tokens), strict=True
                ):
                    engine.backward(ours)
                    theirs.backward()
                    found = [ours, *map(engine.gradient, model.parameters())]
                    expected = [theirs, *(each.grad for each in plain.parameters())]
                    torch.testing.assert_close(found, expected, msg=program.__name__)
                engine.zero_grad()
                plain.zero_grad()
            output = model(tokens, labels=tokens, use_cache=True)
            with pytest.raises(zs.Error, match="returned this cache left it empty"):
                model(tokens, past_key_values=output.past_key_values)
            with pytest.raises(zs.Error, match="register_hook cannot follow the logits"):
                output.logits.register_hook(print)


def test_hooks_caches_and_the_gradients_of_inputs_act_as_on_the_twin(ranks):
    ranks(2, reach_inside)


def count_logits():
    config = twin.config(3, zeroshard={"tiled_loss": True})
    sizes = SIZES | {"vocab_size": 4001}
    model, plain = pair_of(lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)), config)
    tokens = torch.arange(1000, device=zs.device()).view(1, -1)
    with zs.Engine(model, config) as engine, torch.autocast(zs.device().type, torch.bfloat16):
        with LargestResult() as largest:
            loss = model(tokens, labels=tokens).loss
            engine.backward(loss)
        assert largest.elements < 1000 * 4001 / 10
        assert loss.item() == pytest.approx(plain(tokens, labels=tokens).loss.item(), rel=1e-3)
        # The Trainer's divisor is 0 if no rank has a label.
        engine.zero_grad()
        nothing = torch.full_like(tokens, -100)
        engine.backward(model(tokens, labels=nothing, num_items_in_batch=torch.tensor(0)).loss)
        assert not engine.gradient(model.lm_head.weight).any()


def test_the_logits_never_exist_whole_under_autocast(ranks):
    ranks(2, count_logits)


def refuse_models():
    divided, tiled = {"sequence_parallel_size": 2}, {"zeroshard": {"tiled_loss": True}}
    hybrid = hf.AutoConfig.for_model("lfm2", **SIZES, layer_types=["conv", "full_attention"])
    for make, config, words in [
        (families.mamba, divided, "MambaForCausalLM has the layer layers.0, a MambaBlock"),
        (lambda: hf.Lfm2ForCausalLM(hybrid), divided, "layers.0.conv.conv, a Conv1d"),
        (families.t5, divided, "T5ForConditionalGeneration is not a decoder alone"),
        (lambda: torch.nn.Linear(2, 2), tiled, "Linear has no linear head"),
    ]:
        with zs.ZeroInit(config):
            model = make()
        with pytest.raises(zs.Error, match=words):
            zs.Engine(model, config)
    bart = families.FAMILIES["bart"][0]()
    with zs.Engine(bart, tiled), pytest.raises(zs.Error, match="BartForConditionalGeneration does"):
        bart(**batch_of(0, 0))
    llama = build("llama")
    with zs.Engine(llama, divided), pytest.raises(zs.Error, match="rank 1 has another batch"):
        llama(**batch_of(0, zs.rank()))


def test_what_cannot_follow_a_switch_is_refused_by_name(ranks):
    ranks(2, refuse_models)


def evaluate_divided():
    config = twin.config(3, sequence_parallel_size=2)
    model, plain = pair_of(lambda: build("llama"), config)
    with zs.Engine(model.eval(), config), torch.no_grad():
        for group in (0, zs.rank()):
            outputs = [
                net(**batch_of(1, group), output_hidden_states=True) for net in (model, plain)
            ]
            torch.testing.assert_close(
                *([each.loss, each.logits[:, :], *each.hidden_states] for each in outputs)
            )
        prompt = batch_of(0, zs.rank())["input_ids"]
        texts = [net.generate(prompt, max_new_tokens=3, use_cache=True) for net in (model, plain)]
        assert torch.equal(*texts)


def test_evaluation_and_generation_work_with_equal_and_unequal_batches(ranks):
    ranks(2, evaluate_divided)


def train_under_trainer(folder, degree):
    config = {"sequence_parallel_size": degree, "zeroshard": EVERY_SWITCH}
    groups = zs.world_size() // (degree or 1)
    arguments = hf.TrainingArguments(
        str(folder), max_steps=3, gradient_accumulation_steps=2, learning_rate=1e-2,
        adam_epsilon=1e-4, use_cpu=True, disable_tqdm=True,
        per_device_train_batch_size=6 // groups, per_device_eval_batch_size=4 // groups,
        logging_steps=1, eval_strategy="steps", eval_steps=3, save_strategy="no",
        include_num_input_tokens_seen="all",
    )  # fmt: skip
    if degree:
        zeroshard.hf.enable(config)
    torch.manual_seed(0)

    def measure(found):
        return {"rows": len(found.label_ids), "mean": float(abs(found.predictions).mean())}

    trainer = hf.Trainer(
        build("llama"),
        arguments,
        train_dataset=samples(36),
        eval_dataset=samples(11),
        compute_metrics=measure,
    )
    trainer.train()
    keys = ("loss", "grad_norm", "eval_rows", "eval_mean", "num_input_tokens_seen", "total_flos")
    return [line[key] for line in trainer.state.log_history for key in keys if key in line]


def test_the_trainer_gives_a_group_one_batch_and_counts_it_once(ranks, tmp_path):
    expected = ranks(1, train_under_trainer, tmp_path, None)
    assert len(expected) == 14
    assert ranks(4, train_under_trainer, tmp_path, 2) == pytest.approx(expected, abs=1e-5)


def batches_under(trainer_name):
    """The first tokens of the rows that this rank has trained on."""
    config = {"sequence_parallel_size": 2, "train_micro_batch_size_per_gpu": 2}
    rows, seen = [torch.arange(first, first + 9) for first in range(8)], []
    torch.manual_seed(0)
    model = build("llama")

    def loss_of(batch):
        seen.extend(batch[:, 0].tolist())
        return model(batch, labels=batch).loss

    if trainer_name == "deepspeed":
        from zeroshard import deepspeed

        config["optimizer"] = {"type": "AdamW"}
        engine, _, loader, _ = deepspeed.initialize(model=model, config=config, training_data=rows)
        assert engine.train_batch_size() == 4
        for batch in loader:
            engine.backward(loss_of(batch))
            engine.step()
    else:
        import lightning
        from lightning.pytorch.plugins.environments import TorchElasticEnvironment

        from zeroshard.lightning import ZeroShardStrategy

        class Module(lightning.LightningModule):
            def training_step(self, batch, _):
                return loss_of(batch)

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        module = Module()
        module.model = model
        strategy = ZeroShardStrategy(config=config, cluster_environment=TorchElasticEnvironment())
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            strategy=strategy, accelerator="cpu", devices=4, max_epochs=1, **quiet
        )
        trainer.fit(module, torch.utils.data.DataLoader(rows, 2))
    return [each.tolist() for each in zs.Mesh().all_gather(torch.tensor(seen))]


@pytest.mark.full
@pytest.mark.parametrize("trainer_name", ["deepspeed", "lightning"])
def test_the_other_trainers_give_a_group_one_batch(ranks, trainer_name):
    seen = ranks(4, batches_under, trainer_name)
    assert seen[0] == seen[1] and seen[2] == seen[3]
    assert sorted(seen[0] + seen[2]) == list(range(8))


def losses_with_own_adapters(config):
    torch.manual_seed(0)
    with zs.ZeroInit(config):
        model = build("llama")
    zs.add_lora(model.train(), rank=3, targets=["q_proj", "up_proj", "down_proj"])
    losses = []
    with zs.Engine(model, config | {"optimizer": {"type": "SGD", "params": {"lr": 1}}}) as engine:
        for _ in range(3):
            losses.append(model(**batch_of(0, 0)).loss)
            engine.backward(losses[-1])
            engine.step()
    return [each.item() for each in losses]


def train_own_adapters():
    plain = losses_with_own_adapters({})
    assert plain[2] < plain[0] - 0.1
    every = {"sequence_parallel_size": 2, "zeroshard": EVERY_SWITCH}
    assert losses_with_own_adapters(every) == pytest.approx(plain, rel=1e-4)


@pytest.mark.full
def test_adapters_from_add_lora_train_under_every_switch(ranks):
    ranks(2, train_own_adapters)


def save_through_hooks():
    def make():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12)))

    model, plain = pair_of(make, twin.config(3))
    given, packed = torch.ones(3, 1024, device=zs.device()), []

    def pack(tensor):
        packed.append(tensor.numel())
        return tensor.detach().clone()

    with zs.Engine(model, twin.config(3)) as engine:
        for is_cast in (False, False, True):
            hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
            cast = torch.autocast(zs.device().type, torch.bfloat16, is_cast)
            with memory.growth() as grown, hooks, cast:
                loss = model(given).float().sum()
            engine.zero_grad()
            engine.backward(loss)
            with cast:
                (expected,) = torch.autograd.grad(plain(given).float().sum(), plain[0].weight)
            torch.testing.assert_close(engine.gradient(model[0].weight), expected)
        assert set(packed) == {given.numel()}
        assert SIMULATED or grown.peak < 16 * memory.MIB
        with hooks:
            loss = model(given).sum()
        assert engine.step().applied
        with pytest.raises(zs.Error, match="modified by an in-place operation or a step"):
            engine.backward(loss)


def test_saved_tensors_hooks_get_activations_and_no_weight(ranks):
    ranks(2, save_through_hooks)


def peak_of_deep_model(switches):
    config = twin.config(3, zeroshard=switches)
    with zs.ZeroInit(config):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"num_hidden_layers": 24}))
    model.train().gradient_checkpointing_enable()
    tokens = torch.arange(400, device=zs.device()).view(8, -1).repeat(4, 1) % 53
    with zs.Engine(model, config) as engine:
        engine.backward(model(tokens, labels=tokens).loss)
    return simulator.counts()


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="There is no GPU. Run `tools/dev python --simulate`.")
def test_offload_takes_the_blocks_inputs_off_the_device(ranks, tmp_path_factory):
    kept, offloaded = (
        ranks(
            1,
            peak_of_deep_model,
            {"offload_activations": flag},
            ZEROSHARD_SIMULATOR_LOG=tmp_path_factory.mktemp("log"),
        )
        for flag in (False, True)
    )
    assert kept["peak_bytes"] - offloaded["peak_bytes"] > 24 * (1600 * 20 * 4) * 2 / 3
    assert offloaded["host_syncs"] == kept["host_syncs"]
