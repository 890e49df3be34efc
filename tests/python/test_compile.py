import families
import pytest
import simulator
import torch
import transformers as hf
import twin
from conftest import SIMULATED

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


@pytest.mark.parametrize(
    ("backend", "wraps"),
    [
        pytest.param("aot_eager", True, marks=pytest.mark.gpu),
        pytest.param("inductor", False, marks=pytest.mark.full),
    ],
)
def test_compiled_blocks_train_like_a_plain_twin(ranks, backend, wraps):
    ranks(2, train_compiled_blocks, backend, wraps)


def count_compiled_and_guarded_blocks():
    zero = {"stage": 3, "reduce_bucket_size": 3000, "stage3_prefetch_bucket_size": 6000}
    shape = hf.LlamaConfig(**families.DECODER | {"num_hidden_layers": 8}, use_cache=False)
    costs = {}
    for mode in ("eager", "compiled", "guarded"):
        with zs.ZeroInit():
            model = hf.LlamaForCausalLM(shape)
        for block in model.model.layers:
            if mode == "compiled":
                block.compile(backend="aot_eager")
            if mode == "guarded":
                block.forward = zs.GatheredParameters(block)(block.forward)
        batch = twin.batch_of(families.text, 0, zs.rank())
        with zs.Engine(model, {"zero_optimization": zero}) as engine:
            for _ in range(4):
                before = simulator.counts()
                engine.backward(model(**batch).loss)
                engine.step()
            costs[mode] = {key: each - before[key] for key, each in simulator.counts().items()}
    return costs


@pytest.mark.gpu
@pytest.mark.skipif(not SIMULATED, reason="There is no GPU. Run `tools/dev python --simulate`.")
def test_compiled_and_guarded_blocks_overlap_as_eager_ones_do(ranks, tmp_path):
    costs = ranks(2, count_compiled_and_guarded_blocks, ZEROSHARD_SIMULATOR_LOG=tmp_path)
    print(costs)
    assert not (tmp_path / "faults").exists()
    exposed = {mode: each["collectives"] - each["overlapped"] for mode, each in costs.items()}
    for mode in ("compiled", "guarded"):
        assert costs[mode]["host_syncs"] == costs["eager"]["host_syncs"]
        assert exposed[mode] <= exposed["eager"] + 2


def compile_the_whole_model():
    with zs.ZeroInit():
        model = families.llama()
    plain = twin.plain_copy(families.llama, model)
    model.config.use_cache = False
    held = []
    with zs.Engine(model, twin.config(3)) as engine:
        model.lm_head.register_forward_pre_hook(
            torch.compiler.disable(lambda *_: held.append(engine.stats().gathered_bytes))
        )
        twin.train_beside(engine, torch.compile(model, backend="aot_eager"), plain, families.text)
        assert max(held) < 0.5 * sum(each.nbytes for each in plain.parameters())
        assert all(block._compiled_call_impl for block in model.model.layers)


def test_a_whole_model_is_compiled_a_block_at_a_time(ranks):
    ranks(2, compile_the_whole_model)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def compile_functions(backend):
    def function(x, weight):
        return Square.apply(x * weight).sum()

    with zs.ZeroInit():
        model = torch.nn.Sequential(*(torch.nn.Linear(7, 7) for _ in range(6)))
    with zs.Engine(model, twin.config(3)) as engine:
        x, weight = torch.arange(7.0), model[0].weight
        engine.backward(torch.compile(function, fullgraph=True, backend=backend)(x, weight))
        torch.testing.assert_close(engine.gradient(weight), 2 * x * x * weight.detach())
        with pytest.raises(zs.Error, match="most of a sharded model"):
            torch.compile(lambda x: model(x).sum(), backend="aot_eager")(x)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_compiled_function_takes_a_weight_but_not_the_whole_model(ranks, backend):
    ranks(2, compile_functions, backend)
