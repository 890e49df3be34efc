import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

import pytest
import torch

SIMULATED = "ZEROSHARD_SIMULATOR_GPUS" in os.environ
# Ranks are forked from a process that has done the slow imports, and has computed nothing.
CONTEXT = multiprocessing.get_context("forkserver")
# Importing bitsandbytes starts CUDA, which a rank must do for itself.
SLOW_IMPORTS = ["zeroshard", "zeroshard.hf", "transformers.trainer", "peft", "families"]
CONTEXT.set_forkserver_preload(SLOW_IMPORTS if SIMULATED else [*SLOW_IMPORTS, "bitsandbytes"])
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ["TRITON_INTERPRET"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])


def _run_rank(variables, function, arguments, results):
    os.environ.update(variables)
    # A test must repeat, and the ranks' seeds differ as they do in a program that sets none.
    torch.manual_seed(int(variables.get("RANK", 0)))
    results.send(function(*arguments))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def ranks():
    """Runs a module's function as each rank of a job, and returns rank 0's result."""

    def ranks(count, function, *arguments, seconds=600, **variables):
        job = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        processes, pipes = [], []
        for rank in range(count):
            own = {**job, "RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}
            own = {key: str(value) for key, value in {**own, **variables}.items()}
            pipes.append(CONTEXT.Pipe(duplex=False))
            task = (own, function, arguments, pipes[-1][1])
            processes.append(CONTEXT.Process(target=_run_rank, args=task))
            processes[-1].start()
        results, deadline = {}, time.monotonic() + seconds
        try:
            while any(codes := [each.exitcode is None for each in processes]) or not codes:
                assert time.monotonic() < deadline, "the ranks timed out"
                assert not any(each.exitcode for each in processes), "a rank failed"
                results.update(
                    {i: pipe[0].recv() for i, pipe in enumerate(pipes) if pipe[0].poll()}
                )
                time.sleep(0.02)
            assert [each.exitcode for each in processes] == [0] * count
            return results[0] if 0 in results else pipes[0][0].recv()
        finally:
            for process in processes:
                process.kill()

    return ranks
