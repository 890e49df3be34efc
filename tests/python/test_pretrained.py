"""transformers' from_pretrained inside a scope."""

import families
import huggingface_hub
import memory
import pytest
import torch
import transformers as hf
import twin

import zeroshard as zs

VIT, GPT2 = "google/vit-base-patch16-224", "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def downloaded():
    for name in (VIT, GPT2):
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
def test_a_rank_holds_its_shard_and_ties_are_kept(ranks, downloaded, dtype):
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


def test_real_models_compose_in_nested_scopes(ranks, downloaded):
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


def refuse_a_device_map(folder):
    with pytest.raises(zs.Error, match="device_map"), zs.ZeroInit():
        hf.LlamaForCausalLM.from_pretrained(folder, device_map="cpu")


def test_weights_are_never_silently_whole(ranks, tmp_path):
    ranks(1, save_plain, tmp_path, "llama")
    ranks(2, refuse_a_device_map, tmp_path)
