"""Makes a tiny version of any architecture of transformers, from its default config."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

# Most of a model's conversions belong to the class with its usual head.
_TASKS = [
    *("IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"),
    *("OBJECT_DETECTION", "IMAGE_CLASSIFICATION"),
]
_MAPPINGS = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS]
_MAPPINGS.append(modeling_auto.MODEL_MAPPING_NAMES)
ARCHITECTURES = sorted(set().union(*_MAPPINGS))

_MOST_ELEMENTS = 100_000_000
# The largest value for a key, by the first pattern that it matches.
_LIMITS = {
    r"token_(id|index)|^pad|_idx$": 3,
    r"first_k_dense|dense_layers|expand$": 1,
    r"head_(dim|size)|d_kv$|d_head$": 16,
    r"heads?$|filters$|per_tok|top_?k|n_group": 2,
    r"layers?$|blocks$|depths?$": 2,
    r"experts": 4,
    r"": 32,
}
# Some default configs leave out what their models need.
_GAPS = {
    "head_dim": 16,
    "num_key_value_heads": 2,
    "vocab_size": 32,
    "prediction_length": 3,
    "context_length": 3,
    "vocabulary_map": {"<image>": 1},
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
}


def _smaller(key, value):
    if isinstance(value, (list, tuple)):
        return type(value)(_smaller(key, each) for each in value)
    if type(value) is not int:
        return value
    return min(value, next(limit for pattern, limit in _LIMITS.items() if re.search(pattern, key)))


def _changes(config, path=()):
    """Yields groups of (path, key, value). Lists by layer change with the number of layers."""
    entries = vars(config)
    for key, value in entries.items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _changes(value, (*path, key))
        elif (smaller := _smaller(key, value)) != value:
            group = [(path, key, smaller)]
            if key.endswith(("layers", "layer")) and type(value) is int:
                lists = {
                    k: v for k, v in entries.items() if isinstance(v, list) and len(v) == value
                }
                group += [(path, k, _smaller(k, [v[0], v[-1]])) for k, v in lists.items()]
            yield group


def _fill_gaps(config):
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            _fill_gaps(value)
        elif value is None:
            vars(config)[key] = _GAPS.get(key)


def _with(config, groups):
    config = copy.deepcopy(config)
    # A list that is cut to the number of layers must not grow again.
    for group in sorted(groups, key=len):
        for path, key, value in group:
            part = config
            for name in path:
                part = getattr(part, name)
            vars(part)[key] = value
    return config


def _size(kind, config):
    """The elements of the model, or None if transformers refuses the config."""
    try:
        config = type(config).from_dict(config.to_dict())
        with torch.device("meta"):
            model = kind(config)
    except Exception:
        return None
    return sum(each.numel() for each in (*model.parameters(), *model.buffers()))


def _accepted(kind, config, taken, groups):
    """Adds as many of the changes as transformers accepts, by halving."""
    if _size(kind, _with(config, taken + groups)) is not None:
        return taken + groups
    if len(groups) <= 1:
        return taken
    half = len(groups) // 2
    return _accepted(kind, config, _accepted(kind, config, taken, groups[:half]), groups[half:])


def configure(kind):
    config = kind.config_class()
    if _size(kind, config) is None:
        _fill_gaps(config)
    groups = sorted(_changes(config), key=lambda group: not re.search("layer|expert", group[0][1]))
    config = _with(config, _accepted(kind, config, [], groups))
    if (size := _size(kind, config)) is None:
        with torch.device("meta"):
            kind(type(config).from_dict(config.to_dict()))
    if size > _MOST_ELEMENTS:
        raise ValueError(f"the smallest version that was found has {size} elements")
    return config


def build(name):
    found = next(mapping[name] for mapping in _MAPPINGS if name in mapping)
    kind = getattr(transformers, found if isinstance(found, str) else found[0])
    config = configure(kind)
    model = kind(type(config).from_dict(config.to_dict()))
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                tensor.copy_(torch.randn(tensor.shape))
    return model
