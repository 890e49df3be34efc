"""Training and checkpoints, against the real DeepSpeed and PyTorch."""

import json
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from peer import network
from safetensors.torch import load_file, save_file

PEER = Path(__file__).with_name("peer.py")
SCHEDULES = {
    1: ("WarmupLR", {"warmup_min_lr": 0.001, "warmup_max_lr": 0.02}),
    2: ("WarmupDecayLR", {"warmup_max_lr": 0.02, "total_num_steps": 18, "warmup_type": "linear"}),
    3: ("WarmupCosineLR", {"total_num_steps": 25, "warmup_min_ratio": 0.1}),
}


@pytest.fixture(scope="module")
def runs(run, tmp_path_factory):
    """For each stage, a folder in which both trained with one config, weights and batches."""
    folders = {}
    for stage, (schedule, params) in SCHEDULES.items():
        folder = folders[stage] = tmp_path_factory.mktemp(f"stage{stage}")
        torch.manual_seed(stage)
        save_file(network().state_dict(), folder / "start.safetensors")
        x = torch.randn(40, 2, 5, 7)
        save_file({"x": x, "y": (3 * x[..., :3]).contiguous()}, folder / "batches.safetensors")
        adam = {"lr": 0.02, "eps": 1e-6, "weight_decay": 0.1, "torch_adam": True}
        config = {
            "train_batch_size": 20,
            "train_micro_batch_size_per_gpu": 5,
            "gradient_clipping": 2.0,
            "optimizer": {"type": "Adam", "params": adam},
            "scheduler": {"type": schedule, "params": {"warmup_num_steps": 6, **params}},
            "zero_optimization": {
                "stage": stage,
                "stage3_allgather_sequential": True,
                "reduce_bucket_size": 1e4,
                "stage3_prefetch_bucket_size": 1e4,
            },
        }
        (folder / "config.json").write_text(json.dumps(config))
        run(
            "zeroshard",
            "launch",
            "-n",
            2,
            "zeroshard_interop",
            "train",
            folder / "config.json",
            folder,
        )
    run("zeroshard", "launch", "-n", 2, sys.executable, PEER, "deepspeed", *folders.values())
    return folders


@pytest.mark.parametrize("stage", SCHEDULES)
def test_losses_rates_and_clipping_match(runs, stage):
    ours = load_file(runs[stage] / "record.safetensors")["record"]
    theirs = torch.tensor(
        json.loads((runs[stage] / "record.json").read_text()), dtype=torch.float64
    )
    assert ours.shape == (20, 3)
    assert ours[:, 2].min() < 2 < ours[:, 2].max(), "some steps should clip and some should not"
    print("largest relative difference", ((ours - theirs).abs() / theirs.clamp(1e-12)).amax(0))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)


@pytest.mark.parametrize("stage", SCHEDULES)
def test_their_checkpoints_equal_zero_to_fp32(run, runs, stage, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    folder = runs[stage]
    expected = get_fp32_state_dict_from_zero_checkpoint(str(folder / "theirs"))
    expected["2.bias"] = load_file(folder / "start.safetensors")["2.bias"]
    run("zeroshard", "consolidate", folder / "theirs", folder / "theirs.safetensors")
    torch.testing.assert_close(
        load_file(folder / "theirs.safetensors"), dict(expected), rtol=0, atol=0
    )
    run("zeroshard", "launch", "-n", 3, "zeroshard_interop", "reload", folder / "theirs", folder)
    torch.testing.assert_close(
        load_file(folder / "reloaded.safetensors"), dict(expected), rtol=0, atol=0
    )


def test_pytorch_opens_every_consolidated_form(run, runs):
    folder = runs[3]
    for out in ("ours.safetensors", "ours.pt"):
        run("zeroshard", "consolidate", folder / "ours", folder / out)
    run(
        "zeroshard",
        "consolidate",
        folder / "ours",
        folder / "ours.ckpt",
        "--nested",
        "--dtype",
        "bf16",
    )
    expected = load_file(folder / "ours.safetensors")
    network().load_state_dict(expected)
    for mmap in (False, True):
        loaded = torch.load(folder / "ours.pt", weights_only=True, mmap=mmap)
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    nested = torch.load(folder / "ours.ckpt", weights_only=True)
    narrow = {name: value.bfloat16() for name, value in expected.items()}
    torch.testing.assert_close(nested.pop("state_dict"), narrow, rtol=0, atol=0)
    assert nested.pop("pytorch-lightning_version") == "2.0.0"
    assert zipfile.ZipFile(folder / "ours.ckpt").testzip() is None
    assert nested == {"epoch": 2, "notes": [0.5, None, True, "é"], "global_step": 20}


def test_fsdp2_loads_our_checkpoint_at_another_world_size(run, runs):
    folder = runs[3]
    run("zeroshard", "consolidate", folder / "ours", folder / "expected.safetensors")
    run("zeroshard", "launch", "-n", 3, sys.executable, PEER, "fsdp2", folder)
    loaded = load_file(folder / "fsdp2.safetensors")
    assert loaded.pop("optim.state.0.weight.step") == 20
    assert loaded.pop("optim.state.0.weight.exp_avg").count_nonzero() == 7 * 13
    torch.testing.assert_close(loaded, load_file(folder / "expected.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}]
)
def test_we_read_what_torch_save_writes(run, tmp_path, options):
    base = torch.randn(2100, 2300)
    state = torch.nn.BatchNorm1d(3).state_dict()
    state.update(
        plain=base,
        tied=base,
        transposed=base.t(),
        strided=base[3:50:2, 5:],
        scalar=torch.tensor(2.5),
        expanded=base[0, :4].expand(3, 4),
        parameter=torch.nn.Parameter(base[:2].bfloat16()),
        empty=torch.empty(0, 8),
        half=base[:5].half(),
        double=base[:5].double(),
    )
    if "_use_new_zipfile_serialization" not in options:
        state["float8"] = base[:5].to(torch.float8_e4m3fn)
    torch.save(state, tmp_path / "in.bin", **options)
    run("zeroshard", "consolidate", tmp_path / "in.bin", tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True)
    expected = {
        name: value.float() if value.is_floating_point() else value for name, value in state.items()
    }
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    assert loaded["tied"].data_ptr() == loaded["plain"].data_ptr()


def test_the_state_dict_is_found_beside_other_state_or_the_file_is_refused(run, refusal, tmp_path):
    weights = dict(network().state_dict())
    given, out = tmp_path / "in.pt", tmp_path / "out.safetensors"
    rest = {
        "epoch": 5,
        "loss": torch.tensor(0.4),
        "optimizer": {"state": {0: {"m": torch.ones(2)}}},
    }
    for key in ("model_state_dict", "net"):
        torch.save({key: weights, **rest}, given)
        run("zeroshard", "consolidate", given, out)
        torch.testing.assert_close(load_file(out), weights, rtol=0, atol=0)
    placeholder = {"module": {"w": torch.empty(0)}, "param_shapes": [{"w": torch.Size([8, 4])}]}
    for cause, saved in {
        "generator, critic": {"generator": weights, "critic": weights},
        "negated": {"w": torch.ones(3)._neg_view()},
        "stage 3": placeholder,
        "parallelism": {"module": weights, "mp_world_size": 2},
    }.items():
        torch.save(saved, given)
        assert cause in refusal("zeroshard", "consolidate", given, out)


def test_a_trainers_checkpoint_with_aligned_parameters_keeps_its_config(run, refusal, tmp_path):
    weights = {"a": torch.randn(3), "b": torch.randn(2, 3), "c": torch.randn(5)}
    gaps = [1, 2, 0]
    flat = torch.cat(
        [torch.cat([w.flatten(), torch.zeros(n)]) for w, n in zip(weights.values(), gaps)]
    )
    tag = tmp_path / "theirs/global_step1"
    tag.mkdir(parents=True)
    (tag.parent / "latest").write_text(tag.name)
    (tag.parent / "config.json").write_text('{"model_type": "llama"}')
    model = {
        "module": weights,
        "param_shapes": [{k: w.shape for k, w in weights.items()}],
        "buffer_names": [],
    }
    torch.save(model, tag / "mp_rank_00_model_states.pt")
    for rank, part in enumerate(flat.split(10)):
        state = {
            "zero_stage": 2,
            "partition_count": [2],
            "single_partition_of_fp32_groups": [part.clone()],
            "param_alignment_paddings": [gaps],
        }
        torch.save(
            {"optimizer_state_dict": state}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        )
    run("zeroshard", "consolidate", tag.parent, tmp_path / "out")
    torch.testing.assert_close(
        load_file(tmp_path / "out/model.safetensors"), weights, rtol=0, atol=0
    )
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "llama"

    # What is left is a stage 0 checkpoint, and then one of two tensor-parallel ranks.
    for path in tag.glob("*optim*"):
        path.unlink()
    torch.save(model, tag / "mp_rank_01_model_states.pt")
    assert "parallelism" in refusal("zeroshard", "consolidate", tag.parent, tmp_path / "out")
