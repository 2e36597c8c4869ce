"""Runs a built `fusestep`."""

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Row = dict[str, Any]

# The seconds after which one row, or one of PyTorch's modes, is taken to hang.
PATIENCE = 180


class Failure(Exception):
    """A part of the benchmark did not run. The rest can go on."""


def next_line(process: subprocess.Popen[str], seconds: float) -> str:
    """Empty at the end, and if the process prints none in time and is killed."""
    watchdog = threading.Timer(seconds, process.kill)
    watchdog.start()
    try:
        return process.stdout.readline() if process.stdout else ""
    finally:
        watchdog.cancel()


@dataclass(frozen=True)
class Command:
    binary: str
    threads: int
    adapter: str | None = None

    def lines(self, arguments: Sequence[str]) -> Iterator[str]:
        """Each line as it is printed, and then a `Failure` if the command ends badly."""
        environment = {**os.environ, "RAYON_NUM_THREADS": str(self.threads)}
        command = [self.binary, *arguments, *(["--adapter", self.adapter] if self.adapter else [])]
        with tempfile.TemporaryFile("w+") as errors:
            with subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as process:
                while line := next_line(process, PATIENCE if arguments[0] == "bench" else 10 * PATIENCE):
                    yield line
            if process.returncode:
                errors.seek(0)
                cause = " ".join(errors.read().split())[-2000:]
                raise Failure(f"`{arguments[0]}` ended with status {process.returncode}: {cause}")

    def json(self, arguments: Sequence[str]) -> Iterator[Row]:
        return map(json.loads, self.lines([*arguments, "--json"]))

    def listed(self, flags: Sequence[str]) -> list[Row]:
        return list(self.json(["bench", *flags, "--list"]))

    def run(self, flags: Sequence[str], listed: Sequence[Row]) -> Iterator[Row]:
        """The results of `listed` rows. One that kills the process fails, and a new process takes the rest."""
        pending = list(listed)
        while pending:
            count, cause = len(pending), "`bench` printed no result"
            try:
                for row in self.json(["bench", *flags, "--rows", ",".join(str(row["row"]) for row in pending)]):
                    del pending[0]
                    yield row
            except Failure as failure:
                cause = str(failure)
            # A later row may only have suffered from an earlier one, so it gets a process of its own.
            if len(pending) == count:
                yield {**pending.pop(0), "failure": cause}
