"""A two-task job under the real slurmctld and slurmd, which talk only on loopback."""

import json
import os
import shlex
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
SchedulerParameters=sched_interval=1
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=all Nodes={host} Default=YES State=UP
"""


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.fixture
def slurm(tmp_path):
    """Starts a cluster in a network and under a host name of its own. Returns a command runner."""
    if os.geteuid() != 0:
        pytest.skip("slurmd needs root")
    (tmp_path / "slurm.conf").write_text(CONFIG.format(host="localhost", folder=tmp_path))
    (tmp_path / "munge.key").write_bytes(os.urandom(64))
    env = {**os.environ, "SLURM_CONF": str(tmp_path / "slurm.conf"), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:

        def start(*words, **options):
            process = stack.enter_context(subprocess.Popen(words, env=env, text=True, **options))
            stack.callback(process.terminate)
            return process

        # Slurm resolves no name on a host whose only address is 127.0.0.1.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
        script = f"hostname localhost && {network} && echo ready && exec sleep 900"
        holder = start("unshare", "--net", "--uts", "sh", "-c", script, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == "ready\n"
        inside = ("nsenter", "--net", "--uts", "--target", str(holder.pid))
        files = (f"--{kind}-file={tmp_path}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={tmp_path}/munge.socket", *files)
        wait_until((tmp_path / "munge.socket").exists)
        start(*inside, "slurmctld", "-D")
        start(*inside, "slurmd", "-D")

        def slurm(*words):
            done = subprocess.run(
                [*inside, *words],
                env=env,
                cwd=tmp_path,
                capture_output=True,
                text=True,
                timeout=120,
            )
            return done.stdout.strip()

        wait_until(lambda: slurm("sinfo", "-h", "-o", "%T") == "idle", seconds=30)
        stack.callback(slurm, "scancel", "--signal=KILL", "--user=root")
        yield slurm


@pytest.mark.full
def test_a_job_saves_at_the_time_limits_signal_and_goes_on_after_a_requeue(slurm, tmp_path):
    out = tmp_path / "run"
    flags = ("--model", "gpt2-tiny", "--seq-len", "16", "--data", str(ROOT / "LICENSE"))
    command = ("zeroshard", "train", *flags, "--steps", "1000000", "--out", str(out), "--resume")
    # Slurm sends the signal at its first check that finds fewer than 115 seconds left.
    options = ("--ntasks=2", "--time=2", "--signal=USR1@115", "--requeue", "--open-mode=append")
    job = slurm(
        "sbatch", "--parsable", *options, "--output=log", "--wrap", shlex.join(["srun", *command])
    )

    def state():
        return slurm("squeue", "-h", "--states=all", "-j", job, "-o", "%T")

    def log():
        return (tmp_path / "log").read_text()

    wait_until(lambda: state() in ("COMPLETED", "FAILED", "TIMEOUT"))
    assert state() == "COMPLETED", log()
    saved = int((out / "latest").read_text().strip().removeprefix("step-"))
    assert saved > 0 and "Rank 1 of 2" in log()

    slurm("scontrol", "requeue", job)
    wait_until(lambda: f"Resuming after step {saved}" in log())
    wait_until(lambda: len((out / "metrics.jsonl").read_text().splitlines()) > saved + 2)
    # Requeueing a running job sends SIGTERM, as preemption does.
    slurm("scontrol", "requeuehold", job)
    wait_until(lambda: state() == "PENDING")
    steps = [json.loads(line)["step"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert steps == list(range(1, len(steps) + 1))
    assert (out / "latest").read_text().strip() == f"step-{steps[-1]}", log()
