"""Our models against those of transformers."""

import json
import sys
from pathlib import Path

import numpy
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

ROOT = Path(__file__).parents[2]
GPT2 = "openai-community/gpt2"


def download(name):
    """Into the local cache, where zeroshard finds it by name."""
    patterns = ["config.json", "model.safetensors", "tokenizer*", "vocab.json", "merges.txt"]
    snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"])
    return name


def expect_same(run, folder, source, model, inputs, logits, loss):
    save_file(
        {name: value.contiguous().clone() for name, value in inputs.items()},
        folder / "inputs.safetensors",
    )
    run("zeroshard", "launch", "-n", 2, "zeroshard_interop", "model", source, folder)
    ours = load_file(folder / "logits.safetensors")["logits"].float()
    print("largest difference in logits", (ours - logits).abs().max().item())
    torch.testing.assert_close(ours, logits.detach(), rtol=0, atol=1e-4)

    loss.backward()
    gradients, report = type(model).from_pretrained(folder / "gradients", output_loading_info=True)
    assert not any(report.values()), report
    largest = max(p.grad.norm() for p in model.parameters() if p.grad is not None)
    for (name, parameter), found in zip(model.named_parameters(), gradients.parameters()):
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        # The second term is for gradients that are zero but for rounding, such as a key's bias.
        assert (found - expected).norm() <= 1e-3 * expected.norm() + 1e-6 * largest, name


def expect_same_language_model(run, folder, source):
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (2, 17))
    inputs = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
    logits = model(inputs["tokens"]).logits
    loss = cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())
    expect_same(run, folder, source, model, inputs, logits, loss)


@pytest.mark.parametrize("form", ["safetensors", "indexed safetensors", "bin", "indexed bin"])
def test_a_tiny_encoder_decoder_as_python_saves_it(run, tmp_path, form):
    torch.manual_seed(0)
    encoder = hf.ViTConfig(
        image_size=8,
        patch_size=4,
        num_hidden_layers=1,
        hidden_size=8,
        num_attention_heads=2,
        intermediate_size=16,
        initializer_range=0.3,
    )
    decoder = hf.GPT2Config(
        vocab_size=32,
        n_positions=16,
        n_embd=8,
        n_layer=1,
        n_head=2,
        initializer_range=0.3,
        bos_token_id=1,
        eos_token_id=2,
    )
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    config.decoder_start_token_id, config.pad_token_id = 1, 2
    model = hf.VisionEncoderDecoderModel(config).eval()
    source = tmp_path / "source"
    model.save_pretrained(source, max_shard_size=3000 if "indexed" in form else "1GB")
    if "bin" in form:
        for path in source.glob("*.safetensors"):
            torch.save(load_file(path), source / f"pytorch_{path.stem}.bin")
            path.unlink()
        for path in source.glob("*.index.json"):
            index = (
                path.read_text()
                .replace('"model-', '"pytorch_model-')
                .replace(".safetensors", ".bin")
            )
            path.unlink()
            (source / "pytorch_model.bin.index.json").write_text(index)
            break

    inputs = {
        "images": torch.randn(2, 3, 8, 8),
        "tokens": torch.randint(32, (2, 5)),
        "labels": torch.randint(32, (2, 5)),
    }
    inputs["labels"][1, 3:] = -100
    logits = model(pixel_values=inputs["images"], decoder_input_ids=inputs["tokens"]).logits
    loss = model(pixel_values=inputs["images"], labels=inputs["labels"]).loss
    expect_same(run, tmp_path, source, model, inputs, logits, loss)


def test_a_llama_with_llama3_scaling_and_an_untied_head(run, tmp_path):
    rope = {
        "rope_type": "llama3",
        "rope_theta": 100.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
    config = hf.LlamaConfig(
        vocab_size=33,
        hidden_size=48,
        intermediate_size=21,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        rope_parameters=rope,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path / "source")
    expect_same_language_model(run, tmp_path, tmp_path / "source")


def save_edited(folder, model_type, changes):
    """Saves a tiny model, and then edits its config as a user would. None removes a key."""
    sizes = {
        "vocab_size": 33,
        "hidden_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 32,
        "intermediate_size": 16,
    }
    config = hf.AutoConfig.for_model(
        model_type, initializer_range=0.3, bos_token_id=None, eos_token_id=None, **sizes
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    edited = {**json.loads((folder / "config.json").read_text()), **changes}
    kept = {key: value for key, value in edited.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EDITS = {
    "rope_scaling beside rope_parameters": (
        "llama",
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 50.0},
    ),
    "llama3 scaling without its context": ("llama", {"rope_scaling": LLAMA3}),
    "the aliases of GPT-2": (
        "gpt2",
        {
            **dict.fromkeys(["n_layer", "n_embd", "n_positions"]),
            "num_hidden_layers": 1,
            "hidden_size": 24,
            "max_position_embeddings": 32,
            "num_attention_heads": 3,
        },
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_config_means_what_it_means_to_transformers(run, tmp_path, edit):
    expect_same_language_model(run, tmp_path, save_edited(tmp_path / "source", *EDITS[edit]))


@pytest.mark.parametrize(("key", "value"), [("is_causal", False), ("partial_rotary_factor", 0.5)])
def test_a_key_that_we_lack_is_refused(refusal, tmp_path, key, value):
    folder = save_edited(tmp_path, "llama", {key: value})
    assert key in refusal("zeroshard", "generate", "--model", folder, "--ids", 3)


@pytest.mark.parametrize(
    ("kind", "is_padded"), [("llama", True), ("llama", False), ("gpt2", True), ("gpt2", False)]
)
def test_padded_and_packed_batches(run, tmp_path, kind, is_padded):
    torch.manual_seed(0)
    sizes = {"hidden_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 53}
    config = hf.AutoConfig.for_model(kind, **sizes, initializer_range=0.3, use_cache=False)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path / "model")
    inputs = {"tokens": torch.randint(53, (3, 6)), "labels": torch.randint(53, (3, 6))}
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
    if is_padded:
        inputs["mask"], inputs["labels"][mask == 0] = mask, -100
        logits = model(inputs["tokens"], attention_mask=mask).logits * mask[..., None]
    else:
        inputs["positions"] = torch.tensor(
            [[0, 1, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5], [0, 0, 1, 2, 0, 1]]
        )
        logits = model(inputs["tokens"], position_ids=inputs["positions"]).logits
    loss = cross_entropy(logits.flatten(0, 1), inputs["labels"].flatten())
    expect_same(run, tmp_path, tmp_path / "model", model, inputs, logits, loss)


def test_generate_stops_where_the_generation_config_says(run, tmp_path):
    def theirs():
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
        return model.generate(torch.tensor([[3]]), max_new_tokens=8)[0].tolist()

    save_edited(tmp_path, "llama", {})
    hf.GenerationConfig(eos_token_id=[theirs()[3]]).save_pretrained(tmp_path)
    ours = run("zeroshard", "generate", "--model", tmp_path, "--ids", 3, "--temperature", 0)
    assert [int(word) for word in ours.split()] == theirs()


@pytest.mark.parametrize("name", [GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.full
def test_real_language_models(run, tmp_path, name):
    expect_same_language_model(run, tmp_path, download(name))


@pytest.mark.full
def test_real_vit(run, tmp_path):
    name = download("google/vit-base-patch16-224")
    model = hf.ViTForImageClassification.from_pretrained(name).eval()
    torch.manual_seed(0)
    inputs = {"images": torch.rand(1, 3, 224, 224), "labels": torch.tensor([7])}
    logits = model(inputs["images"]).logits
    expect_same(run, tmp_path, name, model, inputs, logits, cross_entropy(logits, inputs["labels"]))


@pytest.mark.full
def test_fine_tuned_gpt2_has_the_validation_loss_that_we_reported(run, tmp_path):
    script = (sys.executable, ROOT / "tools/tokens.py")
    text = tmp_path / "text.txt"
    text.write_text("".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md"))))
    run(*script, "file", download(GPT2), text, tmp_path / "tokens.npy")
    run(
        "zeroshard",
        "train",
        "-n",
        2,
        "--model",
        GPT2,
        "--data",
        tmp_path / "tokens.npy",
        "--steps",
        3,
        "--seq-len",
        64,
        "--batch-size",
        2,
        "--lr",
        1e-4,
        "--val-sequences",
        3,
        "--out",
        tmp_path / "run",
    )
    run("zeroshard", "consolidate", tmp_path / "run", tmp_path / "model", "--max-file-gb", 0.3)
    reported = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["val_loss"]

    tokens = torch.from_numpy(numpy.load(tmp_path / "tokens.npy").astype("int64"))
    held_out = tokens[-int(len(tokens) * 0.05) :].unfold(0, 65, 64)[:3]
    tuned, original = (
        hf.GPT2LMHeadModel.from_pretrained(path).eval() for path in (tmp_path / "model", GPT2)
    )
    with torch.no_grad():
        assert tuned(held_out, labels=held_out).loss.item() == pytest.approx(reported, abs=1e-4)
        assert original(held_out, labels=held_out).loss.item() != pytest.approx(reported, abs=1e-2)
        prompt = run(*script, "encode", GPT2, "The engine")
        expected = tuned.generate(
            torch.tensor([[int(word) for word in prompt.split()]]), max_new_tokens=5
        )
    ids = run(
        "zeroshard",
        "generate",
        "--model",
        tmp_path / "model",
        "--ids",
        prompt,
        "--temperature",
        0,
        "--max-new-tokens",
        5,
    )
    assert [int(word) for word in ids.splitlines()[-1].split()] == expected[0].tolist()
    assert run(*script, "decode", GPT2, stdin=ids).startswith("The engine")
