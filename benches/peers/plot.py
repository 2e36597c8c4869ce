"""The matrix's figure."""

from pathlib import Path

import matplotlib.pyplot as plt
from command import Row
from tables import eager


def plot(results: dict[str, list[Row]], path: Path) -> None:
    timed = {title: [row for row in rows if "failure" not in row] for title, rows in results.items()}
    plt.rcParams["svg.fonttype"] = "none"
    figure, (sizes, methods) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for rows in (rows for title, rows in timed.items() if rows and title.endswith("Sizes")):
        name = rows[0]["adapter"] + (", software" if rows[0]["software"] else "")
        (line,) = sizes.loglog([row["size"] for row in rows], [row["ms"] for row in rows], "o-", label=name)
        if peer := [(row["size"], best[1]) for row in rows if (best := eager(row))]:
            sizes.loglog(
                *zip(*peer, strict=True), "x--", color=line.get_color(), label=f"PyTorch, {rows[0]['device'].upper()}"
            )
    sizes.set(title="One AdamW step", xlabel="parameters", ylabel="ms")
    for rows in (rows for title, rows in timed.items() if title.endswith("Methods")):
        if ratios := {row["method"]: best[1] / row["ms"] for row in rows if (best := eager(row))}:
            methods.plot(
                list(ratios.values()), list(ratios), "o", label=f"{rows[0]['adapter']}, {rows[0]['size']:,} parameters"
            )
    methods.axvline(1, color="grey")
    methods.set(title="Speed-up over PyTorch's fastest eager mode", xlim=0)
    for axes, corner in ((sizes, "upper left"), (methods, "lower right")):
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc=corner, fontsize="x-small")
    figure.savefig(path, metadata={"Date": None})
