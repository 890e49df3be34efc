import os
import subprocess

import pytest

PEER_SETTINGS = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}


@pytest.fixture(scope="session")
def run():
    def run(*words, stdin=None):
        done = subprocess.run(
            [str(word) for word in words],
            env={**os.environ, **PEER_SETTINGS},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
        return done.stdout

    return run


@pytest.fixture(scope="session")
def refusal():
    """Runs a command that must fail, and returns its message."""

    def refusal(*words):
        done = subprocess.run(
            [str(word) for word in words], capture_output=True, text=True, timeout=900, check=False
        )
        assert done.returncode == 1, done.stdout + done.stderr
        return done.stderr

    return refusal
