"""Whole programs under torchrun and `zeroshard launch`."""

import os
import signal
import subprocess
import sys

import pytest
from conftest import free_port

TRAINING = """
import sys, torch, torch.distributed as dist, zeroshard as zs
if sys.argv[1] == "before":
    dist.init_process_group("gloo")
with zs.ZeroInit():
    model = torch.nn.Linear(5, 7)
optimizer = {"type": "SGD", "params": {"lr": 1}}
engine = zs.Engine(model, {"optimizer": optimizer, "gradient_clipping": 0})
before = engine.state_dict()["weight"]
if sys.argv[1] == "after":
    dist.init_process_group("gloo")
engine.backward(model(torch.arange(5.0) * (1 + zs.rank())).sum())
if dist.is_initialized():
    dist.barrier()
engine.step()
# The gradient of each row is the mean of the two ranks' inputs.
moved = before - engine.state_dict()["weight"]
torch.testing.assert_close(moved, 1.5 * torch.arange(5.0).expand(7, 5))
sys.stdout.write(f"rank {zs.rank()} has trained\\n")
"""
WAITING = """
import time, zeroshard as zs
mesh = zs.Mesh()
mesh.any(False)
if zs.rank() == 1:
    time.sleep(600)
try:
    print("waiting", flush=True)
    mesh.any(False)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize(
    ("launcher", "group"),
    [
        ("torchrun", "before"),
        pytest.param("launch", "after", marks=pytest.mark.full),
        pytest.param("torchrun", "none", marks=pytest.mark.full),
        pytest.param("torchrun", "after", marks=pytest.mark.full),
        pytest.param("launch", "none", marks=pytest.mark.full),
        pytest.param("launch", "before", marks=pytest.mark.full),
    ],
)
def test_a_program_runs_with_or_without_torch_distributed(launcher, group):
    command = {
        "torchrun": (
            "torch.distributed.run",
            "--nproc-per-node=2",
            f"--master-port={free_port()}",
            "--no-python",
        ),
        "launch": ("zeroshard", "launch", "-n", "2"),
    }[launcher]
    done = subprocess.run(
        [sys.executable, "-m", *command, sys.executable, "-c", TRAINING, group],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert "rank 0 has trained" in done.stdout and "rank 1 has trained" in done.stdout


@pytest.mark.full
def test_ctrl_c_ends_a_wait_for_other_ranks():
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    waiter, sleeper = (
        subprocess.Popen(
            [sys.executable, "-c", WAITING],
            env={**os.environ, **job, "RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        for rank in "01"
    )
    try:
        assert waiter.stdout.readline() == "waiting\n"
        with pytest.raises(subprocess.TimeoutExpired):
            waiter.wait(1)
        waiter.send_signal(signal.SIGINT)
        assert waiter.communicate(timeout=60)[0] == "interrupted\n"
    finally:
        waiter.kill()
        sleeper.kill()
