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
        # The parts of earlier runs into this folder stay until this one has their like.
        path = folder / "matrix.json"
        self.earlier: Row = json.loads(path.read_text("utf-8")) if path.is_file() else {}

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

    def parts(self) -> Row:
        own = {"check": self.check, **self.sections, "overheads": self.overheads}
        return self.earlier | {key: part for key, part in own.items() if part} | {"failures": self.failures}

    def tables(self) -> dict[str, list[Row]]:
        """The sections of rows, those of one device together."""
        keys = [key for key in self.parts() if " " in key]
        return {key: self.parts()[key] for key in sorted(keys, key=lambda key: key.startswith("cpu"))}

    def markdown(self) -> str:
        check, overheads = (self.parts().get(key) for key in ("check", "overheads"))
        text = ["### Check", check.replace("\n|", "\n\n|", 1).strip()] if check else []
        for key, rows in self.tables().items():
            if (heading := f"### {place(rows[0])}") not in text:
                text.append(heading)
            text += [f"#### {key.split(maxsplit=1)[1]}", table(rows)]
        if overheads:
            text += ["### What is not a step", overheads_table(overheads)]
        if self.failures:
            text += ["### Failures", "\n".join(f"- {failure}" for failure in self.failures)]
        return "\n\n".join(
            [*text, f"PyTorch {self.torch_version}. The last run took {time.monotonic() - self.began:.0f} s."]
        )

    def write(self) -> None:
        for name, text in {"matrix.json": json.dumps(self.parts(), indent=1), "matrix.md": self.markdown()}.items():
            # A run that is cut off leaves a whole file.
            partial = self.folder / f"{name}.partial"
            partial.write_text(text + "\n", encoding="utf-8")
            partial.replace(self.folder / name)
