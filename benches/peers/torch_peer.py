#!/usr/bin/env python3
"""Times `fusestep bench` beside PyTorch, in one run.

    torch_peer.py target/release/fusestep --device cpu --method adamw,rmsprop --size 1M,64M

Flags that this script does not know go to `fusestep bench`. PyTorch runs on CUDA beside a hardware
GPU and on the CPU beside the CPU, with the same number of threads. It is never set beside a
software adapter.
"""

import argparse
import inspect
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]

MODEL_SIZES = Path(__file__).resolve().parents[2] / "data" / "model-sizes.json"
MIN_SECONDS = 0.2
MIN_SAMPLES = 7


def median_ms(work: Callable[[], object], device: str) -> float:
    """The median wall time of warmed-up work, sampled as `fusestep bench` samples its own."""

    def samples(seconds: float, count: int) -> list[float]:
        times: list[float] = []
        began = time.perf_counter()
        while len(times) < count or time.perf_counter() - began < seconds:
            start = time.perf_counter()
            work()
            if device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return times

    samples(MIN_SECONDS / 5, 2)
    return statistics.median(samples(MIN_SECONDS, MIN_SAMPLES)) * 1e3


def copy_gb_per_s(device: str, elements: int) -> float:
    source = torch.rand(min(elements, 1 << 29), device=device)
    target = torch.empty_like(source)
    return 8 * source.numel() / 1e6 / median_ms(lambda: target.copy_(source), device)


def sizes(row: Row) -> list[int]:
    if row["model"]:
        return list(json.loads(MODEL_SIZES.read_text())[row["model"]])
    return [(row["size"] + index) // row["tensors"] for index in range(row["tensors"])]


def step_ms(row: Row, device: str, mode: str, dtype: torch.dtype) -> float:
    """PyTorch's time for the step that `row` describes, in one of its modes."""
    kind = getattr(torch.optim, row["rule"]["optimizer"])
    known = inspect.signature(kind).parameters
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in row["rule"].items() if key in known}
    options.update({"fused": {"fused": True}, "foreach": {"foreach": True}, "loop": {"foreach": False}}.get(mode, {}))
    params = [torch.rand(size, device=device, dtype=dtype).requires_grad_() for size in sizes(row)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = kind(params, **options)

    def step() -> None:
        if row["clip"]:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    if mode != "compile":
        return median_ms(step, device)
    step()
    torch.compiler.reset()
    return median_ms(torch.compile(step), device)


class Peer:
    """Adds PyTorch's times to rows of `fusestep bench`, timing each distinct step once."""

    def __init__(self, compiled: bool) -> None:
        self.compiled = compiled
        self.known: dict[str, dict[str, float]] = {}

    def times(self, row: Row, device: str, dtype: torch.dtype) -> dict[str, float]:
        key = json.dumps([device, str(dtype), *(row[name] for name in ("rule", "size", "tensors", "model", "clip"))])
        if key not in self.known:
            # `compile` is a peer only where nothing is fused by hand.
            modes = ["foreach", "loop"] + (["compile"] if self.compiled else [])
            if "fused" in inspect.signature(getattr(torch.optim, row["rule"]["optimizer"])).parameters:
                modes = ["fused", "foreach"] if dtype == torch.float32 else ["fused"]
            self.known[key] = {}
            for mode in modes:
                try:
                    self.known[key][mode] = step_ms(row, device, mode, dtype)
                except torch.OutOfMemoryError:
                    print(f"PyTorch's {mode} mode ran out of memory for {label(row)}", file=sys.stderr)
                torch.cuda.empty_cache()
        return self.known[key]

    def add(self, row: Row) -> Row:
        device = "cpu" if row["device"] == "cpu" else "cuda"
        comparable = device == "cpu" or (torch.cuda.is_available() and not row["software"])
        if comparable and hasattr(torch.optim, row["rule"]["optimizer"]):
            row["torch_ms"] = self.times(row, device, torch.float32)
            if row["weights"] == "bf16":
                row["torch_bf16_ms"] = min(self.times(row, device, torch.bfloat16).values(), default=None)
        if comparable and device == "cuda":
            row["copy_gb_per_s"] = max(row["copy_gb_per_s"], copy_gb_per_s(device, row["size"]))
        return row


def fusestep_lines(binary: str, arguments: Sequence[str]) -> list[Row]:
    """Runs the command to its end, so that PyTorch then has the device to itself."""
    environment = {**os.environ, "RAYON_NUM_THREADS": str(torch.get_num_threads())}
    command = [binary, *arguments, "--json"]
    result = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed")
    return [json.loads(line) for line in result.stdout.splitlines()]


def label(row: Row) -> str:
    parts = [
        row["method"],
        f"{row['weights']} {row['state']}" if (row["weights"], row["state"]) != ("f32", "full") else "",
        row["model"] or (f"{row['tensors']:,} tensors" if row["tensors"] > 1 else ""),
        row["layout"] if row["tensors"] > 1 and row["device"] == "gpu" else "",
        "clipped" if row["clip"] else "",
        "bound anew" if row["rebind"] else "",
        "{}×{}".format(*row["launch"]) if row["launch"] else "",
    ]
    return ", ".join(part for part in parts if part)


def eager(row: Row) -> tuple[str, float] | None:
    """PyTorch's fastest f32 mode short of compiling, and its time."""
    modes = [(mode, ms) for mode, ms in row.get("torch_ms", {}).items() if mode != "compile"]
    return min(modes, key=lambda pair: pair[1], default=None)


def markdown(columns: dict[str, list[str]]) -> str:
    """A table without its empty columns. The first is text and the rest are numbers."""
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    lines = [list(shown), ["---"] + ["--:"] * (len(shown) - 1), *zip(*shown.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(rows: Iterable[Row]) -> str:
    rows = list(rows)

    def column(value: Callable[[Row], object], spec: str = "") -> list[str]:
        return ["" if (cell := value(row)) is None else format(cell, spec) for row in rows]

    return markdown(
        {
            "Step": column(label),
            "Parameters": column(lambda row: row["size"], ","),
            "Bytes": column(lambda row: row["bytes_per_param"], ".0f"),
            "Dispatches": column(lambda row: row["dispatches"] or None),
            "ms": column(lambda row: row["ms"], ".4g"),
            "Kernel ms": column(lambda row: row["kernel_ms"], ".4g"),
            "Of copy": column(lambda row: row["gb_per_s"] / row["copy_gb_per_s"], ".0%"),
            "PyTorch f32 ms": column(lambda row: (best := eager(row)) and f"{best[1]:.4g} {best[0]}"),
            "Speed-up": column(lambda row: (best := eager(row)) and f"{best[1] / row['ms']:.2f}×"),
            "`torch.compile` ms": column(lambda row: row.get("torch_ms", {}).get("compile"), ".4g"),
            "PyTorch all-bf16 ms": column(lambda row: row.get("torch_bf16_ms"), ".4g"),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="a built fusestep")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile where nothing is fused")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    arguments, rest = parser.parse_known_args()
    peer = Peer(arguments.compile)
    rows = [peer.add(row) for row in fusestep_lines(arguments.binary, ["bench", *rest])]
    if arguments.json:
        print("\n".join(json.dumps(row) for row in rows))
        return
    for adapter in dict.fromkeys(row["adapter"] for row in rows):
        own = [row for row in rows if row["adapter"] == adapter]
        print(f"\n{adapter}{', a software adapter' if own[0]['software'] else ''}; PyTorch {torch.__version__}\n")
        print(table(own))
    if any((row["weights"], row["state"]) != ("f32", "full") for row in rows):
        print("\nRows that name a format compare it with PyTorch in f32, which moves more bytes.")


if __name__ == "__main__":
    main()
