"""The benchmarks on tiny models. They fail by themselves if the peers' losses differ from ours."""

import shutil
import sys
from pathlib import Path

COMPARE = Path(__file__).parents[2] / "tools/bench/compare.py"


def test_the_cpu_and_gpu_comparisons_run_and_agree(run, tmp_path):
    programs, chart = Path(shutil.which("zeroshard")).parent, tmp_path / "chart.svg"
    works = ("load", "small_step", "step_variants", "update", "gpu_step", "gpu_offload")
    flags = ("--small", "--repeats=1", "--chart", chart, "--only", *works)
    printed = run(sys.executable, COMPARE, programs, *flags)
    assert printed.count("The losses agree") == 4
    assert "Adam for bf16" in printed
    assert printed.count("MFU") == 3
    assert "DeepSpeed" in chart.read_text()
