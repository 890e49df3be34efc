"""The same program under the real torchrun and mpirun, and on two hosts."""

import json
import os
import pty
import signal
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TEXT = Path(__file__).parents[2] / "LICENSE"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # They exist only inside the tests' own namespaces.


def training(out, steps=20, *flags):
    shape = ("--model", "gpt2-tiny", "--seq-len", 16, "--data", TEXT)
    return ["zeroshard", "train", *shape, "--steps", steps, "--out", out, *flags]


def losses(out):
    path = out / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line)["loss"] for line in lines]


def wait_until(holds):
    deadline = time.monotonic() + 180
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ranks_of(out):
    """The IDs of the processes that train into `out`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = (process / "cmdline").read_bytes().split(b"\0")
        except OSError:
            continue
        if words[0].endswith(b"zeroshard") and bytes(out) in words:
            found.append(int(process.name))
    return found


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(*words, **variables):
            process = subprocess.Popen(
                [str(word) for word in words],
                env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            stack.enter_context(process)
            stack.callback(
                lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL)
            )
            return process

        yield start


def finish(process, code=0):
    output = process.communicate(timeout=180)[0]
    assert process.returncode == code, output
    return output


@pytest.fixture(scope="module")
def expected(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    run(*training(out, 200, "-n", 2))
    return losses(out)


def test_mpirun(run, tmp_path, expected):
    run("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, *training(tmp_path))
    assert losses(tmp_path) == expected[:20]


def test_torchrun_restarts_from_the_last_checkpoint(start, tmp_path, expected):
    launcher = ("torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    command = training(tmp_path, 200, "--resume", "--save-every", 10, "--keep-last", 2)
    job = start(*launcher, "--max-restarts=1", "--no-python", *command)
    wait_until(lambda: len(losses(tmp_path)) > 15)
    os.kill(max(ranks_of(tmp_path)), signal.SIGKILL)
    assert "Resuming after step" in finish(job)
    assert losses(tmp_path) == pytest.approx(expected, rel=1e-4)
    assert not ranks_of(tmp_path)


@pytest.fixture
def hosts(run, start):
    """Command prefixes for two hosts, each with its own network and its own /dev/shm."""
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    script = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo ready && exec sleep 900"
    holders = [start("unshare", "--net", "--mount", "sh", "-c", script) for _ in ADDRESSES]
    assert [holder.stdout.readline() for holder in holders] == ["ready\n"] * 2
    hosts = [("nsenter", "--net", "--mount", "--target", holder.pid) for holder in holders]
    pair = ("type", "veth", "peer", "name", "wire", "netns", holders[1].pid)
    run(*hosts[0], "ip", "link", "add", "wire", *pair)
    for host, address in zip(hosts, ADDRESSES):
        run(*host, "ip", "address", "add", f"{address}/24", "dev", "wire")
        run(*host, "ip", "link", "set", "wire", "up")
    return hosts


def test_torchrun_on_two_hosts_with_tensor_parallelism(start, hosts, tmp_path, expected):
    launcher = ("torchrun", "--nnodes=2", "--nproc-per-node=2", f"--master-addr={ADDRESSES[0]}")
    jobs = [
        start(
            *host,
            *launcher,
            f"--node-rank={node}",
            "--no-python",
            *training(tmp_path, 20, "--tp=2"),
        )
        for node, host in enumerate(hosts)
    ]
    for job in jobs:
        finish(job)
    assert losses(tmp_path) == pytest.approx(expected[:20], rel=1e-4)


def test_a_cut_link_ends_the_job_on_both_hosts(run, start, hosts, tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
    command = training(tmp_path, 10**6, "--save-every", 5, "--keep-last", 2)
    ranks = [
        start(*host, *command, **job, RANK=str(rank), ZEROSHARD_TIMEOUT="8")
        for rank, host in enumerate(hosts)
    ]
    wait_until(lambda: len(losses(tmp_path)) > 7)
    run(*hosts[1], "nft", "add table inet cut")
    run(
        *hosts[1],
        "nft",
        "add chain inet cut door { type filter hook input priority 0; policy drop; }",
    )
    first, second = (finish(rank, code=1) for rank in ranks)
    assert "rank 1: no answer" in first
    assert "lost its link to rank 0" in second
    assert not ranks_of(tmp_path)
    assert "All checksums match" in run("zeroshard", "inspect", tmp_path)


def test_tensorboard_reads_the_metrics(run, tmp_path):
    board = {"enabled": True, "output_path": str(tmp_path / "tableau de bord"), "job_name": "été"}
    config = tmp_path / "ds.json"
    config.write_text(json.dumps({"tensorboard": board, "wall_clock_breakdown": True}))
    run(*training(tmp_path / "run", 4, "-n", 2, "--config", config))
    events = EventAccumulator(str(tmp_path / "tableau de bord/été")).Reload()
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    for key in ("loss", "lr", "grad_norm", "tokens_per_second", "update_seconds", "val_loss"):
        written = {line["step"]: line[key] for line in lines if key in line}
        assert {event.step: event.value for event in events.Scalars(key)} == pytest.approx(written)
    assert all(event.value > 1e6 for event in events.Scalars("peak_memory_bytes"))


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(start, tmp_path):
    screen, terminal = pty.openpty()
    command = [str(word) for word in training(tmp_path / "terminal", 5, "-n", 2)]
    subprocess.run(command, stdout=terminal, stderr=terminal, timeout=180, check=True)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"[================] 100%" in shown.read(4096)
    piped = finish(start(*training(tmp_path / "pipe", 5, "-n", 2)))
    assert "100%" in piped
    assert "[=" not in piped
