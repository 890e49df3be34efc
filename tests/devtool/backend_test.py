"""The build backend, with stand-ins for PyTorch and the installers, so nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

BACKEND = Path(__file__).resolve().parents[2] / "python/backend"
sys.path.insert(0, str(BACKEND))
import zeroshard_backend  # noqa: E402
from devtool import packages  # noqa: E402


def write_program(path: Path, body: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class InFolder(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp()).resolve()
        self.addCleanup(shutil.rmtree, self.folder)


class WithoutPipOrTorch(InFolder):
    def python(self, code: str, **env: str) -> "subprocess.CompletedProcess[str]":
        """Runs `code` in a Python that has only its standard library and the test's folder."""
        start = (
            "import pathlib, zeroshard_backend as backend\n"
            f"backend.packages.TOOLCHAIN = pathlib.Path({str(self.folder)!r})\n"
        )
        return subprocess.run(
            [sys.executable, "-S", "-B", "-c", start + code],
            env={"PYTHONPATH": f"{BACKEND}:{self.folder}", "PATH": str(self.folder), **env},
            capture_output=True,
            text=True,
            check=False,
        )

    def test_an_sdist_needs_only_what_the_backend_asks_for(self) -> None:
        asked = self.python("print(*backend.get_requires_for_build_sdist())")
        self.assertRegex(asked.stdout, r"^scikit-build-core\S*\n$")
        (self.folder / "scikit_build_core").mkdir()
        (self.folder / "scikit_build_core/build.py").write_text("build_sdist = str.upper")
        built = self.python("print(backend.build_sdist('dist'))")
        self.assertEqual(built.stdout, "DIST\n", built.stderr)

    def test_every_other_hook_gives_advice_before_it_installs_anything(self) -> None:
        for kind in ("wheel", "editable"):
            for hook in (f"prepare_metadata_for_build_{kind}", f"build_{kind}"):
                with self.subTest(hook):
                    self.assertIn("--no-build-isolation", self.python(f"backend.{hook}('')").stderr)
                    self.assertEqual(list(self.folder.iterdir()), [])

    def test_the_uv_that_started_the_build_installs_its_tools(self) -> None:
        uv = self.folder / "not on PATH/uv"
        write_program(uv, f'echo "$@"; {shutil.which("mkdir")} "$7"')
        done = self.python("backend.packages.python_library('tool>=1')", UV=str(uv))
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stderr, r"^pip install --python .* tool>=1\n$")

    def test_with_no_installer_the_message_says_how_to_get_one(self) -> None:
        self.assertIn("ensurepip", self.python("backend.packages.python_library('tool')").stderr)


class ForCuda13(InFolder):
    def prepare(self, nvcc_release: str, **env: str) -> "tuple[dict[str, str], list[str]]":
        """The variables and CMake definitions that the backend makes, and the packages it gets."""
        write_program(self.folder / "bin/nvcc", f"echo 'release {nvcc_release}, V{nvcc_release}.1'")
        torch = SimpleNamespace(
            __spec__=mock.Mock(),
            version=SimpleNamespace(cuda="13.2"),
            cuda=SimpleNamespace(is_available=lambda: False),
            utils=SimpleNamespace(cmake_prefix_path=self.folder / "torch/share/cmake"),
        )
        write_program(self.folder / "tools/targets/linux/bin/nvcc", "")
        install = mock.Mock(return_value=self.folder / "tools")
        variables = {"PATH": str(self.folder / "bin"), **env}
        with (
            mock.patch.dict(sys.modules, torch=torch),
            mock.patch.object(packages, "conda_environment", install),
            mock.patch.dict(os.environ, variables, clear=True),
        ):
            zeroshard_backend._prepare_environment()
            defines = dict(
                each.split("=") for each in os.environ["SKBUILD_CMAKE_DEFINE"].split(";")
            )
            return {**os.environ, **defines}, install.call_args.args[1]

    def test_an_nvcc_of_cuda_12_is_passed_over(self) -> None:
        settings, specs = self.prepare("12.8")
        self.assertIn("cuda-version=13.2", specs)
        self.assertEqual(settings["CUDACXX"], str(self.folder / "tools/bin/nvcc"))
        self.assertEqual(
            settings["CUDA_TOOLKIT_ROOT_DIR"], str(self.folder / "tools/targets/linux")
        )

    def test_an_nvcc_of_cuda_13_is_used(self) -> None:
        settings, specs = self.prepare("13.0")
        self.assertNotIn("cuda-nvcc", specs)
        self.assertEqual(settings["CUDACXX"], str(self.folder / "bin/nvcc"))
        self.assertNotIn("CUDA_TOOLKIT_ROOT_DIR", settings)

    def test_the_users_definitions_are_kept_and_win(self) -> None:
        settings, _ = self.prepare("13.0", SKBUILD_CMAKE_DEFINE="A=1;CMAKE_MAKE_PROGRAM=mine")
        self.assertEqual((settings["A"], settings["CMAKE_MAKE_PROGRAM"]), ("1", "mine"))


if __name__ == "__main__":
    unittest.main()
