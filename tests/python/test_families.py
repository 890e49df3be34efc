import pytest
import torch
import twin
from conftest import SIMULATED
from families import FAMILIES

import zeroshard as zs


def train_like_a_twin(names):
    assert zs.device().type == ("cuda" if SIMULATED else "cpu")
    for name in names:
        build, draw_batch = FAMILIES[name]
        for stage in (1, 2, 3):
            print(name, "at stage", stage)
            torch.manual_seed(stage)
            with zs.ZeroInit(twin.config(stage)):
                model = build()
            assert all(zs.info(each) for each in model.parameters())
            with zs.Engine(model, twin.config(stage)) as engine:
                twin.train_beside(engine, model, twin.plain_copy(build, model), draw_batch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "names", [list(FAMILIES)] if SIMULATED else [[name] for name in FAMILIES], ids="+".join
)
def test_a_family_trains_like_its_plain_twin(ranks, names):
    ranks(2, train_like_a_twin, names)


def test_three_ranks_train_like_a_plain_twin(ranks):
    ranks(3, train_like_a_twin, ["gpt2", "lora"])
