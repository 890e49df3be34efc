"""The benchmarks on tiny models. They fail by themselves if the peers' losses differ from ours."""

import shutil
import sys
from pathlib import Path

import pytest

COMPARE = Path(__file__).parents[2] / "tools/bench/compare.py"
# How often each work compares the sides' losses.
AGREEMENTS = {"init": 0, "small_step": 1, "update": 0, "load": 0, "step_variants": 2}
AGREEMENTS |= {"gpu_step": 1, "gpu_offload": 0, "export": 0}


@pytest.mark.full
def test_the_comparisons_run_and_agree(run, tmp_path):
    programs, chart = Path(shutil.which("zeroshard")).parent, tmp_path / "chart.svg"
    flags = ("--small", "--repeats=1", "--chart", chart, "--only", *AGREEMENTS)
    printed = run(sys.executable, COMPARE, programs, *flags)
    assert printed.count("The losses agree") == sum(AGREEMENTS.values())
    assert "Adam for bf16" in printed
    assert printed.count("MFU") == 3
    assert "DeepSpeed" in chart.read_text()
