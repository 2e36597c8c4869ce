"""The matrix's results, which are on disk after every row."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from command import Failure, Row
from tables import failures, label, overheads_table, place, table


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder, self.began = folder, time.monotonic()
        self.torch_version = self.check = ""
        self.sections: dict[str, list[Row]] = {}
        self.overheads: list[Row] = []
        self.failures: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.began:4.0f} s  {text}", file=sys.stderr, flush=True)

    def fail(self, what: str) -> None:
        self.failures.append(what)
        self.say(f"FAILED: {what}")

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Records a failure of its body, and goes on."""
        try:
            yield
        except Failure as failure:
            self.fail(f"{what}: {failure}")
        self.write()

    def add(self, title: str, row: Row) -> None:
        self.sections.setdefault(f"{row['device']} {title}", []).append(row)
        if "failure" not in row:
            self.say(f"{row['device']} {title}: {label(row)}, {row['size']:,} parameters: {row['ms']:.4g} ms")
        for failure in failures(row):
            self.fail(failure)
        self.write()

    def markdown(self) -> str:
        text = ["### Check", self.check.replace("\n|", "\n\n|", 1).strip()] if self.check else []
        for key, rows in self.sections.items():
            if (heading := f"### {place(rows[0])}") not in text:
                text.append(heading)
            text += [f"#### {key.split(maxsplit=1)[1]}", table(rows)]
        if self.overheads:
            text += ["### What is not a step", overheads_table(self.overheads)]
        if self.failures:
            text += ["### Failures", "\n".join(f"- {failure}" for failure in self.failures)]
        return "\n\n".join(
            [*text, f"PyTorch {self.torch_version}. The run took {time.monotonic() - self.began:.0f} s."]
        )

    def write(self) -> None:
        data = {**self.sections, "overheads": self.overheads, "failures": self.failures}
        for name, text in {"matrix.json": json.dumps(data, indent=1), "matrix.md": self.markdown()}.items():
            # A run that is cut off leaves a whole file.
            partial = self.folder / f"{name}.partial"
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(self.folder / name)
