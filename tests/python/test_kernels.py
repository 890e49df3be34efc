"""Code that takes a weight's pointer: autograd Functions, Liger's Triton kernels, and DLPack."""

from types import SimpleNamespace

import families
import pytest
import torch
import twin
from torch import nn
from torch.autograd import Function

import zeroshard as zs

# Even the norms are gathered for each use.
CONFIG = twin.config(3, zero_optimization={"stage": 3, "stage3_param_persistence_threshold": 0})


def through_pointer(weight):
    assert weight.data_ptr() != 0
    return weight


class Product(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ through_pointer(weight).t()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ through_pointer(weight), gradient.t() @ x


class WithSetup(Product):
    @staticmethod
    def forward(x, weight):
        return x @ through_pointer(weight).t()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


class FrozenInADict(Function):
    @staticmethod
    def forward(ctx, x, held):
        ctx.held = held
        return x @ through_pointer(held["weights"][0]).t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ through_pointer(ctx.held["weights"][0]), None


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(7, 7, bias=False) for _ in range(5))

    def forward(self, x):
        first, second, third, fourth, fifth = (layer.weight for layer in self.layers)
        x = WithSetup.apply(Product.apply(x, first).tanh(), second.t())
        x = FrozenInADict.apply(x, {"weights": [third.detach()]})
        x = torch.utils.checkpoint.checkpoint(Product.apply, x, fourth, use_reentrant=False)
        return SimpleNamespace(loss=Product.apply(x, fifth).square().sum())


def rows(draw):
    return {"x": torch.randn(3, 7, generator=draw)}


def train_functions():
    with zs.ZeroInit():
        model = Layers()
    with zs.Engine(model, twin.config(3)) as engine:
        twin.train_beside(engine, model, twin.plain_copy(Layers, model), rows)
        assert "sharded" in repr(model.layers[0].weight)


@pytest.mark.gpu
def test_functions_get_whole_weights_in_both_passes(ranks):
    ranks(3, train_functions)


def count_collectives():
    counts = []
    for product in (nn.functional.linear, Product.apply):
        with zs.ZeroInit():
            model = nn.ModuleList(nn.Linear(7, 7, bias=False) for _ in range(48))
        with zs.Engine(model, twin.config(3)) as engine:
            for _ in range(3):
                before, x = engine.stats().collectives, torch.ones(1, 7, requires_grad=True)
                for layer in model:
                    x = product(x, layer.weight)
                engine.backward(x.sum())
                engine.step()
            counts.append(engine.stats().collectives - before)
    return counts


def test_a_function_is_prefetched_as_an_operator_is(ranks):
    with_operators, with_functions = ranks(2, count_collectives)
    assert with_functions == with_operators < 48


def uneven_text(draw):
    length = int(torch.randint(5, 30, (), generator=draw))
    tokens = torch.randint(families.VOCABULARY, (1, length), generator=draw)
    return {"input_ids": tokens, "labels": tokens}


def train_with_liger():
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    rms_norm.rsqrt = lambda x: 1 / tl.sqrt(x)  # Triton's interpreter has no libdevice.
    with zs.ZeroInit():
        model = families.llama()
    plain = twin.plain_copy(families.llama, model)
    apply_liger_kernel_to_llama(model=model, rope=False, swiglu=False)
    assert "liger" in model.model.norm.forward.__module__
    with zs.Engine(model, CONFIG) as engine:
        twin.train_beside(engine, model, plain, uneven_text, steps=4)
        assert model(**uneven_text(torch.Generator())).logits is None  # The loss is fused.


def test_ligers_norm_and_chunked_loss_train_on_uneven_batches(ranks):
    ranks(2, train_with_liger)


class TritonScale(nn.Module):
    """Gives a Triton kernel a matrix, outside any Function."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(7, 5)
        self.scores = nn.Parameter(torch.randn(5, 5), requires_grad=False)

    def forward(self, x):
        from liger_kernel.ops.softmax import _softmax_forward

        mixing = _softmax_forward(self.scores)[0] + torch.from_dlpack(self.scores)
        return SimpleNamespace(loss=(self.first(x) @ mixing).square().mean())


def hold_a_module():
    with zs.ZeroInit():
        model = TritonScale()
    plain = twin.plain_copy(TritonScale, model)
    with zs.Engine(model, twin.config(3)) as engine:
        with pytest.raises(RuntimeError, match=r"scores is sharded.*zs\.hold_weights\(module\)"):
            model(torch.ones(1, 7))
        zs.hold_weights(model)
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(1, 6))
        twin.train_beside(engine, model, plain, rows)
        assert "sharded" in repr(model.scores)


def test_hold_weights_serves_pointers_outside_functions(ranks):
    ranks(2, hold_a_module)


def bypass_adapters(stage):
    with zs.ZeroInit():
        model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 7))
    zs.add_lora(model, rank=2)
    compiled = torch.compile(lambda x: x @ model[1].weight, backend="aot_eager")
    with zs.Engine(model, twin.config(stage)) as engine:
        x = model[0](torch.ones(1, 7))
        for bypass in (
            lambda: Product.apply(x, model[1].weight),
            lambda: compiled(x),
            lambda: engine.backward((x @ model[1].weight.data).sum()),
        ):
            with pytest.raises(zs.Error, match=r"1\.weight.*adapter|adapter of 1\.weight"):
                bypass()


@pytest.mark.parametrize("stage", [2, 3])
def test_an_adapter_that_would_be_left_out_is_an_error(ranks, stage):
    ranks(2, bypass_adapters, stage)
