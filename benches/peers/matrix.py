#!/usr/bin/env python3
"""Runs `check`, the benchmark beside PyTorch, a sweep of launch shapes, and the overheads.

    matrix.py target/release/fusestep OUT_FOLDER [--quick]

It needs `torch` and `matplotlib`, and no network. It writes `matrix.md` and `matrix.json` after
every row, and `matrix.svg` at the end. Whatever fails is recorded, the rest goes on, and the exit
status is 1. A hardware GPU is taken to 1G parameters if it has the memory.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from command import Command
from peer import Peer
from results import Results
from sections import FULL, QUICK, scale, sections

SHORT_CHECK = ["--only", "AdamW,", "--only", "tensors", "--only", "overflow"]
MARKER = "<!-- matrix -->"


def count(text: str) -> int:
    """A number such as 4096 or 64M, where K, M and G are powers of 1,024."""
    digits = text.upper().rstrip("KMG")
    return int(float(digits) * 1024 ** ["", "K", "M", "G"].index(text.upper()[len(digits) :]))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", help="a built fusestep")
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("--quick", action="store_true", help=f"run only {', '.join(QUICK)}, with a short check")
    parser.add_argument("--section", choices=FULL, action="append", help="run only this part; it may be repeated")
    parser.add_argument(
        "--device",
        choices=["gpu", "cpu"],
        action="append",
        help="default: both, but beside CUDA --quick leaves the CPU",
    )
    parser.add_argument("--adapter", help="as for fusestep; default: PyTorch's card, or else the fastest")
    parser.add_argument("--largest", type=count, help="the most parameters in a row; default: what fits")
    parser.add_argument(
        "--page",
        type=Path,
        help=f"a Markdown file whose text between two {MARKER} lines to replace with the folder's results",
    )
    arguments = parser.parse_args()
    if not Path(arguments.binary).is_file():
        parser.error(f"there is no file {arguments.binary}")
    if arguments.largest is not None and arguments.largest < 4096:
        parser.error("--largest must be at least 4096")
    if arguments.page and not (arguments.page.is_file() and arguments.page.read_text("utf-8").count(MARKER) == 2):
        parser.error(f"--page needs a file with two {MARKER} lines")
    return arguments


def bench(command: Command, peer: Peer, results: Results, device: str, names: list[str], largest: int | None) -> None:
    (place,) = command.listed(["--device", device])
    known = sections(place, scale(command, peer, place, largest))
    for section in (known[name] for name in names):
        for run in section.runs:
            flags = ["--device", device, *run.split()]
            with results.attempt(f"bench {' '.join(flags)}"):
                if section.beside_torch:
                    rows = peer.rows(command, flags, section.compiled)
                else:
                    rows = command.run(flags, command.listed(flags))
                for row in rows:
                    results.add(section.title, row)


def measure(arguments: argparse.Namespace, peer: Peer, results: Results) -> None:
    names = arguments.section or (QUICK if arguments.quick else FULL)
    devices = arguments.device or (["gpu"] if arguments.quick and "cuda_name" in peer.facts else ["gpu", "cpu"])
    on_cpu = Command(str(Path(arguments.binary).resolve()), peer.facts["threads"], arguments.adapter)
    commands = {"cpu": on_cpu}
    if "gpu" in devices or {"check", "overheads"} & set(names):
        with results.attempt("choosing an adapter"):
            commands["gpu"] = replace(on_cpu, adapter=peer.adapter(on_cpu))

    if "check" in names and "gpu" in commands:
        with results.attempt("check"):
            results.say("check")
            for line in commands["gpu"].lines(["check", *(SHORT_CHECK if arguments.quick else [])]):
                results.check += line
    timed = [name for name in names if name not in ("check", "overheads")]
    for device in (device for device in devices if timed and device in commands):
        with results.attempt(device):
            bench(commands[device], peer, results, device, timed, arguments.largest)
    if "overheads" in names and "gpu" in commands:
        with results.attempt("overheads"):
            results.say("overheads")
            results.overheads.extend(commands["gpu"].json(["overheads", "--folder", str(arguments.out)]))


def main() -> None:
    # Each of PyTorch's workers imports this file, and need not import matplotlib.
    from plot import plot

    arguments = parse()
    results, peer = Results(arguments.out), Peer()
    results.torch_version = peer.facts["version"]
    measure(arguments, peer, results)
    peer.stop()

    if not (results.check or results.sections or results.overheads or results.failures):
        raise SystemExit("these sections have no rows on these devices")
    body = results.markdown()
    print(body)
    if has_plot := any(title.endswith(("Sizes", "Methods")) for title in results.tables()):
        plot(results.tables(), arguments.out / "matrix.svg")
    if arguments.page:
        before, _, after = arguments.page.read_text("utf-8").split(MARKER)
        arguments.page.write_text(f"{before}{MARKER}\n\n{body}\n\n{MARKER}{after}", "utf-8")
        if has_plot:
            plot(results.tables(), arguments.page.with_name("matrix.svg"))
    if results.failures:
        raise SystemExit(f"{len(results.failures)} failures are recorded in {arguments.out / 'matrix.md'}")


if __name__ == "__main__":
    main()
