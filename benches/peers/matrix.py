#!/usr/bin/env python3
"""Runs `check`, a sweep of launch shapes, the benchmark beside PyTorch, and the overheads.

    matrix.py target/release/fusestep OUT_FOLDER

It needs `torch` and `matplotlib`, and no network. It writes `matrix.md`, `matrix.json` and
`matrix.svg`. A hardware GPU is taken to 1G parameters, and a software adapter to a few million.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch_peer import Peer, Row, eager, fusestep_lines, markdown, table

MODELS = "--model gpt2,resnet50,minilm"


def sections(device: str, software: bool, methods: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Each section's title and `bench` flags. The odd sizes are primes that nothing was tuned to."""
    large = "64M" if device == "cpu" else "4M" if software else "1G"
    sizes = "1K,16381,131071,1M,8388593" + ("" if software else ",64M") + (",268435399,1G" if large == "1G" else "")
    layouts = "--layout packed,separate" if device == "gpu" else ""
    count, total = (1000, 4_096_000) if device == "cpu" else (200, 819_200) if software else (10_000, 40_960_000)
    models = "--model resnet50" if software else MODELS
    if device == "gpu":
        shapes = "--workgroup 8,64,256 --units 1,64" if software else "--workgroup 64,128,256,512 --units 1,2,4"
        compact = [] if software else [f"--size {large} --weights bf16 --state compact {shapes}"]
        yield "Launch shapes", [f"--size {large} {shapes}", *compact]
    yield "Sizes", [f"--size {size}" for size in sizes.split(",")]
    yield "Methods", [f"--size {large} --method {method}" for method in methods]
    formats = f"--size {large} --weights f32,bf16,f16 --state full,compact,minimal"
    yield "Formats", [formats, f"--size {large} --weights f32,bf16 --state full,compact --clip"]
    tensors = [
        f"--size {total}",
        f"--size {total} --tensors {count} {layouts}",
        f"{models} {layouts}",
        f"--model resnet50 --clip {layouts}",
    ]
    tensors += ["--size 25557032" + ("" if software else ",124439808,22713216")]
    yield "Tensors", tensors + ([f"--size {total} --tensors {count} {layouts} --rebind"] if device == "gpu" else [])


def plot(results: dict[str, list[Row]], path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, (sizes, methods) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for rows in (rows for title, rows in results.items() if title.endswith("Sizes")):
        name = rows[0]["adapter"] + (", software" if rows[0]["software"] else "")
        (line,) = sizes.loglog([row["size"] for row in rows], [row["ms"] for row in rows], "o-", label=name)
        if peer := [(row["size"], best[1]) for row in rows if (best := eager(row))]:
            sizes.loglog(
                *zip(*peer, strict=True), "x--", color=line.get_color(), label=f"PyTorch, {rows[0]['device'].upper()}"
            )
    sizes.set(title="One AdamW step", xlabel="parameters", ylabel="ms")
    sizes.legend(loc="upper left", fontsize="x-small")
    for rows in (rows for title, rows in results.items() if title.endswith("Methods")):
        if ratios := {row["method"]: best[1] / row["ms"] for row in rows if (best := eager(row))}:
            methods.plot(
                list(ratios.values()), list(ratios), "o", label=f"{rows[0]['adapter']}, {rows[0]['size']:,} parameters"
            )
    methods.axvline(1, color="grey")
    methods.set(title="Speed-up over PyTorch's fastest eager mode", xlim=0)
    methods.legend(loc="lower right", fontsize="x-small")
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", help="a built fusestep")
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--device", choices=["gpu", "cpu"], action="append", help="default: both")
    parser.add_argument(
        "--page", type=Path, help="a Markdown file whose text between two <!-- matrix --> lines to replace"
    )
    arguments = parser.parse_args()
    binary, began = arguments.binary, time.monotonic()
    arguments.out.mkdir(parents=True, exist_ok=True)

    check = subprocess.run([binary, "check"], stdout=subprocess.PIPE, text=True, check=True).stdout
    text = ["### Check", check.replace("\n|", "\n\n|", 1).strip()]
    overheads = fusestep_lines(binary, ["overheads", "--folder", str(arguments.out)])
    methods = [row["method"] for row in fusestep_lines(binary, ["bench", "--device=cpu", "--size=1", "--method=all"])]
    results: dict[str, list[Row]] = {}
    for device in arguments.device or ["gpu", "cpu"]:
        (probe,) = fusestep_lines(binary, ["bench", "--device", device, "--size", "1K"])
        text.append(f"### {probe['adapter']}{', a software adapter' if probe['software'] else ''}")
        for title, runs in sections(device, probe["software"], methods):
            print(f"{time.monotonic() - began:4.0f} s  {device}: {title}", flush=True)
            peer = Peer(compiled=title == "Methods")
            # Each run's peer is timed straight after it, since a shared machine's speed drifts.
            rows = [
                peer.add(row)
                for run in runs
                for row in fusestep_lines(binary, ["bench", "--device", device, *run.split()])
            ]
            results[f"{device} {title}"] = rows
            text += [f"#### {title}", table(rows)]
            (arguments.out / "matrix.json").write_text(json.dumps({**results, "overheads": overheads}, indent=1))

    columns = {
        "What": [row["what"] for row in overheads],
        "ms": [f"{row['ms']:.3g}" for row in overheads],
        "The plain way, ms": [f"{row['plain_ms']:.3g}" if row["plain_ms"] else "" for row in overheads],
        "Of plain speed": [f"{row['plain_ms'] / row['ms']:.0%}" if row["plain_ms"] else "" for row in overheads],
    }
    text += [
        "### What is not a step",
        markdown(columns),
        f"PyTorch {torch.__version__}. The run took {time.monotonic() - began:.0f} s.",
    ]
    body = "\n\n".join(text)
    (arguments.out / "matrix.md").write_text(body + "\n")
    plot(results, arguments.out / "matrix.svg")
    if arguments.page:
        before, _, after = arguments.page.read_text().split("<!-- matrix -->")
        arguments.page.write_text(f"{before}<!-- matrix -->\n\n{body}\n\n<!-- matrix -->{after}")
        plot(results, arguments.page.with_name("matrix.svg"))
    print(body)


if __name__ == "__main__":
    main()
