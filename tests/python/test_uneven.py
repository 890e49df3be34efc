"""Ranks that run different code between two steps."""

import copy
import random
import time

import families
import pytest
import torch
import torch.distributed as dist
import twin
from torch import nn
from torch.utils.checkpoint import checkpoint

import zeroshard as zs


def layers():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(5, 5) for _ in range(6)).to(zs.device())


def loss_of(model, seed):
    draw = random.Random(seed)
    x = torch.full((2, 5), draw.random(), device=zs.device(), requires_grad=True)
    reentrant = draw.choice([None, True, False])
    for layer in draw.choices(list(model)[:-1], k=draw.randint(1, 7)):
        x = (layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)).sin()
    return x.square().mean()


def train_on_drawn_layers(stage):
    model, plain = layers(), layers()
    theirs = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-3)
    given = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    with zs.Optimizer(model, given, {"zero_optimization": {"stage": stage}}) as ours:
        for step in range(12):
            for rank in range(zs.world_size()):
                for micro in range((step + rank) % 3):
                    seed = f"{step} {rank} {micro}"
                    (loss_of(plain, seed) / zs.world_size()).backward()
                    if rank == zs.rank():
                        loss_of(model, seed).backward()
            norms = []
            for net, optimizer in ((model, ours), (plain, theirs)):
                if step % 2:
                    nn.utils.clip_grad_value_(net.parameters(), 0.05)
                norms.append(nn.utils.clip_grad_norm_(net.parameters(), 0.1))
                optimizer.step()
                optimizer.zero_grad()
            torch.testing.assert_close(*norms)
        torch.testing.assert_close(ours.engine.state_dict(), dict(plain.state_dict()))


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [3, 1])
def test_any_layers_under_any_recomputation_and_an_empty_batch(ranks, stage):
    ranks(3, train_on_drawn_layers, stage)


def train_compiled_blocks_that_a_rank_skips():
    model, plain = layers(), layers()
    engine = zs.Engine(model, twin.config(3, gradient_clipping=0))
    for layer in model:
        layer.compile(backend="aot_eager")
    theirs = torch.optim.SGD(plain.parameters(), twin.RATE, momentum=0.9)

    def run(net, first):
        x = torch.ones(2, 5)
        for layer in list(net)[first::2]:
            x = layer(x)
        return x.square().mean()

    for step in range(4):
        engine.backward(run(model, (step + zs.rank()) % 3))
        engine.step()
        sum(run(plain, (step + rank) % 3) / 2 for rank in range(2)).backward()
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(engine.state_dict(), dict(plain.state_dict()))


def test_ranks_may_skip_compiled_blocks(ranks):
    ranks(2, train_compiled_blocks_that_a_rank_skips)


def train_adapters_on_rounded_weights():
    config = twin.config(3, gradient_clipping=0, zeroshard={"quantize_frozen": "nf4"})
    results = []
    for mesh, batches in ((zs.Mesh(), [zs.rank()]), (zs.Mesh.solo(), [0, 1])):
        torch.manual_seed(0)
        with zs.ZeroInit(config, mesh=mesh):
            model = nn.ModuleList(nn.Linear(5, 5) for _ in range(6))
        zs.add_lora(model, rank=2)
        with zs.Engine(model, config) as engine:
            for step in range(5):
                for rank in batches:
                    engine.backward(loss_of(model, f"{step} {rank}") / len(batches))
                engine.step()
            results.append(engine.state_dict())
    assert results[0]["0.lora_B.weight"].any()
    torch.testing.assert_close(*results)


@pytest.mark.gpu
def test_ranks_may_use_different_adapters_of_4_bit_weights(ranks):
    ranks(2, train_adapters_on_rounded_weights)


def generate(budget, with_group):
    if with_group:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    config = {} if budget is None else {"zeroshard": {"generation_bytes": budget}}
    with zs.ZeroInit(config):
        model = families.llama().eval()
    prompt = torch.tensor([[3 + zs.rank(), 9]], device=zs.device())
    length = 2 + 5 * zs.rank()
    options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False}
    # This comes first, since a pass in another order adds to the route until it is pruned.
    with zs.Engine(model, {}) as engine:
        before = engine.stats().bytes_sent
        found = model.generate(prompt, **options)
        matrices = sum(4 * each.numel() for each in model.parameters() if each.dim() == 2)
        passes = (engine.stats().bytes_sent - before) / (matrices / 2)
        assert passes < 1.3 if budget is None else passes > 6, passes
    expected = twin.plain_copy(families.llama, model).eval().generate(prompt, **options)
    assert torch.equal(found, expected)
    for synced in (None, True):
        assert torch.equal(model.generate(prompt, synced_gpus=synced, **options), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("budget", "with_group"), [(None, False), (0, False), (0, True)])
def test_generate_ends_at_any_length_and_keeps_weights_within_its_budget(ranks, budget, with_group):
    ranks(2, generate, budget, with_group)


def evaluate_before_a_collective_of_the_script():
    dist.init_process_group("gloo")
    plain = layers()
    with zs.ZeroInit():
        model = copy.deepcopy(plain)
    zs.shard(model)
    total = torch.zeros(())
    with torch.no_grad():
        for batch in range(3 * zs.rank()):
            total += loss_of(model, batch)
        dist.all_reduce(total)
        torch.testing.assert_close(total, sum(loss_of(plain, batch) for batch in range(3)))


def test_a_rank_in_torch_distributed_serves_the_others(ranks):
    ranks(2, evaluate_before_a_collective_of_the_script)


def wait_for_each_other():
    dist.init_process_group("gloo")
    with zs.ZeroInit():
        model = nn.Linear(5, 7)
    zs.shard(model)
    began = time.monotonic()
    if zs.rank() == 0:
        # The call ends when rank 1 does.
        with pytest.raises(RuntimeError):
            dist.recv(torch.zeros(1), 1)
        return
    named = "rank 0 is waiting in torch.distributed's recv while rank 1 is waiting for .gather"
    with pytest.raises(zs.Error, match=named):
        model(torch.ones(5))
    assert time.monotonic() - began < 60


@pytest.mark.full
def test_a_deadlock_with_torch_distributed_is_named_within_a_minute(ranks):
    ranks(2, wait_for_each_other, seconds=120)
