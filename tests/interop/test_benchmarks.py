"""The benchmarks on tiny models. They fail by themselves if the peers' losses differ from ours."""

import os
import shutil
import sys
from pathlib import Path

COMPARE = Path(__file__).parents[2] / "tools/bench/compare.py"
# How often each work compares the sides' losses. Every run of a side starts Python again, so most
# works run only under --full. The GPU bundle's script tries the GPU's works.
AGREEMENTS = {"init": 0, "small_step": 1, "update": 0}
if "ZEROSHARD_TEST_FULL" in os.environ:
    AGREEMENTS |= {"load": 0, "step_variants": 2, "gpu_step": 1, "gpu_offload": 0}


def test_the_comparisons_run_and_agree(run, tmp_path):
    programs, chart = Path(shutil.which("zeroshard")).parent, tmp_path / "chart.svg"
    flags = ("--small", "--repeats=1", "--chart", chart, "--only", *AGREEMENTS)
    printed = run(sys.executable, COMPARE, programs, *flags)
    assert printed.count("The losses agree") == sum(AGREEMENTS.values())
    assert "Adam for bf16" in printed
    assert printed.count("MFU") == (3 if "gpu_step" in AGREEMENTS else 0)
    assert "DeepSpeed" in chart.read_text()
