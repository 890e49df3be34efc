import families
import pytest
import torch
import twin

import zeroshard as zs


def train_compiled_blocks(backend, wraps):
    torch.manual_seed(0)
    config = twin.config(3)
    config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    with zs.ZeroInit(config):
        model = families.llama()
    plain = twin.plain_copy(families.llama, model)
    model.config.use_cache = False
    for index, block in enumerate(model.model.layers):
        if wraps:
            model.model.layers[index] = torch.compile(block, backend=backend, fullgraph=True)
        else:
            block.compile(backend=backend, fullgraph=True)
    with zs.Engine(model, config) as engine:
        twin.train_beside(engine, model, plain, families.text)
        assert "sharded" in repr(model.model.layers[0].mlp.up_proj.weight)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] in (1, 2)


@pytest.mark.parametrize(("backend", "wraps"), [("aot_eager", True), ("inductor", False)])
def test_compiled_blocks_train_like_a_plain_twin(ranks, backend, wraps):
    ranks(2, train_compiled_blocks, backend, wraps)
