"""What the matrix runs, and at which sizes."""

import os
from dataclasses import dataclass

from command import Command, Row
from peer import Peer

QUICK = ["check", "headline", "launch", "many"]
FULL = [*QUICK, "sizes", "methods", "formats", "models", "overheads"]

# The most that either side holds for a parameter: f32 tensors, state, and `foreach`'s temporaries.
BYTES_PER_PARAMETER = 32

# The odd sizes are primes that nothing was tuned to.
SIZES = [1 << 10, 16_381, 131_071, 1 << 20, 8_388_593, 1 << 26, 268_435_399]
MODELS = {"gpt2": 124_439_808, "resnet50": 25_557_032, "minilm": 22_713_216}


@dataclass
class Section:
    title: str
    runs: list[str]
    beside_torch: bool = True
    compiled: bool = False


@dataclass
class Scale:
    large: int
    """The parameters of most rows."""
    most: int
    """The parameters that no row may pass."""


def scale(command: Command, peer: Peer, place: Row, largest: int | None) -> Scale:
    """The sizes that `place`, a listed row, has memory for."""
    most = largest or (10_000 * 4096 if place["software"] else 1 << 30)
    if peer.device(place) == "cuda":
        most = min(most, peer.facts["cuda_free"] // BYTES_PER_PARAMETER)
    elif not place["discrete"] and hasattr(os, "sysconf"):
        # Shared memory pages before it refuses, so half is left to the system.
        most = min(most, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // BYTES_PER_PARAMETER)
    wanted = 1 << 26 if place["device"] == "cpu" else 1 << 22 if place["software"] else most
    large = 1 << max(min(wanted, most), 1).bit_length() - 1
    # Only CUDA says how much is free. Elsewhere, try the method with the most state.
    while peer.device(place) != "cuda" and large > 1:
        (row,) = command.run(["--device", place["device"], "--method=adan", f"--size={large}"], [place])
        if not row.get("out_of_memory"):
            break
        most = large = large // 2
    return Scale(large, most)


def sections(place: Row, scale: Scale) -> dict[str, Section]:
    """Each section of `bench` rows for `place`, by its name in `--section`."""
    on_gpu, large = place["device"] == "gpu", f"--size {scale.large}"
    compact, layouts = "--weights bf16 --state compact", "--layout packed,separate" if on_gpu else ""
    shapes = "--workgroup 8,64,256 --units 1,64" if place["software"] else "--workgroup 64,128,256,512 --units 1,2,4"
    count = max(1, min(10_000 if on_gpu else 1000, scale.most // 4096))
    total = f"--size {count * 4096}"
    many = f"{total} --tensors {count} {layouts}"
    models = {name: size for name, size in MODELS.items() if size <= scale.most}
    sizes = [size for size in SIZES if size <= min(scale.most, 2 * scale.large) and size != scale.large]
    return {
        "headline": Section(
            "Headline", [large, f"{large} {compact},minimal", f"{large} --clip", f"{large} {compact} --clip"]
        ),
        "launch": Section("Launch shapes", [f"{large} {shapes}", f"{large} {compact} {shapes}"] * on_gpu, False),
        "many": Section("Many tensors", [many, total]),
        "sizes": Section("Sizes", [f"--size {size}" for size in sorted([*sizes, scale.large])]),
        "methods": Section("Methods", [f"{large} --method all"], compiled=True),
        "formats": Section(
            "Formats",
            [
                f"{large} --weights f32,bf16,f16 --state full,compact,minimal",
                f"{large} --weights f32,bf16 --state full,compact --clip",
            ],
        ),
        "models": Section(
            "Models",
            [run for name, size in models.items() for run in (f"--model {name} {layouts}", f"--size {size}")]
            + [f"--model resnet50 --clip {layouts}"] * ("resnet50" in models)
            + [f"{many} --rebind"] * on_gpu,
        ),
    }
