#!/usr/bin/env python3
"""Trains real models with fusestep's GPU kernels in each format, beside PyTorch's all-bf16 AdamW.

    cargo build --release --example serve
    benches/quality/training.py target/release/examples/serve docs/training.svg

PyTorch works out the gradients, in f32 from the weights as each format stores them, and rounds them
to the weights' type. `serve.rs` takes the steps. It needs `torch` and `matplotlib`.
"""

import math
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

SEEDS = (0, 1, 2)
FORMATS = ("f32 full", "f32 compact", "bf16 full", "bf16 compact", "bf16 minimal", "bf16 PyTorch")
POINTS = 15
WEIGHT_DECAY = 0.01
WIDTH, CONTEXT = 64, 48

Batch = tuple[Tensor, Tensor]


class Transformer(nn.Module):
    """Two layers, predicting the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text) + self.places
        for layer in self.layers:
            hidden = layer(hidden, nn.Transformer.generate_square_subsequent_mask(CONTEXT), is_causal=True)
        scores: Tensor = self.head(hidden)
        return scores


@dataclass
class Task:
    model: nn.Module
    batch: Callable[[], Batch]
    held_out: Batch
    steps: int
    lr: float


def digits() -> Task:
    lines = (Path(__file__).resolve().parents[2] / "data" / "digits.csv").read_text().split()
    rows = torch.tensor([[int(field) for field in line.split(",")] for line in lines])
    held = torch.arange(len(rows)) % 5 == 0
    train = rows[~held]

    def split(rows: Tensor) -> Batch:
        return rows[:, :64] / 16, rows[:, 64]

    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    return Task(model, lambda: split(train[torch.randint(len(train), (64,))]), split(rows[held]), 1500, 3e-3)


def transformer() -> Task:
    """The text is the language reference that comes with Python."""
    text = torch.tensor(list("".join(dict.fromkeys(topics.values())).encode()))
    lines = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
    held = torch.arange(len(lines)) % 40 == 0
    train = lines[~held]

    def split(lines: Tensor) -> Batch:
        return lines[:, :-1], lines[:, 1:]

    return Task(Transformer(), lambda: split(train[torch.randint(len(train), (8,))]), split(lines[held]), 1500, 2e-3)


TASKS = {"digits classifier": digits, "transformer": transformer}


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def fusestep(server: subprocess.Popen[bytes], start: Tensor) -> Callable[[Tensor, float], Tensor]:
    requests, replies = server.stdin, server.stdout
    assert requests and replies
    requests.write(start.float().numpy().tobytes())

    def step(gradient: Tensor, lr: float) -> Tensor:
        requests.write(torch.cat([torch.tensor([lr]), gradient]).numpy().tobytes())
        requests.flush()
        return torch.frombuffer(bytearray(replies.read(4 * len(start))), dtype=torch.float32)

    return step


def pytorch(weights: Tensor) -> Callable[[Tensor, float], Tensor]:
    optimizer = torch.optim.AdamW([weights], weight_decay=WEIGHT_DECAY, fused=True)

    def step(gradient: Tensor, lr: float) -> Tensor:
        weights.grad, optimizer.param_groups[0]["lr"] = gradient.to(weights.dtype), lr
        optimizer.step()
        return weights.float()

    return step


def train(serve: str, task_name: str, format_name: str, seed: int) -> list[float]:
    """The held-out loss at even intervals. A seed gives every format the same start and batches."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    task = TASKS[task_name]()
    params = list(task.model.parameters())
    dtype, state = format_name.split()
    start = nn.utils.parameters_to_vector(params).detach().bfloat16()
    nn.utils.vector_to_parameters(start.float(), params)

    def run(step: Callable[[Tensor, float], Tensor]) -> list[float]:
        losses = []
        for done in range(1, task.steps + 1):
            gradients = torch.autograd.grad(loss(task.model, task.batch()), params)
            lr = task.lr * min(done / 50, 0.55 + 0.45 * math.cos(math.pi * done / task.steps))
            nn.utils.vector_to_parameters(step(torch.cat([g.flatten() for g in gradients]), lr), params)
            if done % (task.steps // POINTS) == 0:
                with torch.no_grad():
                    losses.append(loss(task.model, task.held_out).item())
        return losses

    if state == "PyTorch":
        return run(pytorch(start))
    command = [serve, str(len(start)), dtype, state, str(WEIGHT_DECAY), str(seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        return run(fusestep(server, start))


def main() -> None:
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    serve, picture = sys.argv[1:]
    runs = [(task, name, seed) for task in TASKS for name in FORMATS for seed in SEEDS]
    with multiprocessing.get_context("spawn").Pool() as pool:
        curves = dict(zip(runs, pool.starmap(train, [(serve, *run) for run in runs], chunksize=1), strict=True))

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, len(TASKS), figsize=(10, 3.8), layout="constrained")
    print(f"| Format | {' | '.join(TASKS)} |\n|---|{'--:|' * len(TASKS)}")
    for name in FORMATS:
        cells = []
        for task, panel in zip(TASKS, panels, strict=True):
            means = [
                statistics.mean(point) for point in zip(*(curves[task, name, seed] for seed in SEEDS), strict=True)
            ]
            finals = [curves[task, name, seed][-1] for seed in SEEDS]
            cells.append(f"{means[-1]:.4f} ({min(finals):.4f} to {max(finals):.4f})")
            panel.plot(range(200, 1501, 100), means[1:], "k--" if "PyTorch" in name else "-", label=name, linewidth=1.2)
            panel.set(title=task, xlabel="step", ylabel="held-out loss, mean of three seeds")
        print(f"| {name} | {' | '.join(cells)} |")
    panels[0].legend()
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
