"""Moving between `torch.optim` and fusestep. Copy this file; it needs `torch`, `numpy` and `safetensors`.

- `Recorder` records a run for `fusestep replay`.
- `to_checkpoint` and `from_checkpoint` turn an optimizer's state into a fusestep checkpoint and back.

Each takes `params`, the optimizer's tensors by name, such as `dict(model.named_parameters())`.
"""

import copy
import json
import math
import os
import warnings
import zlib
from collections.abc import Container, Mapping
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Params = Mapping[str, torch.Tensor]
Path = str | os.PathLike[str]

DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
SCALARS = {"NAdam": "mu_product", "ASGD": "eta"}

VERSION = 2
# The bytes of an array under one checksum.
BLOCK = 1 << 18
# State whose root or size divides a step.
DIVISORS = {"exp_avg_sq", "max_exp_avg_sq", "sum", "square_avg", "variance", "acc_delta", "exp_inf"}
STATE_LIMIT = torch.finfo(torch.bfloat16).max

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


def _group_names(optimizer: torch.optim.Optimizer, params: Params, saved: Container[str] = ()) -> list[list[str]]:
    """A tied tensor goes by its `saved` name, or else by its first, as in `named_parameters`."""
    names: dict[int, str] = {}
    for name in sorted(params, key=lambda name: name not in saved):
        names.setdefault(id(params[name]), name)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if id(param) not in names:
                raise ValueError(f"the optimizer has a tensor of shape {list(param.shape)} that is not in `params`")
            if param.dtype not in DTYPES:
                raise ValueError(f"`{names[id(param)]}` is {param.dtype}; fusestep takes f32, bf16 and f16")
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def _copy(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def _save(arrays: dict[str, torch.Tensor], path: Path, metadata: dict[str, str]) -> None:
    """safetensors renames a new file over `path`, whatever is there. This follows links and keeps the mode."""
    target = os.path.realpath(path)
    if os.path.lexists(target) and not os.path.isfile(target):
        raise ValueError(f"{path} is a folder, a pipe or a device, not an ordinary file")
    mode = os.stat(target).st_mode if os.path.exists(target) else None
    save_file(arrays, target, metadata)
    if mode is not None:
        os.chmod(target, mode)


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
        _save(tensors, path, {"run": json.dumps(run)})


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


def _checksums(description: str, arrays: Params) -> list[int]:
    sums = [zlib.crc32("\n".join([description, *sorted(arrays)]).encode())]
    for name in sorted(arrays):
        if arrays[name].numel():
            data = arrays[name].reshape(-1).view(torch.uint8).numpy()
            sums += [zlib.crc32(data[start : start + BLOCK].data) for start in range(0, len(data), BLOCK)]
    return sums


def _check_state(name: str, state: Mapping[str, torch.Tensor | float]) -> None:
    """Refuses values with which no step could go on."""
    for key, values in state.items():
        values = torch.as_tensor(values)
        bad = values[~((values >= (0 if key in DIVISORS else -STATE_LIMIT)) & (values <= STATE_LIMIT))]
        if bad.numel():
            raise ValueError(f"tensor `{name}`: `{key}` cannot be {bad[0].item()}")


def _rates(optimizer: torch.optim.Optimizer, lr_factor: float | None) -> tuple[list[float], float]:
    """The groups' base rates, and the one factor that gives their present ones."""
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    bases = [float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in optimizer.param_groups]
    if lr_factor is None:
        lr_factor = sum(rates) / sum(bases) if any(bases) else 1.0
        if not _close(rates, [base * lr_factor for base in bases]):
            raise ValueError(
                f"no one factor takes the base rates {bases} to the present {rates}, and fusestep scales all groups "
                "alike; pass the `lr_factor` to go on with"
            )
    if not 0 <= lr_factor < math.inf:
        raise ValueError(f"`lr_factor` cannot be {lr_factor}")
    return bases, lr_factor


def _close(a: list[float], b: list[float]) -> bool:
    return all(math.isclose(x, y, rel_tol=1e-5, abs_tol=1e-12) for x, y in zip(a, b, strict=True))


def _others(optimizer: torch.optim.Optimizer, params: Params) -> list[str]:
    """The names of the tensors that the optimizer does not step, under any name."""
    stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
    return [name for name, param in params.items() if id(param) not in stepped]


def to_checkpoint(
    optimizer: torch.optim.Optimizer,
    params: Params,
    path: Path,
    *,
    steps: int | None = None,
    lr_factor: float | None = None,
) -> None:
    """Writes the weights, state and options as a checkpoint, with those of `params` that the optimizer lacks.

    PyTorch's first group becomes fusestep's default rule, and the others its groups, in order.
    Under a scheduler, each rate is the schedule's base rate, and `lr_factor` is by default the present factor.
    `steps` is how far the run has come: by default, as far as its furthest tensor.
    """
    kind = type(optimizer).__name__
    arrays = {f"param/{name}": _copy(params[name]) for name in _others(optimizer, params)}
    tensors: dict[str, Any] = {}
    groups = []
    bases, lr_factor = _rates(optimizer, lr_factor)
    for number, (group, names) in enumerate(zip(_options(optimizer), _group_names(optimizer, params), strict=True)):
        options = {**group, "lr": bases[number]}
        if kind == "Adagrad":
            options["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
        groups.append({"optimizer": kind, "options": options})
        for name in names:
            param = params[name]
            state = dict(optimizer.state.get(param, {}))
            if "grad_avg" in state:
                state["variance"] = (state["square_avg"].double() - state["grad_avg"].double() ** 2).clamp(min=0)
            values = {
                key: _copy(state[key], torch.float32) if state else torch.zeros(param.shape, dtype=torch.float32)
                for key in _state_names(kind, group)
            }
            scalars = {SCALARS[kind]: float(state.get(SCALARS[kind], 0))} if kind in SCALARS else {}
            _check_state(name, {**values, **scalars})
            arrays[f"param/{name}"] = _copy(param)
            arrays |= {f"state/{key}/{name}": value for key, value in values.items()}
            if param.dtype != torch.float32:
                arrays[f"remainder/{name}"] = torch.zeros(param.shape, dtype=torch.int16)
            tensors[name] = {
                "len": param.numel(),
                "dtype": DTYPES[param.dtype],
                "group": number,
                # SGD counts no steps, and only its first differs from the rest.
                "steps": int(state.get("step", bool(state))),
                "scalars": scalars,
            }
    if steps is None and kind == "SGD":
        warnings.warn("SGD counts no steps, so pass `steps` for the run and its schedule to go on from", stacklevel=2)
    settings = {"groups": groups, "lr_factor": lr_factor, "average_decay": None, "seed": 0}
    saved = {"settings": settings, "format": "full", "tensors": tensors}
    if steps is not None:
        if steps < 0:
            raise ValueError(f"`steps` cannot be {steps}")
        saved["report"] = {"steps_taken": steps, "steps_skipped": 0, "non_finite": 0, "loss_scale": 1.0}
    description = json.dumps({"version": VERSION, "optimizers": [saved]}, allow_nan=False)
    arrays["checksums"] = torch.tensor(_checksums(description, arrays), dtype=torch.uint32)
    _save(arrays, path, {"fusestep": description})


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


def _read(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """A checkpoint's description and arrays, verified."""
    with safe_open(path, "pt") as file:
        description = (file.metadata() or {}).get("fusestep", "{}")
        manifest = json.loads(description)
        if manifest.get("version") not in range(1, VERSION + 1):
            raise ValueError(f"{path} is not a fusestep checkpoint of a format version up to {VERSION}")
        arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    sums = arrays.pop("checksums").tolist() if "checksums" in arrays else None
    if (sums is not None or manifest["version"] > 1) and sums != _checksums(description, arrays):
        raise ValueError(f"{path} is damaged: it fails its checksums")
    return manifest, arrays


def _torch_state(
    kind: str, group: Mapping[str, Any], name: str, param: torch.Tensor, saved: Mapping[str, Any], arrays: Params
) -> dict[str, torch.Tensor]:
    """A tensor's state as PyTorch keeps it: in the tensor's own type and memory layout, which fused steps assume."""
    state = {key: arrays[f"state/{key}/{name}"].reshape(param.shape) for key in _state_names(kind, group)}
    _check_state(name, state | saved.get("scalars", {}))
    if "variance" in state:
        state["square_avg"] = state.pop("variance") + state["grad_avg"] ** 2
    if kind == "Adagrad":
        state["sum"] = state["sum"].clamp(min=group["initial_accumulator_value"])
    for key, exact in state.items():
        cast = exact.to(param.dtype)
        # Below its normal numbers f16 loses first digits and then all, and a step would divide by what is left.
        coarse = (cast.float() - exact).abs() > 0.01 * exact.abs() + torch.finfo(torch.float32).tiny
        lost = exact[cast.isinf() | (coarse & (key in DIVISORS or key == "step_size"))]
        if lost.numel():
            raise ValueError(
                f"tensor `{name}`: PyTorch would keep `{key}` as {param.dtype}, which cannot hold "
                f"{lost[0].item():.3g}; load into float32 or bfloat16 weights"
            )
        state[key] = torch.empty_like(param, requires_grad=False).copy_(cast)
    numbers = saved.get("scalars", {}) | ({} if kind == "SGD" else {"step": saved["steps"]})
    if kind == "ASGD":
        numbers["mu"] = 1 / max(1, saved["steps"] - group["t0"])
    return state | {key: torch.tensor(float(value)) for key, value in numbers.items()}


def _is_scheduled(optimizer: torch.optim.Optimizer) -> bool:
    return any("initial_lr" in group for group in optimizer.param_groups)


def _advance(scheduler: LRScheduler, steps: int, expected: list[float] | None) -> None:
    """Steps a new scheduler, which must arrive at the `expected` rates. If not, it is put back."""
    groups = scheduler.optimizer.param_groups
    state = copy.deepcopy(scheduler.state_dict())
    options = copy.deepcopy([{key: group[key] for key in group if key != "params"} for group in groups])
    try:
        # A loop sets the rate either before its step or after it, so the file has one of the last two.
        last = rates = [float(group["lr"]) for group in groups]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*optimizer\.step\(\)")
            for _ in range(steps):
                scheduler.step()
                last, rates = rates, [float(group["lr"]) for group in groups]
        if expected is not None and not _close(last, expected) and not _close(rates, expected):
            raise ValueError(
                f"after {steps} steps the scheduler gives the rates {rates}, but the checkpoint has {expected}; "
                "if it is meant to, or steps once an epoch, pass its own count as `scheduler_steps`"
            )
    except BaseException:
        scheduler.load_state_dict(state)
        for group, before in zip(groups, options, strict=True):
            group.update(before)
        raise


def _position(scheduler: LRScheduler) -> int:
    """The steps that a scheduler has taken. A chain leaves the count to its members."""
    state = scheduler.state_dict()
    while "last_epoch" not in state:
        state = state["_schedulers"][0]
    return int(state["last_epoch"])


def _resume_schedule(
    scheduler: LRScheduler,
    optimizer: torch.optim.Optimizer,
    loaded: list[dict[str, Any]],
    next_step: int,
    scheduler_steps: int | None,
) -> None:
    """Brings a scheduler to where the run stands, and gives the `loaded` groups the options that it sets."""
    if scheduler.optimizer is not optimizer:
        raise ValueError("`scheduler` belongs to another optimizer")
    position, due = _position(scheduler), next_step if scheduler_steps is None else scheduler_steps
    expected = [group["lr"] for group in loaded] if scheduler_steps is None else None
    if position == 0:
        _advance(scheduler, due, expected)
        # A cyclic scheduler sets the momentum too.
        for group, present in zip(loaded, optimizer.param_groups, strict=True):
            if "max_momentum" in present:
                group.update({key: present[key] for key in ("betas", "momentum") if key in present})
    elif position != due and not (expected and _close([float(lr) for lr in scheduler.get_last_lr()], expected)):
        raise ValueError(
            f"the scheduler has taken {position} steps, but the run stands at {due}; make a new one, "
            "load the state that it had then, or pass its count as `scheduler_steps` to keep it where it is"
        )
    for group, lr in zip(loaded, scheduler.get_last_lr(), strict=True):
        group["lr"] = lr


def _weights(params: Params, names: list[str], manifest: Mapping[str, Any], arrays: Params) -> Params:
    """The saved weights of these tensors, each in its type and shape. Warns of those that only one side has."""
    weights = {}
    for name in names:
        if (saved := arrays.get(f"param/{name}")) is not None:
            if saved.numel() != params[name].numel():
                raise ValueError(f"`{name}` has {saved.numel()} elements in the file, but {params[name].numel()} here")
            weights[name] = saved.reshape(params[name].shape).to(params[name].dtype)
            if (weights[name].isinf() & saved.reshape(params[name].shape).isfinite()).any():
                raise ValueError(f"`{name}` has weights that {params[name].dtype} cannot hold")
    stepped = {name for optimizer in manifest["optimizers"] for name in optimizer["tensors"]}
    held = {key.removeprefix("param/") for key in arrays if key.startswith("param/")}
    missing, left_over = sorted(set(names) - held), sorted(held - stepped - set(names))
    if held and (missing or left_over):
        warnings.warn(f"weights missing from the file: {missing}; left over in it: {left_over}", stacklevel=3)
    return weights


def from_checkpoint(
    optimizer: torch.optim.Optimizer,
    params: Params,
    path: Path,
    index: int = 0,
    *,
    scheduler: LRScheduler | None = None,
    scheduler_steps: int | None = None,
) -> int:
    """Loads state and options, and the weights if the file has them, from its optimizer `index`.
    Returns the number of the run's next step, from 0.

    An optimizer's `scheduler` must be given. A new one is stepped to where the run stands, or `scheduler_steps`
    times; one that has stepped, or has loaded its own state, must be there already.
    The file must have full state. On an error nothing has changed.
    """
    kind = type(optimizer).__name__
    manifest, arrays = _read(path)
    saved = manifest["optimizers"][index]
    if saved["format"] != "full":
        raise ValueError(f"its state is {saved['format']}; load it with `StateFormat::Full` and save it again")
    names, others = _group_names(optimizer, params, saved["tensors"]), _others(optimizer, params)
    ours = {name: (number, params[name].numel(), None) for number, members in enumerate(names) for name in members}
    theirs = {name: (tensor["group"], tensor["len"], tensor.get("shard")) for name, tensor in saved["tensors"].items()}
    frozen = {name for name in others if name in theirs and saved["tensors"][name]["steps"] == 0}
    if differing := sorted(name for name in (ours | theirs).keys() - frozen if ours.get(name) != theirs.get(name)):
        raise ValueError(f"these tensors are missing, or differ in size or group: {differing}")
    weights = _weights(params, [*ours, *others], manifest, arrays)

    whole, lr_factor = optimizer.state_dict(), saved["settings"]["lr_factor"]
    whole["state"] = {}
    for group, options, members in zip(whole["param_groups"], saved["settings"]["groups"], names, strict=False):
        group.update(_torch_options(kind, options, lr_factor, group))
        for key, name in zip(group["params"], members, strict=True):
            state = _torch_state(kind, group, name, params[name], saved["tensors"][name], arrays)
            # PyTorch makes a tensor's state at its first step, except Adagrad's.
            if saved["tensors"][name]["steps"] or kind == "Adagrad":
                whole["state"][key] = state

    report = saved.get("report")
    furthest = max((tensor["steps"] for tensor in saved["tensors"].values()), default=0)
    next_step = int(report["steps_taken"] + report["steps_skipped"] if report else furthest)
    if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
        _resume_schedule(scheduler, optimizer, whole["param_groups"], next_step, scheduler_steps)
    elif _is_scheduled(optimizer):
        raise ValueError(
            "the optimizer has a scheduler that counts steps and would start again; pass it as `scheduler`"
        )
    elif lr_factor != 1 and scheduler is None:
        warnings.warn(
            f"the run stood at {lr_factor:.3g} times its base rates, and now stays there; "
            "to go on with its schedule, make the scheduler first and pass it as `scheduler`",
            stacklevel=2,
        )
    optimizer.load_state_dict(whole)
    with torch.no_grad():
        for name, values in weights.items():
            params[name].copy_(values)
    return next_step
