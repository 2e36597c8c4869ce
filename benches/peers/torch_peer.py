#!/usr/bin/env python3
"""Times `fusestep bench` beside PyTorch, in one run.

    torch_peer.py target/release/fusestep --device cpu --method adamw,rmsprop --size 1M,64M

Flags that this script does not know go to `fusestep bench`. PyTorch runs on CUDA beside a hardware
GPU and on the CPU beside the CPU, with the same number of threads. It is never set beside a
software adapter. Whatever fails is reported, the rest goes on, and the exit status is 1.
"""

import argparse
import json
from dataclasses import replace

from command import Command, Failure
from peer import Peer
from tables import failures, place, table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("binary", help="a built fusestep")
    parser.add_argument("--adapter", help="as for fusestep; default: PyTorch's card, or else the fastest")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line, each as its row finishes")
    arguments, flags = parser.parse_known_args()
    peer, rows = Peer(), []
    command = Command(arguments.binary, peer.facts["threads"], arguments.adapter)
    if any(row["device"] == "gpu" for row in command.listed(flags)):
        command = replace(command, adapter=peer.adapter(command))
    for row in peer.rows(command, flags, arguments.compile):
        rows.append(row)
        if arguments.json:
            print(json.dumps(row), flush=True)

    if not arguments.json:
        for name in dict.fromkeys(map(place, rows)):
            print(f"\n{name}; PyTorch {peer.facts['version']}\n")
            print(table([row for row in rows if place(row) == name]))
        if any((row["weights"], row["state"]) != ("f32", "full") for row in rows):
            print("\nRows that name a format compare it with PyTorch in f32, which moves more bytes.")
    if failed := [failure for row in rows for failure in failures(row)]:
        raise SystemExit("\n".join(f"FAILED: {failure}" for failure in failed))


if __name__ == "__main__":
    try:
        main()
    except (Failure, FileNotFoundError) as failure:
        raise SystemExit(f"error: {failure}") from None
