"""The peer scripts, against the command that `FUSESTEP` names."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

PEERS = Path(__file__).resolve().parents[2] / "benches" / "peers"
sys.path.insert(0, str(PEERS))

from command import Command, Failure, Row  # noqa: E402
from peer import Peer  # noqa: E402
from sections import scale  # noqa: E402

BINARY = str(Path(os.environ["FUSESTEP"]).resolve())

# Breaks one of PyTorch's modes, as a missing CUDA kernel does.
BROKEN_FOREACH = """
import sys
if "--multiprocessing-fork" in sys.argv:
    import torch
    def broken(*arguments, **options):
        raise RuntimeError("no kernel here")
    sys.modules["torch.optim.adam"]._multi_tensor_adam = broken
"""


def script(name: str, *arguments: object, **environment: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, PEERS / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment}, check=False)


def wrapped(folder: Path, shell: str) -> str:
    """A `fusestep` that runs `shell` first."""
    path = folder / "fusestep"
    path.write_text(f'#!/bin/sh\n{shell}\nexec "{BINARY}" "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_the_peer_script_times_both_sides() -> None:
    flags = ["--json", "--device", "cpu", "--method", "nesterov,lion", "--size", "1000", "--tensors", "3", "--clip"]
    result = script("torch_peer.py", BINARY, *flags)
    assert result.returncode == 0, result.stderr
    nesterov, lion = map(json.loads, result.stdout.splitlines())
    assert set(nesterov["torch_ms"]) == {"fused", "foreach"}
    assert "torch_ms" not in lion


def test_the_quick_matrix_runs_to_its_end_most_important_first(tmp_path: Path) -> None:
    result = script("matrix.py", BINARY, tmp_path, "--quick", "--largest", 8192, "--device", "gpu")
    assert result.returncode == 0, result.stderr
    headings = [line.lstrip("# ") for line in result.stdout.splitlines() if line.startswith("#")]
    assert [headings[0], *headings[2:]] == ["Check", "Headline", "Launch shapes", "Many tensors"]
    saved = json.loads((tmp_path / "matrix.json").read_text())
    assert [row["bytes_per_param"] for row in saved["gpu Headline"]] == [28, 12, 10, 32, 14]
    assert {row["state"] for row in saved["gpu Launch shapes"]} == {"full", "compact"}
    assert {row["layout"] for row in saved["gpu Many tensors"] if row["tensors"] > 1} == {"packed", "separate"}


def test_the_matrix_records_failures_and_goes_on(tmp_path: Path) -> None:
    (tmp_path / "sitecustomize.py").write_text(BROKEN_FOREACH)
    binary = wrapped(
        tmp_path,
        f"""case "$*" in
            check*) echo "a wrong case" >&2; exit 1;;
            *minimal*"--rows 1"*) cp "{tmp_path}/out/matrix.json" "{tmp_path}/so-far"; echo "a crash" >&2; exit 139;;
        esac""",
    )
    flags = ["--section", "check", "--section", "headline", "--largest", 4096, "--device", "cpu"]
    result = script("matrix.py", binary, tmp_path / "out", *flags, PYTHONPATH=str(tmp_path))
    assert result.returncode == 1, result.stderr
    saved = json.loads((tmp_path / "out" / "matrix.json").read_text())
    assert "a wrong case" in saved["failures"][0]
    rows = saved["cpu Headline"]
    assert ["a crash" in row.get("failure", "") for row in rows] == [False, False, True, False, False]
    assert set(rows[4]["torch_ms"]) == {"fused"}
    assert "no kernel here" in rows[4]["torch_failures"]["float32 foreach"]
    assert json.loads((tmp_path / "so-far").read_text())["cpu Headline"] == rows[:2]
    assert all(words in (tmp_path / "out" / "matrix.md").read_text() for words in ("| failed |", "no kernel here"))


def test_a_crash_in_a_sweep_costs_one_row(tmp_path: Path) -> None:
    binary = wrapped(
        tmp_path,
        f"""case "$*" in
            *"--rows 0,1,2"*) "{BINARY}" bench --device cpu --size 1 --json; exit 139;;
            *"--rows 1,2"*) exit 139;;
        esac""",
    )
    command, flags = Command(binary, 1), ["--device", "cpu", "--size", "1,2,3"]
    rows = command.run(flags, command.listed(flags))
    assert [(row["size"], "failure" in row) for row in rows] == [(1, False), (2, True), (3, False)]


def test_a_row_that_hangs_is_stopped(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("command.PATIENCE", 0.1)
    (row,) = Command(wrapped(tmp_path, "exec sleep 600"), 1).run([], [{"row": 0}])
    assert "status -9" in row["failure"]


def test_a_later_run_keeps_the_sections_that_it_does_not_repeat(tmp_path: Path) -> None:
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- matrix -->\n<!-- matrix -->\nafter\n")
    flags = [BINARY, tmp_path, "--largest", "4k", "--device", "cpu", "--section"]
    assert script("matrix.py", *flags, "many").returncode == 0
    assert "no rows" in script("matrix.py", *flags, "launch").stderr
    assert script("matrix.py", *flags, "sizes", "--page", page).returncode == 0
    assert all(words in page.read_text() for words in ("before", "#### Many tensors", "#### Sizes", "after"))


def adapter(name: str, backend: str = "vulkan", software: bool = False, discrete: bool = False) -> Row:
    row = {"adapter": name, "backend": backend, "software": software, "discrete": discrete}
    return {**row, "row": 0, "device": "gpu", "rule": {"optimizer": "AdamW"}, "weights": "f32", "copy_gb_per_s": 1}


CARD = adapter("NVIDIA H100 (Vulkan)", discrete=True)
OTHERS = [adapter("NVIDIA H100/PCIe (Gl)", "gl"), adapter("llvmpipe (Vulkan)", software=True)]


class PeerOnCuda(Peer):
    """Stands in for PyTorch with a card of 8 GB, and notes what is asked of it."""

    def __init__(self) -> None:
        self.facts = {"cuda_name": "NVIDIA H100", "cuda_free": 7_500_000_000, "optimizers": ["AdamW"]}
        self.events: list[object] = []

    def call(self, name: str, *arguments: object) -> Any:
        self.events.append(arguments[2] if name == "step_ms" else name)
        return 1.0

    def stop(self) -> None:
        self.events.append("stop")


def test_beside_cuda_neither_gl_nor_software_is_taken_unasked(tmp_path: Path) -> None:
    def listing(adapters: list[Row], asked: str | None = None) -> Command:
        lines = "\n".join(map(json.dumps, adapters))
        return Command(wrapped(tmp_path, f"echo '{lines}'; exit"), 1, asked)

    assert PeerOnCuda().adapter(listing([*OTHERS, adapter("Radeon (Vulkan)", discrete=True), CARD])) == "3"
    assert PeerOnCuda().adapter(listing(OTHERS, "gl")) == "gl"
    with pytest.raises(Failure, match="--adapter"):
        PeerOnCuda().adapter(listing(OTHERS))
    assert PeerOnCuda().device(OTHERS[1]) is None


def test_pytorch_follows_each_row_and_leaves_the_card_before_the_next() -> None:
    peer = PeerOnCuda()

    class TwoRows(Command):
        def json(self, arguments: Sequence[str]) -> Iterator[Row]:
            peer.events += [] if "--list" in arguments else ["ours"]
            return iter([dict(CARD)] * (2 if "--list" in arguments else 1))

    assert len(list(peer.rows(TwoRows("", 1), [], compiled=True))) == 2
    assert peer.events == ["warm_up", "ours", "fused", "foreach", "compile", "copy_gb_per_s", "stop"] * 2


def test_sizes_come_from_the_memory_that_there_is(tmp_path: Path) -> None:
    assert scale(Command(BINARY, 1), PeerOnCuda(), CARD, None).large == 1 << 27
    # Adan takes 24 bytes a parameter, so 16M fit in 600 MB and 32M do not.
    limited = Command(wrapped(tmp_path, "ulimit -d 600000"), 1)
    (place,) = limited.listed(["--device", "cpu"])
    assert scale(limited, PeerOnCuda(), place, None).large == 1 << 24
