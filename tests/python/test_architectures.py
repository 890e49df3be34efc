"""Builds transformers' architectures at their default sizes, as rank 0 of 4,096."""

import resource

import memory
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import zeroshard as zs

# docs/contributing.md gives the causes.
EXCEPTIONS = {
    *("bark", "csm", "fastspeech2_conformer", "fastspeech2_conformer_with_hifigan", "gpt_neo"),
    *("ibert", "inkling_mm_model", "kosmos-2.5", "mimi", "minimax", "rwkv", "seamless_m4t"),
    *("seamless_m4t_v2", "wav2vec2-conformer", "weathernext2", "xcodec"),
    *("sew", "sew-d", "unispeech-sat", "wav2vec2", "wavlm"),
}


def build_as_shards(name):
    """Returns None if transformers itself cannot build the default config."""
    transformers.logging.set_verbosity_error()
    # A model that is not built as shards must fail, and not exhaust the machine.
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    try:
        config = transformers.AutoConfig.for_model(name)
        with torch.device("meta"):
            transformers.AutoModel.from_config(config)
    except Exception:
        return None
    zs.Mesh().any(False)
    try:
        with memory.growth() as grown:
            with zs.ZeroInit():
                model = transformers.AutoModel.from_config(config)
            whole = [each for each in model.parameters() if zs.info(each) is None]
            zs.shard(model)
    except Exception as error:
        return repr(error)
    if any(each.is_floating_point() and each.numel() > 0 for each in whole):
        return f"{len(whole)} parameters were left whole"
    buffers = sum(each.nbytes for each in model.buffers()) / memory.MIB
    shards = sum(zs.local_shard(each).nbytes for each in model.parameters() if zs.info(each))
    extra = (grown.peak - shards) / memory.MIB
    return "" if extra <= 64 else f"{extra:.0f} MiB above the shards, with {buffers:.0f} in buffers"


@pytest.mark.full
def test_every_architecture_is_built_within_its_shard_and_64_mib(ranks):
    names = sorted(MODEL_MAPPING_NAMES)
    variables = {"ZEROSHARD_REHEARSE": "0/4096", "HF_HUB_OFFLINE": 1}
    results = {name: ranks(1, build_as_shards, name, **variables) for name in names}
    faults = {name: result for name, result in results.items() if result}
    built = sum(result == "" for result in results.values())
    buildable = sum(result is not None for result in results.values())
    print(f"transformers lists {len(names)}, and builds {buildable} from their default configs.")
    print(f"{built} of {buildable} were built within the limit. These were not: {faults}")
    assert buildable > 0.8 * len(names)
    assert set(faults) == EXCEPTIONS & set(names)
