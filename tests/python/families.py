"""Tiny versions of transformers' model families, with shapes that 2 and 3 ranks do not divide."""

import peft
import torch
import transformers as hf

VOCABULARY = 53
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 20,
    "intermediate_size": 35,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 10,
}
ENCODER = {
    "hidden_size": 20,
    "intermediate_size": 35,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
BART = {
    "vocab_size": VOCABULARY,
    "d_model": 20,
    "dropout": 0.0,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 35 for side in ("encoder", "decoder")},
}


def gpt2_config(**more):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_embd": 20, "n_layer": 2, "n_head": 2, "n_positions": 31, "vocab_size": VOCABULARY}
    return hf.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, **more)


def vit_config():
    return hf.ViTConfig(**ENCODER, image_size=8, patch_size=4, num_labels=5)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def lora():
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def recomputing(reentrant):
    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def captioner():
    decoder = gpt2_config(add_cross_attention=True)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(vit_config(), decoder)
    config.pad_token_id = config.decoder_start_token_id = 0
    return hf.VisionEncoderDecoderModel(config)


def resnet():
    sizes = {"embedding_size": 5, "hidden_sizes": [7, 11], "depths": [1, 1], "num_labels": 5}
    config = hf.ResNetConfig(**sizes, layer_type="basic", hidden_act="silu")
    model = hf.ResNetForImageClassification(config)
    # At a near tie, a maximum or a ReLU turns a difference in the last bit into another gradient.
    model.resnet.embedder.pooler = torch.nn.AvgPool2d(2)
    return model


def t5():
    sizes = {"d_model": 20, "d_kv": 10, "d_ff": 35, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(**sizes, vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


def whisper():
    sizes = {"num_mel_bins": 5, "max_source_positions": 6, "max_target_positions": 11}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**BART, **sizes))


def mixtral():
    return hf.MixtralForCausalLM(
        hf.MixtralConfig(**{**DECODER, "intermediate_size": 28}, num_local_experts=5)
    )


def mamba():
    sizes = {"hidden_size": 20, "state_size": 5, "num_hidden_layers": 2}
    return hf.MambaForCausalLM(hf.MambaConfig(vocab_size=VOCABULARY, **sizes))


def text(draw):
    tokens = torch.randint(3, VOCABULARY, (2, 7), generator=draw)
    return {"input_ids": tokens, "labels": tokens}


def images(draw, size=8):
    pixels = torch.randn(4, 3, size, size, generator=draw)
    return {"pixel_values": pixels, "labels": torch.randint(5, (4,), generator=draw)}


def captions(draw):
    return {"pixel_values": images(draw)["pixel_values"][:2], "labels": text(draw)["labels"]}


def speech(draw):
    return {"input_features": torch.randn(2, 5, 12, generator=draw), "labels": text(draw)["labels"]}


# Each family has a function that builds the model, and one that draws a batch.
FAMILIES = {
    "gpt2": (lambda: hf.GPT2LMHeadModel(gpt2_config()), text),
    "llama": (llama, text),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), text),
    "gemma3": (lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**DECODER)), text),
    "mixtral": (mixtral, text),
    "mamba": (mamba, text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**ENCODER, vocab_size=VOCABULARY)), text),
    "t5": (t5, text),
    "bart": (lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)), text),
    "whisper": (whisper, speech),
    "vit": (lambda: hf.ViTForImageClassification(vit_config()), images),
    "captioner": (captioner, captions),
    "resnet": (resnet, lambda draw: images(draw, 32)),
    "lora": (lora, text),
    "reentrant-checkpointing": (lambda: recomputing(True), text),
    "checkpointing": (lambda: recomputing(False), text),
}
