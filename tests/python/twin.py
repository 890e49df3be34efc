"""Trains a sharded model beside a plain copy, which takes the batches of all ranks itself."""

import torch

import zeroshard as zs

RATE = 0.05


def config(stage, **more):
    optimizer = {"type": "SGD", "params": {"lr": RATE, "momentum": 0.9}}
    return {"zero_optimization": {"stage": stage}, "optimizer": optimizer, **more}


def batch_of(draw_batch, step, rank):
    batch = draw_batch(torch.Generator().manual_seed(100 * step + rank))
    return {name: tensor.to(zs.device()) for name, tensor in batch.items()}


def plain_copy(build, model):
    twin = build().to(zs.device())
    twin.load_state_dict(model.state_dict())
    return twin


def train_beside(engine, model, twin, draw_batch, steps=5, optimizer=None):
    trained = [each for each in twin.parameters() if each.requires_grad]
    optimizer = optimizer or torch.optim.SGD(trained, lr=RATE, momentum=0.9)
    before = [each.detach().clone() for each in trained]
    for step in range(steps):
        engine.backward(model(**batch_of(draw_batch, step, zs.rank())).loss)
        result = engine.step()
        expected = 0
        for rank in range(zs.world_size()):
            loss = twin(**batch_of(draw_batch, step, rank)).loss / zs.world_size()
            loss.backward()
            expected += loss.item()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=False)
        optimizer.step()
        optimizer.zero_grad()
        assert result.applied and abs(result.loss - expected) < 1e-5, (step, result.loss, expected)
    assert max((a - b).abs().max() for a, b in zip(before, trained)) > 1e-3
    state = engine.state_dict()
    for name, parameter in twin.named_parameters():
        torch.testing.assert_close(
            state[name], parameter, atol=1e-5, rtol=0, msg=lambda text, name=name: f"{name}: {text}"
        )
