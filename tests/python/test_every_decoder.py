"""Each of transformers' causal language models follows each switch, or is refused by name."""

import copy

import pytest
import tiny
import torch
import transformers as hf
from test_long_sequences import EVERY_SWITCH, assert_same_gradients, batch_of
from transformers.models.auto import modeling_auto

import zeroshard as zs

DECODERS = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
CONFIGS = {key: {"zeroshard": {key: True}} for key in EVERY_SWITCH}
CONFIGS["sequence_parallel_size"] = {"sequence_parallel_size": 2}


def tiny_decoder(name):
    """In evaluation mode, which has no dropout. None if the small version does not run."""
    torch.manual_seed(0)
    try:
        kind = getattr(hf, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
        config = tiny.configure(kind)
        vars(config.get_text_config()).update(vocab_size=53, use_cache=False, initializer_range=0.2)
        unused = kind(type(config).from_dict(config.to_dict())).eval()
        model = copy.deepcopy(unused)
        for step in range(3):
            loss = model(**batch_of(step, 0)).loss
            loss.backward()
        return unused if loss.isfinite() and loss == model(**batch_of(2, 0)).loss else None
    except Exception:
        return None


def try_decoders(names):
    outcomes = {}
    for name in names:
        model = tiny_decoder(name)
        for key, config in CONFIGS.items() if model else ():
            try:
                twins = copy.deepcopy(model), copy.deepcopy(model)
                assert_same_gradients(*twins, config, range(3), tolerance=1e-3)
                outcomes[name, key] = "equal"
            except Exception as error:
                is_refusal = isinstance(error, zs.Error) and f'{key}", but' in str(error)
                outcomes[name, key] = "refused" if is_refusal else repr(error)
    return outcomes


@pytest.mark.full
@pytest.mark.parametrize("part", range(6))
def test_every_decoder_matches_its_twin_or_is_refused(ranks, part):
    outcomes = ranks(2, try_decoders, DECODERS[part::6], seconds=1500)
    print(outcomes)
    assert {key: each for key, each in outcomes.items() if each not in ("equal", "refused")} == {}
    assert list(outcomes.values()).count("equal") > len(outcomes) / 2
