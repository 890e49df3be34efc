"""Runs programs against a deadline, and records each result as it comes."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from results import FAILED, FIGURE, OUT_OF_TIME, PASSED

# The launcher labels the lines of each rank.
_LABEL = re.compile(r"^\[rank \d+\] ")
_LINES_SHOWN = 25


@dataclass(frozen=True)
class Program:
    name: str
    command: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    # A program's own limit in seconds. The step's deadline applies as well.
    limit: float = math.inf
    # A pattern for the lines to record as figures, if the program does not use results.py.
    figures: str | None = None


class Supervisor:
    """Any number of threads may run programs at once."""

    def __init__(self, out: Path) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.deadline = math.inf  # On the clock of time.monotonic.
        self._out = out
        self._cancelled = False
        self._lock = threading.Lock()
        self._said: list[str] = []
        for name in ("summary.txt", "log.txt"):
            (out / name).write_text("")

    def cancel(self) -> None:
        self._cancelled = True

    def has_time(self) -> bool:
        return not self._cancelled and time.monotonic() < self.deadline

    def say(self, line: str) -> None:
        with self._lock, (self._out / "summary.txt").open("a") as summary:
            self._said.append(line)
            print(line, file=summary)
            print(line, flush=True)

    def log(self, heading: str, text: str) -> None:
        with self._lock, (self._out / "log.txt").open("a") as log:
            print(f"== {heading}\n{text}", file=log)

    def output_of(self, program: Program) -> str | None:
        """Runs a program. If it does not succeed, this says so and returns None."""
        if not self.has_time():
            self.say(f"{OUT_OF_TIME}{program.name} did not start")
            return None
        start = time.monotonic()
        lines: list[str] = []
        try:
            for line in self._lines_of(program):
                lines.append(line)
                self._relay(program, _LABEL.sub("", line))
            return "\n".join(lines)
        except subprocess.TimeoutExpired:
            # A program that the step's deadline stops may have been healthy.
            kind, reason = FAILED if self.has_time() else OUT_OF_TIME, "stopped"
        except subprocess.CalledProcessError as error:
            kind, reason = FAILED, f"exit code {error.returncode}"
        except OSError as error:
            kind, reason = FAILED, str(error)
        finally:
            self.log(program.name, "\n".join(lines))
        self.say(f"{kind}{program.name} ({reason} after {time.monotonic() - start:.0f} s)")
        print("".join(f"    {line}\n" for line in lines[-_LINES_SHOWN:]), end="", flush=True)
        return None

    def check(self, program: Program) -> bool:
        """Runs a program, and says whether it succeeded."""
        start = time.monotonic()
        printed = self.output_of(program)
        if printed is None:
            return False
        verdict = "skipped: " if "[  SKIPPED ]" in printed else PASSED
        self.say(f"{verdict}{program.name} ({time.monotonic() - start:.0f} s)")
        return True

    def conclude(self, seconds: float) -> int:
        """Repeats what matters for a caller that keeps only the end, and returns the exit code."""
        passed, figures, failed, late = (
            [line for line in self._said if line.startswith(kind)]
            for kind in (PASSED, FIGURE, FAILED, OUT_OF_TIME)
        )
        print("== The figures and failures again", *figures, *failed, *late, sep="\n")
        self.say(
            f"{seconds:.0f} s: {len(passed)} passed, {len(failed)} failed, {len(late)} out of time."
        )
        print(f"The results are in {self._out}.")
        return 1 if failed or late else 0

    def _relay(self, program: Program, line: str) -> None:
        if line.startswith((PASSED, FAILED, FIGURE)):
            self.say(line)
        elif program.figures and re.search(program.figures, line):
            self.say(f"{FIGURE}{program.name}: {line.strip()}")

    def _lines_of(self, program: Program) -> Iterator[str]:
        """Yields the output as it comes, and then raises an error if the program has failed."""
        end = time.monotonic() + program.limit
        command = [str(word) for word in program.command]
        # With a pipe, this would wait for any process that the program has left behind.
        with tempfile.NamedTemporaryFile() as out, open(out.name, errors="replace") as reader:
            process = subprocess.Popen(
                command,
                env={**os.environ, **program.env},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
            rest = ""
            while process.poll() is None and self.has_time() and time.monotonic() < end:
                time.sleep(0.05)
                *whole, rest = (rest + reader.read()).split("\n")
                yield from whole
            code = process.poll()
            # A launcher's ranks are in other groups, but they end with the launcher.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            # The next program needs the GPU's memory back, but a hung driver must not stop the run.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            yield from (rest + reader.read()).splitlines()
        if code is None:
            raise subprocess.TimeoutExpired(command, program.limit)
        if code != 0:
            raise subprocess.CalledProcessError(code, command)
