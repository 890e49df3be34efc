"""The builds: against conda-forge's CPU LibTorch, and against PyTorch's CUDA wheels."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .packages import conda_environment, python_environment
from .process import BUILD, ROOT, TOOLCHAIN, announce, output, run

LIBTORCH = "libtorch=2.14.*=cpu_*"
# A GPU bundle runs on a host that has these versions.
CUDA_PYTHON = "3.12"
CUDA_TORCH = "2.11.0"
OLDEST_TRANSFORMERS = "transformers==5.17.0"
_HUGGING_FACE = (OLDEST_TRANSFORMERS, "accelerate==1.15.0")
# The one that CUDA_TORCH's wheel depends on.
_NCCL = "nvidia-nccl-cu13==2.28.9"
CUDA_ARCHITECTURES = "7.5;8.0;9.0+PTX"

_ARCH = {"x86_64": "64"}.get(platform.machine(), platform.machine())
# The old sysroot lets the binaries run on any distribution with glibc 2.28.
_TOOLS = (
    f"gxx_linux-{_ARCH}=14",
    f"sysroot_linux-{_ARCH}=2.28",
    "cmake>=4",
    "ninja",
    "ccache",
    "mold",
    "libboost-devel=1.91",
    "gtest",
    "gmock",
    "xxhash",
    "indicators",
    "cli11",
)


@dataclass(frozen=True)
class Build:
    preset: str
    prefix: Path
    env: dict[str, str]
    variant: str = ""

    @property
    def folder(self) -> Path:
        return BUILD / (self.preset + self.variant)

    def program(self, name: str) -> Path:
        return self.folder / "bin" / name

    def clang_flags(self) -> list[str]:
        """Gives Clang the standard library of the build's GCC."""
        compiler = self.env["CXX"]
        return [
            "-std=c++20",
            f"--sysroot={output(compiler, '-print-sysroot')}",
            f"--gcc-install-dir={Path(output(compiler, '-print-libgcc-file-name')).parent}",
            f"--target={output(compiler, '-dumpmachine')}",
        ]

    def configure(self) -> None:
        stamp = self.folder / "zeroshard-options.txt"
        wanted = f"{self.prefix}\n{(ROOT / 'CMakePresets.json').read_text()}"
        if not stamp.exists() or stamp.read_text() != wanted:
            command = ("cmake", "--fresh", "--preset", self.preset, "-B", self.folder)
            run(*command, env=self.env, chatter=True)
            stamp.write_text(wanted)

    def with_python(self, python: Path) -> Build:
        """Adds the target `zeroshard_python`, which puts the package in `folder / "python"`."""
        self.configure()
        wanted = ("ZEROSHARD_PYTHON:BOOL=ON", f"Python_EXECUTABLE:FILEPATH={python}")
        if not set(wanted) <= set((self.folder / "CMakeCache.txt").read_text().splitlines()):
            run("cmake", *(f"-D{each}" for each in wanted), self.folder, env=self.env, chatter=True)
        return self

    def make(self, *targets: str) -> Build:
        announce(f"Building {', '.join(targets) or 'everything'} in build/{self.folder.name}")
        self.configure()
        command = ("cmake", "--build", self.folder, "--parallel", str(jobs()))
        run(*command, "--target", *(targets or ("all",)), env=self.env, chatter=True)
        return self


def jobs() -> int:
    """One for each core, as far as memory allows: a compiler takes up to 2 GiB."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory >> 31))


def has_gpu() -> bool:
    if not shutil.which("nvidia-smi") or os.environ.get("ZEROSHARD_DEVICE", "").lower() == "cpu":
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).stdout


def _environment(prefix: Path, preset: str, *more_prefixes: Path) -> dict[str, str]:
    compiler = f"{prefix}/bin/{platform.machine()}-conda-linux-gnu-"
    path = [BUILD / preset / "bin", prefix / "bin", os.environ["PATH"]]
    return {
        **os.environ,
        "PATH": os.pathsep.join(map(str, path)),
        "CC": compiler + "gcc",
        "CXX": compiler + "g++",
        "CMAKE_PREFIX_PATH": os.pathsep.join(map(str, [*more_prefixes, prefix])),
        "LDFLAGS": f"-Wl,-rpath,{prefix}/lib -Wl,-rpath-link,{prefix}/lib -L{prefix}/lib",
        "CCACHE_DIR": os.environ.get("CCACHE_DIR", str(TOOLCHAIN / "ccache")),
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_mtime,include_file_ctime",
    }


def cpu_build() -> Build:
    prefix = conda_environment("cpu", [*_TOOLS, LIBTORCH])
    return Build("cpu", prefix, _environment(prefix, "cpu"))


def sanitized_build(sanitizer: str) -> Build:
    prefix = cpu_build().prefix
    suppressions = ROOT / "tests/support/tsan.supp"
    options = {
        # LibTorch leaks its singletons by design, and so does the job.
        "ASAN_OPTIONS": "detect_leaks=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "TSAN_OPTIONS": f'suppressions="{suppressions}" report_thread_leaks=0',
    }
    return Build(sanitizer, prefix, {**_environment(prefix, sanitizer), **options})


def nvcc_for(cuda: str) -> str | None:
    """The nvcc on PATH, if it has the major version of `cuda`."""
    nvcc = shutil.which("nvcc")
    release = f"release {cuda.partition('.')[0]}."
    return nvcc if nvcc and release in output(nvcc, "--version") else None


def toolkit_packages(cuda: str) -> tuple[str, ...]:
    return (f"cuda-version={cuda}", "cuda-nvcc", "cuda-libraries-dev", "cuda-nvtx-dev")


def _against_wheel(preset: str, variant: str, name: str, requirements: Sequence[str]) -> Build:
    """Needs no GPU. It uses the CUDA 13 toolkit on PATH, or else installs one.

    The build's prefix has only Python and the `requirements`, as a GPU host does. The compilers and
    the C++ libraries are in an environment of their own.
    """
    nvcc = nvcc_for("13.0")
    toolkit = () if nvcc else toolkit_packages("13.0")
    tools = conda_environment("cuda", [*_TOOLS, "patchelf", *toolkit])
    prefix = python_environment(name, [f"python={CUDA_PYTHON}"], requirements)
    torch = prefix / f"lib/python{CUDA_PYTHON}/site-packages/torch"
    env = _environment(tools, preset + variant, torch)
    env["CUDACXX"] = nvcc or str(tools / "bin/nvcc")
    env["CUDAHOSTCXX"] = env["CXX"]
    # One architecture is enough to show that the kernels compile, and each takes as long again.
    env.setdefault("TORCH_CUDA_ARCH_LIST", CUDA_ARCHITECTURES if preset == "cuda" else "9.0")
    return Build(preset, prefix, env, variant)


def wheel_build(version: str = CUDA_TORCH, optimized: bool = True) -> Build:
    preset = "cuda" if optimized else "cuda-unoptimized"
    if version == CUDA_TORCH:
        return _against_wheel(preset, "", "wheel", [f"torch=={version}", *_HUGGING_FACE])
    variant = "-" + re.sub(r"[^\w.]", "_", version)
    return _against_wheel(preset, variant, f"wheel{variant}", [f"torch=={version}"])


def wheel_headers_build() -> Build:
    """Can compile, but not run, because it leaves out the gigabytes that the wheel depends on."""
    requirements = ["--no-deps", "--no-compile", f"torch=={CUDA_TORCH}", _NCCL]
    return _against_wheel("cuda-unoptimized", "-headers", "wheel-headers", requirements)


def native_build() -> Build:
    return wheel_build() if has_gpu() else cpu_build()
