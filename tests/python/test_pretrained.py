"""transformers' from_pretrained inside a scope."""

import contextlib
import copy
import io

import families
import huggingface_hub
import memory
import peft
import pytest
import torch
import transformers as hf
import twin

import zeroshard as zs

VIT, GPT2 = "google/vit-base-patch16-224", "distilbert/distilgpt2"


def download(*names):
    for name in names:
        huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])


def assert_same_weights(model, plain, skipped=()):
    assert [name for name, _ in model.named_parameters()] == list(dict(plain.named_parameters()))
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters()):
        shard = zs.info(ours)
        expected = theirs.detach().flatten()[shard.offset :][: shard.numel]
        own = zs.local_shard(ours).cpu()
        assert any(part in name for part in skipped) or torch.equal(own, expected), name


def load_within_a_shard(dtype):
    kind = hf.GPT2LMHeadModel
    zs.Mesh().any(False)
    with memory.growth() as grown, zs.ZeroInit():
        model = kind.from_pretrained(GPT2, dtype=dtype)
    assert grown.peak < memory.shard_bytes(model) + 64 * memory.MIB
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same_weights(model, kind.from_pretrained(GPT2, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_rank_holds_its_shard_and_ties_are_kept(ranks, dtype):
    download(GPT2)
    ranks(3, load_within_a_shard, dtype)


def compose_an_encoder_decoder():
    # transformers looks for this key in a config that it reads itself, and GPT-2's lacks it.
    def compose(encoder, decoder):
        config = hf.AutoConfig.from_pretrained(decoder, add_cross_attention=True)
        config.is_decoder = True
        kind = hf.VisionEncoderDecoderModel
        return kind.from_encoder_decoder_pretrained(encoder, decoder, decoder_config=config)

    with zs.ZeroInit():
        model = compose(VIT, GPT2)
        with zs.ZeroInit(dtype=torch.bfloat16):
            inner = hf.GPT2LMHeadModel.from_pretrained(GPT2)
    ids = [zs.info(each).id for each in (*model.parameters(), *inner.parameters())]
    assert len(set(ids)) == len(ids)
    assert all(each.tolist() == ids for each in zs.Mesh().all_gather(torch.tensor(ids)))
    assert {each.dtype for each in inner.parameters()} == {torch.bfloat16}
    plain = compose(VIT, GPT2)
    assert_same_weights(model, plain, skipped=("cross", "pooler"))
    plain.load_state_dict(model.state_dict())
    draw = torch.Generator().manual_seed(0)
    batch = {
        "pixel_values": torch.randn(1, 3, 224, 224, generator=draw),
        "decoder_input_ids": torch.randint(50000, (1, 5), generator=draw),
    }
    with torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, plain(**batch).logits)


@pytest.mark.full
def test_real_models_compose_in_nested_scopes(ranks):
    download(VIT, GPT2)
    ranks(2, compose_an_encoder_decoder)


def load_and_train(folder, name):
    build, draw_batch = families.FAMILIES[name]
    kind = type(build())
    with zs.ZeroInit(twin.config(3)):
        model = kind.from_pretrained(folder)
    plain = kind.from_pretrained(folder)
    assert_same_weights(model, plain)
    with zs.Engine(model, twin.config(3)) as engine:
        twin.train_beside(engine, model, plain.to(zs.device()), draw_batch)


def save_plain(folder, name):
    families.FAMILIES[name][0]().save_pretrained(folder, max_shard_size="20KB")


# Mixtral's experts are merged as they are loaded, and ResNet has buffers.
@pytest.mark.parametrize("name", ["mixtral", "resnet", pytest.param("t5", marks=pytest.mark.gpu)])
def test_a_loaded_model_trains_like_its_plain_twin(ranks, tmp_path, name):
    ranks(1, save_plain, tmp_path, name)
    ranks(2, load_and_train, tmp_path, name)


def refuse_what_would_be_whole_or_wrong(folder):
    load = hf.LlamaForCausalLM.from_pretrained
    with pytest.raises(zs.Error, match="device_map"), zs.ZeroInit():
        load(folder, device_map="cpu")
    with pytest.raises(zs.Error, match="Bnb8BitHfQuantizer"), zs.ZeroInit():
        load(folder, quantization_config=hf.BitsAndBytesConfig(load_in_8bit=True))


def test_placing_and_quantizing_are_refused(ranks, tmp_path):
    ranks(1, save_plain, tmp_path, "llama")
    ranks(2, refuse_what_would_be_whole_or_wrong, tmp_path)


def leave_weights_whole(folder, way):
    with zs.ZeroInit():
        model = hf.LlamaForCausalLM.from_pretrained(folder)
    make = {
        "reference": lambda: hf.LlamaForCausalLM.from_pretrained(folder),
        "copy": lambda: copy.deepcopy(model),
        "average": lambda: torch.optim.swa_utils.AveragedModel(model),
        "resize": lambda: model.resize_token_embeddings(61, mean_resizing=False) and model,
    }[way]
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        with zs.ZeroInit():
            assert all(zs.info(each) for each in make().parameters())
        assert "zeroshard" not in printed.getvalue()
        model.resize_token_embeddings(67) if way == "resize" else make()
    return printed.getvalue()


@pytest.mark.parametrize("way", ["reference", "copy", "average", "resize"])
def test_weights_are_never_silently_whole(ranks, tmp_path, way):
    ranks(1, save_plain, tmp_path, "llama")
    assert ranks(2, leave_weights_whole, tmp_path, way).count("whole on every rank") == 1


def save_in_bf16(folder):
    families.llama().bfloat16().save_pretrained(folder)


def train_from_bf16(folder):
    with zs.ZeroInit():
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
    plain = hf.AutoModelForCausalLM.from_pretrained(folder).to(zs.device())
    start = torch.nn.utils.parameters_to_vector(plain.parameters()).float()
    masters = [each.detach().float() for each in plain.parameters()]
    optimizer = torch.optim.AdamW(masters, 1e-5, weight_decay=0)
    config = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-5}}, "gradient_clipping": 0}
    with zs.Engine(model, config) as engine:
        for step in range(5):
            engine.backward(model(**twin.batch_of(families.text, step, zs.rank())).loss)
            engine.step()
            plain.zero_grad()
            for rank in range(2):
                (plain(**twin.batch_of(families.text, step, rank)).loss / 2).backward()
            for master, parameter in zip(masters, plain.parameters()):
                master.grad = parameter.grad.float()
            optimizer.step()
            for master, parameter in zip(masters, plain.parameters()):
                parameter.data.copy_(master)
        assert model.dtype == torch.bfloat16 and "sharded" in repr(model.lm_head.weight)
        ours = torch.nn.utils.parameters_to_vector(engine.state_dict().values())
    expected = torch.nn.utils.parameters_to_vector(masters)
    assert (ours - expected).norm() < 0.02 * (expected - start).norm()


@pytest.mark.gpu
def test_a_bf16_folder_trains_with_masters_though_the_config_is_silent(ranks, tmp_path):
    ranks(1, save_in_bf16, tmp_path)
    ranks(2, train_from_bf16, tmp_path)


def save_pinning_models(folder):
    experts = {"moe_intermediate_size": 7, "moe_num_experts": 5, "moe_k": 2}
    config = hf.Ernie4_5_MoeConfig(**families.DECODER, **experts, moe_layer_start_index=0)
    hf.Ernie4_5_MoeModel(config).save_pretrained(folder / "strict")
    families.t5().save_pretrained(folder / "in-fp16")


def keep_pins(folder):
    for name, key in (("strict", "bf16"), ("in-fp16", "fp16"), ("in-fp16", "bf16")):
        config = {key: {"enabled": True}}
        dtype = torch.float16 if key == "fp16" else torch.bfloat16
        plain = hf.AutoModel.from_pretrained(folder / name, dtype=dtype)
        expected = [each.dtype for each in plain.parameters()]
        assert (torch.float32 in expected) == ((name, key) != ("in-fp16", "bf16"))
        for scope in (zs.ZeroInit(config), zs.ZeroInit(), zs.ZeroInit.Pause()):
            with scope:
                model = hf.AutoModel.from_pretrained(folder / name)
            with zs.Engine(model, config):
                assert [each.dtype for each in model.parameters()] == expected
                assert_same_weights(model, plain)
        with zs.ZeroInit(config):
            built = hf.AutoModel.from_config(plain.config, dtype=torch.float32)
        with zs.Engine(built, config):
            assert [each.dtype for each in built.parameters()] == expected


def test_what_a_model_pins_to_fp32_stays_there(ranks, tmp_path):
    ranks(1, save_pinning_models, tmp_path)
    ranks(2, keep_pins, tmp_path)


def save_adapter(folder):
    save_plain(folder / "base", "llama")
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False)
    base = hf.LlamaForCausalLM.from_pretrained(folder / "base")
    peft.get_peft_model(base, config).save_pretrained(folder / "adapter")


def load_adapter(folder):
    with zs.ZeroInit():
        model = hf.AutoModelForCausalLM.from_pretrained(folder / "adapter")
    assert_same_weights(model, hf.AutoModelForCausalLM.from_pretrained(folder / "adapter"))


def test_an_adapters_folder_loads_with_its_base(ranks, tmp_path):
    ranks(1, save_adapter, tmp_path)
    ranks(3, load_adapter, tmp_path)


def load_a_diffusion_model(folder):
    import diffusers

    kind = diffusers.AutoencoderKL
    if zs.rank() == 0:
        saved = kind(block_out_channels=(7,), norm_num_groups=7)
        saved.save_pretrained(folder / "one")
        saved.save_pretrained(folder / "many", max_shard_size="5KB")
    zs.Mesh().any(False)
    for name, dtype in (("one", torch.float32), ("many", torch.bfloat16)):
        with zs.ZeroInit():
            model = kind.from_pretrained(folder / name, torch_dtype=dtype)
        assert_same_weights(model, kind.from_pretrained(folder / name, torch_dtype=dtype))
    kind._keep_in_fp32_modules = ["quant_conv"]
    with zs.ZeroInit({"bf16": {"enabled": True}}):
        model = kind.from_pretrained(folder / "one")
    plain = kind.from_pretrained(folder / "one", torch_dtype=torch.bfloat16)
    assert {each.dtype for each in plain.parameters()} == {torch.bfloat16, torch.float32}
    assert [each.dtype for each in model.parameters()] == [
        each.dtype for each in plain.parameters()
    ]
    assert_same_weights(model, plain)


def test_a_model_of_diffusers_loads_sharded(ranks, tmp_path):
    ranks(3, load_a_diffusion_model, tmp_path)


def load_fp8_with_no_config(folder):
    model = families.llama()
    state = model.state_dict()
    name = "model.layers.0.mlp.up_proj.weight"
    codes = state[name].to(torch.float8_e4m3fn)
    state |= {name: codes, f"{name}_scale_inv": torch.full((1, 1), 3.0)}
    # The codes and their scales are in different files.
    model.save_pretrained(folder, state_dict=state, max_shard_size=1)
    with zs.ZeroInit():
        loaded = hf.LlamaForCausalLM.from_pretrained(folder)
    assert torch.equal(loaded.get_parameter(name).cpu(), codes.float() * 3)


def test_fp8_codes_are_decoded_though_the_config_is_silent(ranks, tmp_path):
    ranks(1, load_fp8_with_no_config, tmp_path)


def overwrite_before_reading(folder):
    config = {"zeroshard": {"quantize_frozen": "int8"}}
    hf.LlamaForCausalLM(hf.LlamaConfig(**{**families.DECODER, "vocab_size": 999})).save_pretrained(
        folder
    )
    with zs.ZeroInit(config):
        model = hf.LlamaForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").write_bytes(bytes(10**6))
    with pytest.raises(zs.Error, match=r"model\.safetensors.* has changed"):
        zs.Engine(model, config)


def test_a_file_that_changes_before_it_is_read_is_an_error(ranks, tmp_path):
    ranks(1, overwrite_before_reading, tmp_path)
