"""Makes the recordings in this folder: the tests' oracle, independent of fusestep.

    pip install torch safetensors timm optax
    python tests/recordings/record.py

`torch.optim` is the oracle where it has the method, timm for Lion and Adan, and optax for AdEMAMix.
It also writes `schedules.json`, from `torch.optim.lr_scheduler`.
"""

import json
import math
from pathlib import Path
from typing import Any

import jax
import optax
import timm.optim
import torch
from safetensors.torch import save_file
from torch.optim import lr_scheduler

HERE = Path(__file__).parent
SHAPES = {"w": (5, 7), "b": (3,)}
ROWS = 12

Tensors = dict[str, torch.Tensor]
Run = dict[str, Any]


def run(optimizer: str, extra: Run | None = None, **options: Any) -> Run:
    groups = [{"params": list(SHAPES), **options}]
    return {"optimizer": optimizer, "steps": 30, "groups": groups, "tolerance": 1e-4, **(extra or {})}


WARM_UP = {"lr_factors": [min(1.0, (step + 1) / 8) for step in range(30)]}
GROUPS = [{"params": ["w"], "lr": 0.01, "weight_decay": 0.2}, {"params": ["b"], "lr": 0.03, "amsgrad": True}]
RUNS = {
    "sgd": run("SGD", lr=0.1, weight_decay=0.1, maximize=True),
    "momentum": run("SGD", WARM_UP, lr=0.05, momentum=0.9, dampening=0.3),
    "nesterov": run("SGD", lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.05),
    "adagrad": run("Adagrad", {"defaults": {"initial_accumulator_value": 0.5}}, lr=0.1, lr_decay=0.05),
    "adagrad-group-accumulator": run("Adagrad", lr=0.1, initial_accumulator_value=0.5),
    "rmsprop": run("RMSprop", weight_decay=0.1),
    "rmsprop-centered": run("RMSprop", alpha=0.9, momentum=0.7, centered=True),
    "adadelta": run("Adadelta", rho=0.8, eps=1e-4),
    "adam": run("Adam", lr=0.01, weight_decay=0.1, eps=1e-3),
    "amsgrad": run("Adam", lr=0.01, betas=[0.8, 0.7], amsgrad=True),
    "adamw": run("AdamW", lr=0.01, weight_decay=0.5),
    "adamax": run("Adamax", lr=0.01, betas=[0.8, 0.9], weight_decay=0.1),
    "nadam": run("NAdam", lr=0.01, momentum_decay=0.5, weight_decay=0.3, decoupled_weight_decay=True),
    "radam": run("RAdam", lr=0.02, betas=[0.8, 0.9], weight_decay=0.1),
    "rprop": run("Rprop", step_sizes=[2e-3, 0.03]),
    "asgd": run("ASGD", WARM_UP, lr=0.05, lambd=0.1, t0=10),
    "lion": run("Lion", lr=0.01, weight_decay=0.5),
    "adan": run("Adan", lr=0.01, weight_decay=0.5),
    "adan-no-prox": run("Adan", lr=0.1, weight_decay=0.5, no_prox=True),
    "ademamix": run("AdEMAMix", lr=0.01, betas=[0.8, 0.9, 0.99], alpha=3.0, weight_decay=0.2),
    "groups": run("AdamW", {"groups": GROUPS, "absent": {"b": [0, 1, 2, 9]}, **WARM_UP}),
    "clip": run("SGD", {"max_grad_norm": 2.0}, lr=0.1, momentum=0.9),
    "overflow": run("AdamW", {"max_grad_norm": 2.0, "loss_scale": 256}, lr=0.01),
    "bf16": run("AdamW", {"steps": 600, "tolerance": 1e-3}, lr=1e-4),
    "f16": run("AdamW", {"steps": 600, "tolerance": 1e-3}, lr=1e-4),
}


def with_torch(run: Run, start: Tensors, gradients: Tensors) -> Tensors:
    params = {name: tensor.double().clone() for name, tensor in start.items()}
    kind = getattr(timm.optim if run["optimizer"] in ("Lion", "Adan") else torch.optim, run["optimizer"])
    groups = [{**group, "params": [params[name] for name in group["params"]]} for group in run["groups"]]
    optimizer = kind(groups, **run.get("defaults", {}))
    rates = [group["lr"] for group in optimizer.param_groups]
    for step in range(run["steps"]):
        for name, param in params.items():
            absent = step in run.get("absent", {}).get(name, [])
            param.grad = None if absent else gradients[name][step % ROWS].double() / run.get("loss_scale", 1)
        if (
            "max_grad_norm" in run
            and not torch.nn.utils.clip_grad_norm_(params.values(), run["max_grad_norm"]).isfinite()
        ):
            continue
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * run.get("lr_factors", [1.0] * run["steps"])[step]
        optimizer.step()
    return params


def with_optax(run: Run, start: Tensors, gradients: Tensors) -> Tensors:
    jax.config.update("jax_enable_x64", True)
    (group,) = run["groups"]
    b1, b2, b3 = group["betas"]
    optimizer = optax.contrib.ademamix(group["lr"], b1, b2, b3, group["alpha"], weight_decay=group["weight_decay"])
    params = {name: jax.numpy.array(tensor.double().numpy()) for name, tensor in start.items()}
    state = optimizer.init(params)
    for step in range(run["steps"]):
        row = {name: jax.numpy.array(rows[step % ROWS].double().numpy()) for name, rows in gradients.items()}
        updates, state = optimizer.update(row, state, params)
        params = optax.apply_updates(params, updates)
    return {name: torch.tensor(value.tolist(), dtype=torch.float64) for name, value in params.items()}


def record(name: str, run: Run) -> None:
    torch.manual_seed(0)
    dtype = {"bf16": torch.bfloat16, "f16": torch.float16}.get(name, torch.float32)
    start = {key: torch.randn(shape).to(dtype) for key, shape in SHAPES.items()}
    gradients = {
        key: ((torch.randn(ROWS, *shape) + 0.5) * torch.rand(shape) * torch.rand(ROWS, *[1] * len(shape)) * 2).to(dtype)
        for key, shape in SHAPES.items()
    }
    if "loss_scale" in run:
        gradients = {key: rows * run["loss_scale"] for key, rows in gradients.items()}
        gradients["b"][0, 1], gradients["w"][5, 2, 3] = math.inf, math.nan
    expected = (with_optax if run["optimizer"] == "AdEMAMix" else with_torch)(run, start, gradients)
    kinds = {"param": start, "grad": gradients, "expected": expected}
    tensors = {f"{kind}/{key}": tensor for kind, tensors in kinds.items() for key, tensor in tensors.items()}
    save_file(tensors, HERE / f"{name}.safetensors", {"run": json.dumps(run)})


def schedules() -> dict[str, list[float]]:
    def warm_cosine(optimizer: torch.optim.Optimizer) -> Any:
        parts = [lr_scheduler.LinearLR(optimizer, 1e-300, 1.0, 5), lr_scheduler.CosineAnnealingLR(optimizer, 35)]
        return lr_scheduler.SequentialLR(optimizer, parts, [5])

    makers = {
        "step": lambda o: lr_scheduler.StepLR(o, 7, 0.5),
        "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
        "linear": lambda o: lr_scheduler.LinearLR(o, 0.25, 0.75, 30),
        "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 39, 0.1),
        "warm_restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4, 2, 0.05),
        "equal_restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 9),
        "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 1.0, total_steps=40, cycle_momentum=False),
        "warm_cosine": warm_cosine,
        "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(
            o, factor=0.5, patience=2, threshold=0.05, cooldown=3, min_lr=0.1
        ),
    }
    losses = [1 / (1 + min(step, 12)) + 0.01 * math.sin(step) for step in range(40)]
    rates: dict[str, list[float]] = {"plateau_losses": losses}
    for name, make in makers.items():
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        scheduler = make(optimizer)
        rates[name] = []
        for loss in losses:
            rates[name].append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step(*([loss] if name == "plateau" else []))
    return rates


if __name__ == "__main__":
    for run_name, description in RUNS.items():
        record(run_name, description)
    lines = [f"{json.dumps(name)}: {json.dumps(rates)}" for name, rates in schedules().items()]
    (HERE / "schedules.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
