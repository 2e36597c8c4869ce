#!/usr/bin/env python3
"""Trains real models with fusestep's GPU kernels in each format, beside PyTorch's all-bf16 AdamW.

    cargo build --release --example serve
    benches/quality/training.py target/release/examples/serve --picture docs/training.svg

PyTorch works out the gradients, in f32 from the weights as each format stores them, and rounds them
to the weights' type. `serve.rs` takes the steps. It needs `torch` and `matplotlib`; DistilGPT2 also
needs `transformers`, which downloads it.
"""

import argparse
import collections
import importlib
import io
import math
import multiprocessing
import os
import statistics
import struct
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

FORMATS = ("f32 full", "f32 compact", "bf16 full", "bf16 compact", "bf16 minimal", "bf16 PyTorch")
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


class Pretrained(nn.Module):
    """A language model that gives only its scores."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, text: Tensor) -> Tensor:
        scores: Tensor = self.model(text).logits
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


def next_token(model: nn.Module, encode: Callable[[str], Sequence[int]], batch: int, steps: int, lr: float) -> Task:
    """The text is the language reference that comes with Python."""
    text = torch.tensor(list(encode("".join(dict.fromkeys(topics.values())))))
    lines = text[: len(text) // (CONTEXT + 1) * (CONTEXT + 1)].view(-1, CONTEXT + 1)
    held = torch.arange(len(lines)) % 40 == 0
    train = lines[~held]

    def split(lines: Tensor) -> Batch:
        return lines[:, :-1], lines[:, 1:]

    return Task(model, lambda: split(train[torch.randint(len(train), (batch,))]), split(lines[held]), steps, lr)


def transformer() -> Task:
    return next_token(Transformer(), str.encode, 8, 1500, 2e-3)


def distilgpt2() -> Task:
    transformers = importlib.import_module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2", model_max_length=1 << 30)
    return next_token(Pretrained(model), tokenizer.encode, 2, 150, 5e-5)


# Each with its seeds, and the number of times that the held-out loss is taken.
TASKS = {
    "digits": (digits, range(3), 15),
    "transformer": (transformer, range(3), 15),
    "distilgpt2": (distilgpt2, range(1), 1),
}


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def fusestep(server: subprocess.Popen[bytes], weights: Tensor) -> Callable[[Tensor, float], Tensor]:
    requests, replies = server.stdin, server.stdout
    assert requests and isinstance(replies, io.BufferedReader)
    memory = weights.view(torch.uint8).numpy().data
    requests.write(memory)

    def step(gradient: Tensor, lr: float) -> Tensor:
        weights.copy_(gradient)
        requests.write(struct.pack("d", lr))
        requests.write(memory)
        requests.flush()
        if replies.readinto(memory) != len(memory):
            raise SystemExit("`serve` has stopped")
        return weights

    return step


def pytorch(weights: Tensor) -> Callable[[Tensor, float], Tensor]:
    optimizer = torch.optim.AdamW([weights], weight_decay=WEIGHT_DECAY, fused=True)

    def step(gradient: Tensor, lr: float) -> Tensor:
        weights.grad, optimizer.param_groups[0]["lr"] = gradient.to(weights.dtype), lr
        optimizer.step()
        return weights

    return step


def flattened(model: nn.Module) -> tuple[Tensor, Tensor]:
    """Makes the model's weights, rounded to bf16, and its gradients views of these two vectors."""
    params = list(model.parameters())
    weights = nn.utils.parameters_to_vector(params).detach().bfloat16().float()
    gradient = torch.zeros_like(weights)
    nn.utils.vector_to_parameters(weights, params)
    for param, own in zip(params, gradient.split([param.numel() for param in params]), strict=True):
        param.grad = own.view_as(param)
    return weights, gradient


def train(serve: str, task_name: str, format_name: str, seed: int) -> list[tuple[int, float]]:
    """Steps and the held-out loss after them. A seed gives every format the same start and batches."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    make, _, points = TASKS[task_name]
    task = make()
    weights, gradient = flattened(task.model)
    dtype, state = format_name.split()
    start = weights.to(torch.float32 if dtype == "f32" else torch.bfloat16, copy=True)

    def run(step: Callable[[Tensor, float], Tensor]) -> list[tuple[int, float]]:
        losses = []
        for done in range(1, task.steps + 1):
            gradient.zero_()
            loss(task.model, task.batch()).backward()
            warm_up = done / min(50, task.steps // 15 * 2)
            weights.copy_(step(gradient, task.lr * min(warm_up, 0.55 + 0.45 * math.cos(math.pi * done / task.steps))))
            if done % (task.steps // points) == 0:
                with torch.no_grad():
                    losses.append((done, loss(task.model, task.held_out).item()))
        return losses

    if state == "PyTorch":
        return run(pytorch(start))
    command = [serve, str(len(start)), dtype, state, str(WEIGHT_DECAY), str(seed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pipesize=1 << 20) as server:
        return run(fusestep(server, start))


def plot(curves: dict[tuple[str, str], list[list[tuple[int, float]]]], path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    tasks = list(dict.fromkeys(task for task, _ in curves if TASKS[task][2] > 1))
    figure, (panels,) = plt.subplots(1, len(tasks), figsize=(10, 3.8), layout="constrained", squeeze=False)
    for (task, name), runs in curves.items():
        if task in tasks:
            steps, means = torch.tensor(runs).mean(0)[1:].T.tolist()
            panel = panels[tasks.index(task)]
            panel.plot(steps, means, "k--" if "PyTorch" in name else "-", label=name, linewidth=1.2)
            panel.set(title=task, xlabel="step", ylabel="held-out loss, mean of the seeds")
    panels[0].legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("serve", help="the built example `serve`")
    parser.add_argument("--task", choices=list(TASKS), action="append", help="default: all")
    parser.add_argument("--format", choices=FORMATS, action="append", help="default: all")
    parser.add_argument("--picture", type=Path, help="an SVG file for the small models' curves")
    arguments = parser.parse_args()
    tasks, formats = arguments.task or list(TASKS), arguments.format or FORMATS
    runs = [(task, name, seed) for task in tasks for name in formats for seed in TASKS[task][1]]
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 4)) as pool:
        results = pool.starmap(train, [(arguments.serve, *run) for run in runs], chunksize=1)
    curves = collections.defaultdict(list)
    for (task, name, _), result in zip(runs, results, strict=True):
        curves[task, name].append(result)

    print(f"| Format | {' | '.join(tasks)} |\n|---|{'--:|' * len(tasks)}")
    for name in formats:
        cells = []
        for task in tasks:
            finals = [run[-1][1] for run in curves[task, name]]
            spread = f" ({min(finals):.4f} to {max(finals):.4f})" if len(finals) > 1 else ""
            cells.append(f"{statistics.mean(finals):.4f}{spread}")
        print(f"| {name} | {' | '.join(cells)} |")
    if arguments.picture:
        plot(curves, arguments.picture)


if __name__ == "__main__":
    main()
