"""Moving between `torch.optim` and fusestep. Copy this file; it needs `torch` and `safetensors`.

- `Recorder` records a run for `fusestep replay`.
- `to_checkpoint` and `from_checkpoint` turn an optimizer's state into a fusestep checkpoint and back.

Each takes `params`, the optimizer's tensors by name, such as `dict(model.named_parameters())`.
"""

import json
import math
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

Params = Mapping[str, torch.Tensor]
Path = str | PathLike[str]

DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
SCALARS = {"NAdam": "mu_product", "ASGD": "eta"}

# These choose an implementation, and do not change the update.
NOT_OPTIONS = {"foreach", "fused", "capturable", "differentiable"}


def _options(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """Each group's options, without the keys that schedulers and users add."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(item) for item in value]
        return value.item() if isinstance(value, torch.Tensor) else value

    keys = [key for key in optimizer.defaults if key not in NOT_OPTIONS]
    return [{key: plain(group[key]) for key in keys} for group in optimizer.param_groups]


def _distance(a: Params, b: Params) -> float:
    return math.hypot(*(torch.dist(_copy(a[name], torch.float64), b[name].double()).item() for name in a))


def _group_names(optimizer: torch.optim.Optimizer, params: Params) -> list[list[str]]:
    names = {id(param): name for name, param in params.items()}
    for group in optimizer.param_groups:
        for param in group["params"]:
            if id(param) not in names:
                raise ValueError(f"the optimizer has a tensor of shape {list(param.shape)} that is not in `params`")
            if param.dtype not in DTYPES:
                raise ValueError(f"`{names[id(param)]}` is {param.dtype}; fusestep takes f32, bf16 and f16")
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def _copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


class Recorder:
    """Records every `optimizer.step()` from now on. The optimizer must not have stepped yet.

    Gradients are recorded as the optimizer sees them, after any unscaling and clipping. Learning
    rates may follow a schedule that scales all groups alike; other options must stay as they are.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, params: Params) -> None:
        if any(state.get("step", 1) for state in optimizer.state.values() if state):
            raise ValueError("the optimizer has stepped already; a recording starts from empty state")
        self.optimizer = optimizer
        self.names = _group_names(optimizer, params)
        self.params = {name: params[name] for names in self.names for name in names}
        self.start = {name: _copy(param) for name, param in self.params.items()}
        self.gradients: list[dict[str, torch.Tensor]] = []
        self.options: list[list[dict[str, Any]]] = []
        self.hook = optimizer.register_step_pre_hook(self._note)

    def _note(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(args[1:]) or kwargs.get("closure"):
            raise ValueError("a closure's gradients come too late to record; call it before `step()`")
        self.gradients.append({name: _copy(p.grad) for name, p in self.params.items() if p.grad is not None})
        self.options.append(_options(self.optimizer))

    def _schedule(self) -> tuple[list[dict[str, Any]], list[float]]:
        """The groups' options at the highest learning rate, and each step's share of that rate."""
        base = max(self.options, key=lambda groups: sum(group["lr"] for group in groups))
        total = sum(group["lr"] for group in base)
        factors = [sum(group["lr"] for group in groups) / total if total else 1.0 for groups in self.options]
        for step, (groups, factor) in enumerate(zip(self.options, factors, strict=True)):
            for group, first in zip(groups, base, strict=True):
                if abs(group["lr"] - first["lr"] * factor) > 1e-9 * total or {**group, "lr": 0} != {**first, "lr": 0}:
                    raise ValueError(
                        f"at step {step} the options are {group}, which one factor on lr cannot express; "
                        "give a cyclic scheduler `cycle_momentum=False`"
                    )
        return base, factors

    def _again(self, groups: list[dict[str, Any]], defaults: dict[str, Any], dtype: torch.dtype) -> Params:
        """The final weights of the recorded run, worked out in `dtype`."""
        weights = {name: _copy(start, dtype) for name, start in self.start.items()}
        members = [
            {**group, "params": [weights[name] for name in names]}
            for group, names in zip(groups, self.names, strict=True)
        ]
        again = type(self.optimizer)(members, **defaults)
        for gradients, options in zip(self.gradients, self.options, strict=True):
            for name, param in weights.items():
                param.grad = _copy(gradients[name], dtype) if name in gradients else None
            for group, then in zip(again.param_groups, options, strict=True):
                group["lr"] = then["lr"]
            again.step()
        return weights

    def save(self, path: Path, tolerance: float | None = None) -> None:
        """Ends the recording and writes it, with what the same optimizer makes of it in float64.

        The default tolerance is four times PyTorch's own error in float32, and at least 1e-4.
        """
        self.hook.remove()
        if not self.gradients:
            raise ValueError("no step was recorded")
        groups, factors = self._schedule()
        # The one constructor argument that acts apart from the groups.
        defaults = {key: v for key, v in self.optimizer.defaults.items() if key == "initial_accumulator_value"}
        expected, single = (self._again(groups, defaults, dtype) for dtype in (torch.float64, torch.float32))
        travelled = _distance(self.start, expected) or 1.0
        live = {name: param for name, param in self.params.items() if param.dtype == torch.float32}
        if not _distance(live, single) <= 0.05 * travelled:
            raise ValueError(
                "the recorded steps do not lead to the present weights: something else changed them, "
                "or a fused optimizer unscaled the gradients itself (call `scaler.unscale_` first)"
            )

        tensors = {}
        for name, start in self.start.items():
            tensors[f"param/{name}"] = start
            tensors[f"grad/{name}"] = torch.stack([row.get(name, torch.zeros_like(start)) for row in self.gradients])
            tensors[f"expected/{name}"] = expected[name]
        run = {
            "optimizer": type(self.optimizer).__name__,
            "steps": len(self.gradients),
            "defaults": defaults,
            "groups": [{**group, "params": names} for group, names in zip(groups, self.names, strict=True)],
            "lr_factors": factors,
            "absent": {name: [k for k, row in enumerate(self.gradients) if name not in row] for name in self.start},
            "tolerance": tolerance or max(1e-4, 4 * _distance(single, expected) / travelled),
        }
        save_file(tensors, path, {"run": json.dumps(run)})


def _state_names(kind: str, group: Mapping[str, Any]) -> list[str]:
    moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group.get("amsgrad") else [])]
    momentum = ["momentum_buffer"] if group.get("momentum") else []
    names = {
        "SGD": momentum,
        "Adagrad": ["sum"],
        "RMSprop": (["variance", "grad_avg"] if group.get("centered") else ["square_avg"]) + momentum,
        "Adadelta": ["square_avg", "acc_delta"],
        "Adamax": ["exp_avg", "exp_inf"],
        "Rprop": ["prev", "step_size"],
        "ASGD": ["ax"],
        **dict.fromkeys(["Adam", "AdamW", "NAdam", "RAdam"], moments),
    }
    if kind not in names:
        raise ValueError(f"{kind} is not one of {', '.join(names)}")
    return names[kind]


def to_checkpoint(optimizer: torch.optim.Optimizer, params: Params, path: Path) -> None:
    """Writes the weights, state and options as a checkpoint.

    PyTorch's first group becomes fusestep's default rule, and the others its groups, in order.
    Under a scheduler, each rate is the schedule's base rate, and `lr_factor` is the present factor.
    """
    kind = type(optimizer).__name__
    arrays, tensors, groups = {}, {}, []
    every = _options(optimizer)
    bases = [float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in optimizer.param_groups]
    lr_factor = sum(options["lr"] for options in every) / sum(bases) if any(bases) else 1.0
    for number, (group, names) in enumerate(zip(every, _group_names(optimizer, params), strict=True)):
        options = {**group, "lr": group["lr"] / lr_factor if lr_factor else bases[number]}
        if kind == "Adagrad":
            options["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
        groups.append({"optimizer": kind, "options": options})
        for name in names:
            param = params[name]
            state = dict(optimizer.state.get(param, {}))
            if "grad_avg" in state:
                state["variance"] = (state["square_avg"].double() - state["grad_avg"].double() ** 2).clamp(min=0)
            arrays[f"param/{name}"] = _copy(param)
            for key in _state_names(kind, group):
                arrays[f"state/{key}/{name}"] = _copy(state[key], torch.float32) if state else torch.zeros(param.shape)
            if param.dtype != torch.float32:
                arrays[f"remainder/{name}"] = torch.zeros(param.shape, dtype=torch.int16)
            tensors[name] = {
                "len": param.numel(),
                "dtype": DTYPES[param.dtype],
                "group": number,
                # SGD counts no steps, and only its first differs from the rest.
                "steps": int(state.get("step", bool(state))),
                "scalars": {SCALARS[kind]: float(state.get(SCALARS[kind], 0))} if kind in SCALARS else {},
            }
    settings = {"groups": groups, "lr_factor": lr_factor, "average_decay": None, "seed": 0}
    manifest = {"version": 1, "optimizers": [{"settings": settings, "format": "full", "tensors": tensors}]}
    save_file(arrays, path, {"fusestep": json.dumps(manifest)})


def _torch_options(kind: str, saved: Mapping[str, Any], lr_factor: float, group: Mapping[str, Any]) -> dict[str, Any]:
    """A saved group's options under PyTorch's names, with the schedule's factor in `lr`."""
    if saved["optimizer"] != kind:
        raise ValueError(f"the checkpoint is of {saved['optimizer']}, not {kind}")
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in saved["options"].items()}
    if options.get("weight_decay") and "weight_decay" not in group:
        raise ValueError(f"torch.optim.{kind} has no weight decay")
    if "decoupled_weight_decay" not in group or kind == "AdamW":
        if options.get("weight_decay") and options.get("decoupled_weight_decay", kind == "AdamW") != (kind == "AdamW"):
            raise ValueError(f"torch.optim.{kind} has only the other kind of weight decay")
        options.pop("decoupled_weight_decay", None)
    return {key: value for key, value in options.items() if key in group} | {"lr": saved["options"]["lr"] * lr_factor}


def from_checkpoint(optimizer: torch.optim.Optimizer, params: Params, path: Path, index: int = 0) -> None:
    """Loads state and options, and the weights if the file has them, from its optimizer `index`.

    The file must have full state. On an error nothing has changed.
    """
    kind = type(optimizer).__name__
    with safe_open(path, "pt") as file:
        manifest = json.loads((file.metadata() or {}).get("fusestep", "{}"))
        if manifest.get("version") not in (1, 2):
            raise ValueError(f"{path} is not a fusestep checkpoint of format version 1 or 2")
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    saved = manifest["optimizers"][index]
    if saved["format"] != "full":
        raise ValueError(f"its state is {saved['format']}; load it with `StateFormat::Full` and save it again")
    names = _group_names(optimizer, params)
    ours = {name: (number, params[name].numel(), None) for number, members in enumerate(names) for name in members}
    theirs = {name: (tensor["group"], tensor["len"], tensor.get("shard")) for name, tensor in saved["tensors"].items()}
    if differing := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        raise ValueError(f"these tensors are missing, or differ in size or group: {differing}")

    whole = optimizer.state_dict()
    whole["state"] = {}
    for group, options, members in zip(whole["param_groups"], saved["settings"]["groups"], names, strict=False):
        group.update(_torch_options(kind, options, saved["settings"]["lr_factor"], group))
        for key, name in zip(group["params"], members, strict=True):
            tensor = saved["tensors"][name]
            state = {
                value: arrays[f"state/{value}/{name}"].reshape(params[name].shape)
                for value in _state_names(kind, group)
            }
            if "variance" in state:
                state["square_avg"] = state.pop("variance") + state["grad_avg"] ** 2
            if kind == "Adagrad":
                state["sum"] = state["sum"].clamp(min=group["initial_accumulator_value"])
            numbers = tensor["scalars"] | ({} if kind == "SGD" else {"step": tensor["steps"]})
            if kind == "ASGD":
                numbers["mu"] = 1 / max(1, tensor["steps"] - group["t0"])
            # PyTorch makes a tensor's state at its first step, except Adagrad's.
            if tensor["steps"] or kind == "Adagrad":
                whole["state"][key] = state | {number: torch.tensor(float(value)) for number, value in numbers.items()}
    optimizer.load_state_dict(whole)
    with torch.no_grad():
        for name in ours:
            if f"param/{name}" in arrays:
                params[name].copy_(arrays[f"param/{name}"].reshape(params[name].shape))
