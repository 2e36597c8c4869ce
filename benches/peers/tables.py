"""Rows as Markdown."""

from collections.abc import Callable, Sequence

from command import Row


def place(row: Row) -> str:
    return f"{row['adapter']}{', a software adapter' if row['software'] else ''}"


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


def failures(row: Row) -> list[str]:
    """What failed in a row, on either side, and why."""
    causes = [row["failure"]] if "failure" in row else []
    causes += [f"PyTorch's {mode}: {cause}" for mode, cause in row.get("torch_failures", {}).items()]
    return [f"{label(row)}, {row['size']:,} parameters, on {row['adapter']}: {cause}" for cause in causes]


def eager(row: Row) -> tuple[str, float] | None:
    """PyTorch's fastest f32 mode short of compiling, and its time."""
    modes = [(mode, ms) for mode, ms in row.get("torch_ms", {}).items() if mode != "compile"]
    return min(modes, key=lambda pair: pair[1], default=None)


def markdown(columns: dict[str, list[str]]) -> str:
    """A table without its empty columns. The first is text and the rest are numbers."""
    shown = {title: cells for title, cells in columns.items() if any(cells)}
    lines = [list(shown), ["---"] + ["--:"] * (len(shown) - 1), *zip(*shown.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(rows: Sequence[Row]) -> str:
    def column(value: Callable[[Row], object], spec: str = "", failed: str = "") -> list[str]:
        return [
            failed if "failure" in row else "" if (cell := value(row)) is None else format(cell, spec) for row in rows
        ]

    return markdown(
        {
            "Step": [label(row) for row in rows],
            "Parameters": [f"{row['size']:,}" for row in rows],
            "Bytes": column(lambda row: row["bytes_per_param"], ".0f"),
            "Dispatches": column(lambda row: row["dispatches"] or None),
            "ms": column(lambda row: row["ms"], ".4g", "failed"),
            "Kernel ms": column(lambda row: row["kernel_ms"], ".4g"),
            "Of copy": column(lambda row: row["gb_per_s"] / row["copy_gb_per_s"], ".0%"),
            "PyTorch f32 ms": column(lambda row: (best := eager(row)) and f"{best[1]:.4g} {best[0]}"),
            "Speed-up": column(lambda row: (best := eager(row)) and f"{best[1] / row['ms']:.2f}×"),
            "`torch.compile` ms": column(lambda row: row.get("torch_ms", {}).get("compile"), ".4g"),
            "PyTorch all-bf16 ms": column(lambda row: row.get("torch_bf16_ms"), ".4g"),
        }
    )


def overheads_table(rows: Sequence[Row]) -> str:
    return markdown(
        {
            "What": [row["what"] for row in rows],
            "ms": [f"{row['ms']:.3g}" for row in rows],
            "The plain way, ms": [f"{row['plain_ms']:.3g}" if row["plain_ms"] else "" for row in rows],
            "Of plain speed": [f"{row['plain_ms'] / row['ms']:.0%}" if row["plain_ms"] else "" for row in rows],
        }
    )
