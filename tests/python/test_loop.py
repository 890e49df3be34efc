"""PyTorch's own loop with zs.Optimizer, beside a plain twin that takes the batches of all ranks."""

import contextlib
import copy
import gc
import random
import weakref

import families
import optimizers
import pytest
import torch
import twin
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import zeroshard as zs


class Net(nn.Module):
    def __init__(self, width=7, recomputes=None):
        super().__init__()
        self.embed, self.unused = nn.Embedding(11, width), nn.Linear(2, 3)
        self.body = nn.Sequential(nn.Linear(width, 13), nn.Tanh(), nn.Linear(13, width))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.recomputes = recomputes

    def forward(self, seed):
        tokens = torch.randint(11, (2, 5), generator=torch.Generator().manual_seed(seed))
        x = self.embed(tokens := tokens.to(zs.device()))
        if self.recomputes is None:
            x = x + self.body(x)
        else:
            x = x + checkpoint(self.body, x, use_reentrant=self.recomputes)
        logits = self.head(self.norm(x)) * self.gain
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(1).flatten())


def pair(build=Net):
    torch.manual_seed(0)
    with zs.ZeroInit():
        model = build()
    with zs.ZeroInit.Pause():
        return model, twin.plain_copy(build, model)


def own_loss(model, seed):
    return model(10 * seed + zs.rank())


def mean_loss(model, seed):
    return sum(model(10 * seed + rank) for rank in range(zs.world_size())) / zs.world_size()


def assert_same_weights(model, plain, tolerance=2e-5, note=None):
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters()):
        torch.testing.assert_close(
            ours.detach().clone(),
            theirs.detach(),
            atol=tolerance,
            rtol=0,
            msg=lambda text, name=name: f"{note} {name}: {text}",
        )


def config_of(stage, offload=False):
    places = ("offload_optimizer", "offload_param")[: offload * (1 + (stage == 3))]
    return {"zero_optimization": {"stage": stage, **{key: {"device": "cpu"} for key in places}}}


def used(model):
    return [each for name, each in model.named_parameters() if "unused" not in name]


def raise_the_rates(optimizer):
    for group in optimizer.param_groups[-1:]:
        group["lr"] *= 1.5


def add_noise(model):
    weight = model.body[0].weight
    if weight.grad is not None:
        weight.grad[1:3] += torch.linspace(-0.1, 0.1, weight.shape[1], device=weight.device)


def assign_gradient(model):
    model.norm.weight.grad = torch.full_like(model.norm.bias.detach(), 0.25)


def decay_by_hand(model):
    for each in used(model)[:3]:
        if each.grad is not None:
            each.grad.add_(each.detach(), alpha=0.1).div_(2)


def run_program(seed, model, optimizer, backward, no_sync):
    """Draws the calls of a few steps. Returns all that they read."""
    draw, seen = random.Random(seed), []
    has_momentum = {"momentum", "betas"} & set(optimizer.defaults)
    schedule = draw.choice(
        [
            lambda: lr_scheduler.OneCycleLR(optimizer, 0.02, 9, cycle_momentum=bool(has_momentum)),
            lambda: lr_scheduler.LambdaLR(optimizer, lambda step: step / 3),
            lambda: lr_scheduler.CosineAnnealingLR(optimizer, 6),
            lambda: None,
        ]
    )()

    def read_gradients():
        for each in used(model)[2:4]:
            if each.grad is not None:
                seen.extend([each.grad.sum(), each.grad.norm(), each.grad.flatten()[-1].clone()])

    changes = [
        lambda: seen.append(clip_grad_norm_(model.parameters(), 0.3)),
        lambda: seen.append(clip_grad_norm_(used(model), 0.5, 1, foreach=False)),
        lambda: seen.append(clip_grad_norm_(used(model)[1:], 0.1, "inf")),
        lambda: clip_grad_value_(model.parameters(), 0.05),
        lambda: model.body.zero_grad(set_to_none=draw.random() < 0.5),
        lambda: raise_the_rates(optimizer),
        lambda: add_noise(model),
        lambda: assign_gradient(model),
        lambda: decay_by_hand(model),
        read_gradients,
    ]
    for step in range(5):
        if step == 2 and schedule is None:
            optimizer.add_param_group({"params": [model.gain], "lr": 0.03})
        if step == 3:
            model.body[2].bias.requires_grad_(draw.random() < 0.5)
        for micro in range(draw.randint(1, 3)):
            with no_sync() if draw.random() < 0.4 else contextlib.nullcontext():
                backward(10 * step + micro, twice=draw.random() < 0.2)
            for change in draw.sample(changes, draw.randint(0, 2)):
                change()
        optimizer.step()
        if schedule:
            schedule.step()
        keeps = draw.random() < 0.2
        if not keeps:
            draw.choice([optimizer, model]).zero_grad(set_to_none=draw.random() < 0.7)
    return torch.stack([each.cpu() for each in seen]) if seen else torch.zeros(0)


def compare_programs(seeds):
    for seed in seeds:
        draw = random.Random(seed)
        name = list(optimizers.TABLE)[seed % len(optimizers.TABLE)]
        shape = (draw.choice([5, 7]), draw.choice([None, None, False, True]))
        config = config_of(draw.randint(0, 3), draw.random() < 0.3)
        model, plain = pair(lambda shape=shape: Net(*shape))

        def make(net, name=name):
            listed = [each for each in net.parameters() if each is not net.gain]
            groups = [{"params": [p for p in listed if p.dim() == dims]} for dims in (1, 2)]
            return optimizers.TABLE[name](groups)

        def backward_of(net, loss_of):
            def backward(batch, twice):
                loss = loss_of(net, batch)
                if twice:
                    (loss / 2).backward(retain_graph=True)
                loss.backward()

            return backward

        theirs = make(plain)
        expected = run_program(
            seed, plain, theirs, backward_of(plain, mean_loss), contextlib.nullcontext
        )
        with zs.Optimizer(model, make(model), config) as ours:
            seen = run_program(seed, model, ours, backward_of(model, own_loss), ours.no_sync)
            note = f"seed {seed}, {name}, {config}"
            torch.testing.assert_close(
                seen, expected, atol=1e-4, rtol=1e-4, msg=lambda text, note=note: f"{note}: {text}"
            )
            assert_same_weights(model, plain, note=note)


@pytest.mark.parametrize(
    ("count", "seeds"),
    [
        (1, range(100, 112)),
        pytest.param(2, range(12), marks=pytest.mark.gpu),
        (3, range(12, 48)),
        pytest.param(3, range(200, 600), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_drawn_programs_give_the_twins_results(ranks, count, seeds):
    ranks(count, compare_programs, seeds)


def train(model, optimizer, steps, loss_of=lambda model, seed: model(seed)):
    for step in steps:
        loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()


def resume_each(folder, saves):
    for name, make in optimizers.TABLE.items():
        model, plain = pair()
        theirs = make(plain.parameters())
        with zs.Optimizer(model, make(model.parameters()), config_of(3 if saves else 1)) as ours:
            if saves:
                ours.param_groups[0]["lr"] /= 2
                train(model, ours, range(2))
                ours.save_checkpoint(folder / name, asynchronous=True)
                continue
            ours.load_checkpoint(folder / name)
            ours.save_checkpoint(folder / "again", tag=name)
            ours.load_checkpoint(folder / "again", tag=name)
            train(model, ours, range(2, 4))
            theirs.param_groups[0]["lr"] /= 2
            train(plain, theirs, range(4))
            assert_same_weights(model, plain, note=name)
            other = "Lamb" if name == "Adafactor" else "Adafactor"
            with pytest.raises(zs.Error, match="same optimizer"):
                ours.load_checkpoint(folder / other)
    zs.Mesh().any(False)


def test_every_optimizer_resumes_at_another_world_size(ranks, tmp_path):
    ranks(3, resume_each, tmp_path, True)
    ranks(2, resume_each, tmp_path, False)


def exchange_state_dicts():
    for name in ("AdamW", "SGD", "NAdam", "Adafactor", "Lamb"):
        make = optimizers.TABLE[name]
        model, plain = pair()
        theirs = make(used(plain))
        train(plain, theirs, range(2))
        model.load_state_dict(plain.state_dict())
        given = make(used(model))
        given.load_state_dict(copy.deepcopy(theirs.state_dict()))
        with zs.Optimizer(model, given) as ours:
            for _ in range(2):
                for net, optimizer in ((model, ours), (plain, theirs)):
                    train(net, optimizer, range(2, 4))
                found, expected = ours.state_dict(), theirs.state_dict()
                assert found["param_groups"] == expected["param_groups"]
                torch.testing.assert_close(found["state"], expected["state"], check_device=False)
                ours.load_state_dict(expected)
            assert ours.state[model.gain].keys() == theirs.state[plain.gain].keys()
            assert_same_weights(model, plain, note=name)


def test_state_dicts_are_those_of_the_plain_optimizer(ranks):
    ranks(2, exchange_state_dicts)


def spread_the_state():
    def build():
        return nn.Sequential(*(nn.Linear(31, 31, bias=False) for _ in range(6)))

    model, _ = pair(build)
    with zs.Optimizer(model, optimizers.Lookahead(model.parameters(), 0.1)) as optimizer:
        train(model, optimizer, [0], lambda net, _: net(torch.ones(31)).sum())
        # Each rank has two matrices, each with two tensors of state and a small pickle.
        assert 0 <= optimizer.engine.stats().optimizer_bytes - 2 * 2 * 4 * 31 * 31 < 4 * 31 * 31
    with pytest.raises(zs.Error, match="LBFGS"):
        zs.Optimizer(model, optim.LBFGS(model.parameters()))


def test_the_state_of_whole_tensors_is_spread_over_the_ranks(ranks):
    ranks(3, spread_the_state)


def train_with_muon():
    def make(net):
        matrices = [net.body[0].weight, net.body[2].weight]
        rest = [each for each in net.parameters() if not any(each is m for m in matrices)]
        return [
            optim.Muon(matrices, 0.02, adjust_lr_fn="match_rms_adamw"),
            optim.AdamW(rest, eps=1e-3),
        ]

    model, plain = pair()
    start, theirs = plain.body[0].weight.detach().clone(), make(plain)
    with zs.Optimizer(model, make(model)) as ours:
        train(model, ours, range(3), own_loss)
        for step in range(3):
            mean_loss(plain, step).backward()
            for optimizer in theirs:
                optimizer.step()
                optimizer.zero_grad()
        # PyTorch's own iteration turns noise of 1e-6 into differences of about 1%.
        expected = plain.body[0].weight
        assert (model.body[0].weight - expected).norm() < 0.03 * (expected - start).norm()
        assert_same_weights(model, plain, 1e-3)
        assert list(ours.state[model.body[0].weight]) == ["momentum_buffer"]


@pytest.mark.gpu
def test_muon_beside_adamw_is_pytorchs(ranks):
    ranks(2, train_with_muon)


def count_collectives(stage):
    def collectives(engine, step):
        for _ in range(2):
            before = engine.stats()
            step()
        after = engine.stats()
        return after.collectives - before.collectives, after.bytes_sent - before.bytes_sent

    model, _ = pair(families.llama)
    batch = twin.batch_of(families.text, 0, zs.rank())
    with zs.Engine(model, config_of(stage)) as engine:
        usual = collectives(engine, lambda: (engine.backward(model(**batch).loss), engine.step()))
    with zs.Optimizer(model, optim.AdamW(model.parameters()), config_of(stage)) as optimizer:

        def step(clip, unsynced=0):
            for _ in range(unsynced):
                with optimizer.no_sync():
                    model(**batch).loss.backward()
            model(**batch).loss.backward()
            clip(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        for clip in (clip_grad_norm_, clip_grad_value_):
            count, sent = collectives(optimizer.engine, lambda clip=clip: step(clip))
            assert count == usual[0] and sent < usual[1] + 1000
        count, _ = collectives(optimizer.engine, lambda: step(clip_grad_norm_, 2))
        assert (count == usual[0]) == (stage < 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_step_with_clipping_has_the_engines_collectives(ranks, stage):
    ranks(2, count_collectives, stage)


def train_two_models_with_a_penalty():
    def build():
        return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))

    def loss_of(first, second, rank):
        x = torch.linspace(-1, rank + 1, 15, device=zs.device()).view(3, 5).requires_grad_()
        score = second(first(x)).square().mean()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score + slope.square().sum()

    ours, theirs = zip(pair(build), pair(build))
    sharded = [zs.Optimizer(each, optim.SGD(each.parameters(), 0.1)) for each in ours]
    for _ in range(3):
        loss_of(*ours, zs.rank()).backward()
        (sum(loss_of(*theirs, rank) for rank in range(2)) / 2).backward()
        for optimizer in (*sharded, *(optim.SGD(each.parameters(), 0.1) for each in theirs)):
            optimizer.step()
            optimizer.zero_grad()
    for model, plain in zip(ours, theirs):
        assert_same_weights(model, plain)
    (own,) = torch.autograd.grad(loss_of(*ours, zs.rank()), ours[0][0].weight)
    (expected,) = torch.autograd.grad(loss_of(*theirs, zs.rank()), theirs[0][0].weight)
    torch.testing.assert_close(own, expected)
    assert ours[0][0].weight.grad is None


@pytest.mark.gpu
def test_two_models_and_autograd_grad_share_a_pass(ranks):
    ranks(2, train_two_models_with_a_penalty)


def scale_the_loss():
    model, plain = pair()
    config = {"fp16": {"enabled": True, "initial_scale_power": 24, "hysteresis": 1}}
    other = torch.ones((), device=zs.device(), requires_grad=True)
    with zs.Optimizer(model, optim.SGD(model.parameters(), 0), config) as optimizer:
        skipped = []
        for _ in range(12):
            optimizer.zero_grad()
            (own_loss(model, 0) + 3 * other).backward()
            # Clamping must not hide an overflow.
            clip_grad_value_(model.parameters(), 100)
            optimizer.step()
            skipped.append(optimizer.step_was_skipped)
        assert skipped[0] and not skipped[-1] and other.grad == 3 * 12
        optimizer.zero_grad()
        # Without a scale, these gradients would be zeros in fp16.
        (own_loss(model, 0) * 1e-7).backward()
        (mean_loss(plain, 0) * 1e-7).backward()
        norms = [clip_grad_norm_(each.parameters(), 1).item() for each in (model, plain)]
        assert norms[0] == pytest.approx(norms[1], rel=0.02)


@pytest.mark.gpu
def test_fp16_gets_a_loss_scale_that_nothing_else_sees(ranks):
    ranks(2, scale_the_loss)


def drop_and_replace():
    model = Net()
    for make in optimizers.TABLE.values():
        optimizer = zs.Optimizer(model, make(model.parameters()))
        schedule = lr_scheduler.StepLR(optimizer, 1)
        train(model, optimizer, [0])
        schedule.step()
        engine = weakref.ref(optimizer.engine)
        del optimizer, schedule
        gc.collect()
        assert engine() is None and zs.info(model.head.weight)

    optimizer = zs.Optimizer(model, optim.AdamW(model.parameters()), config_of(0))
    model(0).backward()
    kept = model.head.weight.grad
    assert kept.shape == (11, 7) and "sharded" in repr(kept) and len(kept.tolist()) == 11
    with pytest.raises(zs.Error, match="would lose those gradients"):
        optimizer.save_checkpoint("unused")
    model.zero_grad()
    assert optimizer.engine.stats().gradient_bytes < 1000
    model(0).backward()
    with pytest.raises(zs.Error, match=r"embed\.weight.*clone"):
        kept.sum()
    with pytest.raises(zs.Error, match="accumulation steps"):
        net = Net()
        zs.Optimizer(
            net,
            optim.SGD(net.parameters()),
            {"train_batch_size": 8, "gradient_accumulation_steps": 2},
        )
    with pytest.raises(zs.Error, match="tensor parallelism"):
        zs.Mesh(tensor_size=2)


def test_dropping_frees_and_mistakes_are_named(ranks):
    ranks(2, drop_and_replace)


def pair_of(make):
    torch.manual_seed(0)
    model = torch.nn.ModuleList(torch.nn.Linear(5, 3) for _ in range(2)).to(zs.device())
    plain = copy.deepcopy(model)
    return (model, zs.Optimizer(model, make(model.parameters()))), (plain, make(plain.parameters()))


def edit_state_and_unused_gradients(kind):
    def halve(model, optimizer):
        for each in model.parameters():
            each.grad = None if each.grad is None else each.grad / 2

    def decay(model, optimizer):
        for each in model.parameters():
            if each.grad is not None:
                each.grad.add_(each.data, alpha=0.1)

    def zero_a_moment(model, optimizer):
        name = "exp_avg" if kind is torch.optim.AdamW else "row_var"
        optimizer.state[model[0].weight][name].zero_()

    def drop_one(model, optimizer):
        del optimizer.state[model[0].weight]

    pair = pair_of(lambda parameters: kind(parameters, 0.1, weight_decay=0.1))
    edits = [halve, decay, zero_a_moment, drop_one, lambda _, optimizer: optimizer.state.clear()]
    for step, edit in enumerate([*edits, halve]):
        for model, optimizer in pair:
            model[0](torch.arange(5.0, device=zs.device()) - step).sin().sum().backward()
            edit(model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
        for ours, theirs in zip(*(model.parameters() for model, _ in pair), strict=True):
            torch.testing.assert_close(ours + 0, theirs, msg=f"after step {step}")


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
def test_edits_of_the_state_count_and_those_of_unused_gradients_do_not(ranks, kind):
    ranks(2, edit_state_and_unused_gradients, kind)


def save_schedules_and_disagree(folder):
    (model, optimizer), _ = pair_of(lambda parameters: torch.optim.SGD(parameters, 0.1))
    schedules = torch.optim.lr_scheduler
    made = (schedules.MultiStepLR(optimizer, [1, 3]), schedules.ReduceLROnPlateau(optimizer))
    state = [each.state_dict() for each in made]
    optimizer.save_checkpoint(folder, user_state=state)
    assert optimizer.load_checkpoint(folder).user_state == state
    if zs.rank() == 0:
        model[0](torch.ones(5, device=zs.device()))
    torch.distributed.init_process_group("gloo")
    if zs.rank() == 0:
        model[1](torch.ones(5, device=zs.device()))
    torch.distributed.new_group([0, 1])
    optimizer.param_groups[0]["lr"] = 0.1 / (1 + zs.rank())
    with pytest.raises(zs.Error, match=r"rates 0\.1.*rates 0\.05"):
        optimizer.step()


def disagree_with_a_plug_in():
    (_, optimizer), _ = pair_of(lambda parameters: torch.optim.RMSprop(parameters, 0.1))
    optimizer.param_groups[0]["lr"] = 0.1 / (1 + zs.rank())
    with pytest.raises(zs.Error, match=r"rates 0\.1.*rates 0\.05"):
        optimizer.step()


def test_unequal_rates_are_refused_for_any_class_of_optimizer(ranks):
    ranks(2, disagree_with_a_plug_in, seconds=120)


def test_schedules_resume_new_groups_serve_and_unequal_rates_are_refused(ranks, tmp_path):
    ranks(2, save_schedules_and_disagree, tmp_path, seconds=120)
