"""The PyTorch helper, against the command that `FUSESTEP` names."""

import copy
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.optim import lr_scheduler

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "python"))

from fusestep_torch import Recorder, from_checkpoint, to_checkpoint  # noqa: E402

Params = dict[str, torch.Tensor]

OPTIMIZERS: list[tuple[str, dict[str, Any]]] = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.5}),
    ("Adagrad", {"initial_accumulator_value": 0.3, "lr_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("Adadelta", {}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.7)}),
    ("AdamW", {"fused": True}),
    ("Adamax", {}),
    ("NAdam", {}),
    ("RAdam", {"betas": (0.8, 0.9)}),
    ("Rprop", {}),
    ("ASGD", {"t0": 2, "lambd": 0.1}),
]


def replay(*arguments: object) -> str:
    command = [os.environ["FUSESTEP"], "replay", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def make(name: str, options: dict[str, Any]) -> tuple[torch.optim.Optimizer, Params]:
    torch.manual_seed(0)
    params = {"layer.weight": torch.randn(3, 5), "layer.bias": torch.randn(3), "late": torch.randn(2)}
    weight, bias, late = params.values()
    groups = [{"params": [weight, late]}, {"params": [bias], "lr": 0.02}]
    return getattr(torch.optim, name)(groups, lr=0.05, **options), params


def steps(optimizer: torch.optim.Optimizer, params: Params, numbers: range) -> None:
    for step in numbers:
        torch.manual_seed(step)
        for name, param in params.items():
            param.grad = None if name == "late" and step < 6 else torch.randn_like(param)
        optimizer.step()


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_a_run_moves_to_fusestep_and_back_along_the_same_path(
    name: str, options: dict[str, Any], tmp_path: Path
) -> None:
    straight, expected = make(name, options)
    steps(straight, expected, range(4))
    to_checkpoint(straight, expected, tmp_path / "out")
    steps(straight, expected, range(4, 12))

    # Only the gradients of this recording count; the checkpoint brings weights and state.
    other, params = make(name, options)
    recorder = Recorder(other, params)
    steps(other, params, range(4, 8))
    recorder.save(tmp_path / "middle")
    replay(tmp_path / "middle", "--load", tmp_path / "out", "--save", tmp_path / "back")

    resumed, params = make(name, options)
    from_checkpoint(resumed, params, tmp_path / "back")
    steps(resumed, params, range(8, 12))
    torch.testing.assert_close(params, expected, atol=2e-5, rtol=0)
    if name == "ASGD":
        torch.testing.assert_close(resumed.state_dict()["state"], straight.state_dict()["state"])


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_a_recording_with_a_schedule_replays(name: str, options: dict[str, Any], tmp_path: Path) -> None:
    optimizer, params = make(name, options)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, 1.0, 5)
    recorder = Recorder(optimizer, params)
    for step in range(10):
        steps(optimizer, params, range(step, step + 1))
        scheduler.step()
    recorder.save(tmp_path / "run")
    assert "within the tolerance" in replay(tmp_path / "run", "--device", "cpu", "--out", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out"), {f"param/{key}": value for key, value in params.items()})


def test_what_a_recording_cannot_hold_is_refused(tmp_path: Path) -> None:
    optimizer, params = make("Adam", {})
    recorder = Recorder(optimizer, params)
    steps(optimizer, params, range(1))
    with pytest.raises(ValueError, match="stepped already"):
        Recorder(optimizer, params)
    optimizer.param_groups[0]["betas"] = (0.5, 0.9)
    steps(optimizer, params, range(1))
    with pytest.raises(ValueError, match="step 1"):
        recorder.save(tmp_path / "run")


def test_a_checkpoint_for_other_tensors_changes_nothing(tmp_path: Path) -> None:
    optimizer, params = make("Adam", {})
    to_checkpoint(optimizer, params, tmp_path / "run")
    steps(optimizer, params, range(1))
    before = copy.deepcopy((optimizer.state_dict()["state"], list(params.values())))
    params["renamed"] = params.pop("late")
    with pytest.raises(ValueError, match="renamed"):
        from_checkpoint(optimizer, params, tmp_path / "run")
    torch.testing.assert_close((optimizer.state_dict()["state"], list(params.values())), before, atol=0, rtol=0)


def test_safetensors_opens_every_fixture() -> None:
    files = [load_file(path) for path in (ROOT / "tests" / "fixtures").glob("*.safetensors")]
    assert len(files) >= 6
    assert all(file["param/layer/w"].dtype == torch.bfloat16 for file in files)


def test_a_small_learning_rate_replays_and_a_group_may_have_a_name(tmp_path: Path) -> None:
    params = {"w": torch.ones(100)}
    optimizer = torch.optim.AdamW([{"params": [params["w"]], "name": "all"}], lr=1e-5)
    recorder = Recorder(optimizer, params)
    steps(optimizer, params, range(20))
    recorder.save(tmp_path / "run")
    assert "within the tolerance" in replay(tmp_path / "run")


def test_steps_that_the_recorder_cannot_see_are_refused(tmp_path: Path) -> None:
    optimizer, params = make("SGD", {})
    recorder = Recorder(optimizer, params)
    steps(optimizer, params, range(2))
    with pytest.raises(ValueError, match="closure"):
        optimizer.step(lambda: 0.0)
    params["late"] += 1
    with pytest.raises(ValueError, match="present weights"):
        recorder.save(tmp_path / "run")


def description(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["fusestep"])


def saved_rates(path: Path) -> list[float]:
    settings = description(path)["optimizers"][0]["settings"]
    return [*(group["options"]["lr"] for group in settings["groups"]), settings["lr_factor"]]


def test_a_checkpoint_keeps_the_base_rate_apart_from_the_schedule(tmp_path: Path) -> None:
    optimizer, params = make("Adam", {})
    lr_scheduler.LinearLR(optimizer, 0.25)
    to_checkpoint(optimizer, params, tmp_path / "run")
    assert saved_rates(tmp_path / "run") == pytest.approx([0.05, 0.02, 0.25])


def scheduled(optimizer: torch.optim.Optimizer, params: Params, scheduler: Any, numbers: range) -> None:
    for step in numbers:
        steps(optimizer, params, range(step, step + 1))
        scheduler.step()


def test_groups_that_a_schedule_scales_apart_never_get_a_false_base_rate(tmp_path: Path) -> None:
    params = {"a": torch.ones(1), "b": torch.ones(1)}
    optimizer = torch.optim.Adam([{"params": [params["a"]], "lr": 1e-2}, {"params": [params["b"]], "lr": 1e-4}])
    scheduled(optimizer, params, lr_scheduler.CosineAnnealingLR(optimizer, 50, eta_min=1e-5), range(48))
    with pytest.raises(ValueError, match="`lr_factor`"):
        to_checkpoint(optimizer, params, tmp_path / "run")
    to_checkpoint(optimizer, params, tmp_path / "run", lr_factor=0.005)
    assert saved_rates(tmp_path / "run") == [1e-2, 1e-4, 0.005]


SCHEDULERS: list[Callable[[torch.optim.Optimizer], Any]] = [
    lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    lambda optimizer: lr_scheduler.StepLR(optimizer, 9),
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.05, 0.02], total_steps=13),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.1, 1.0, 3), lr_scheduler.ExponentialLR(optimizer, 0.7)], [3]
    ),
    lambda optimizer: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(optimizer, 0.5, 9), lr_scheduler.ExponentialLR(optimizer, 0.7)]
    ),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
@pytest.mark.parametrize("name", ["Adam", "SGD"])
@pytest.mark.parametrize("has_own_state", [False, True])
def test_a_schedule_goes_on_where_it_stood(
    schedule: Callable[[torch.optim.Optimizer], Any], name: str, has_own_state: bool, tmp_path: Path
) -> None:
    straight, expected = make(name, {})
    scheduler = schedule(straight)
    scheduled(straight, expected, scheduler, range(7))
    to_checkpoint(straight, expected, tmp_path / "run", steps=7 if name == "SGD" else None)
    own_state = copy.deepcopy(scheduler.state_dict())
    scheduled(straight, expected, scheduler, range(7, 12))

    resumed, params = make(name, {})
    scheduler = schedule(resumed)
    with pytest.raises(ValueError, match="`scheduler`"):
        from_checkpoint(resumed, params, tmp_path / "run")
    if has_own_state:
        scheduler.load_state_dict(own_state)
    assert from_checkpoint(resumed, params, tmp_path / "run", scheduler=scheduler) == 7
    scheduled(resumed, params, scheduler, range(7, 12))
    torch.testing.assert_close(params, expected, atol=1e-6, rtol=0)


def test_a_schedule_that_does_not_lead_to_the_saved_rates_is_refused(tmp_path: Path) -> None:
    optimizer, params = make("Adam", {})
    by_epoch = lr_scheduler.ExponentialLR(optimizer, 0.5)
    steps(optimizer, params, range(4))
    by_epoch.step()
    to_checkpoint(optimizer, params, tmp_path / "run")

    optimizer, params = make("Adam", {})
    by_epoch = lr_scheduler.ExponentialLR(optimizer, 0.5)
    with pytest.raises(ValueError, match="`scheduler_steps`"):
        from_checkpoint(optimizer, params, tmp_path / "run", scheduler=by_epoch)
    assert (by_epoch.last_epoch, optimizer.param_groups[0]["lr"], len(optimizer.state)) == (0, 0.05, 0)
    from_checkpoint(optimizer, params, tmp_path / "run", scheduler=by_epoch, scheduler_steps=1)
    assert (by_epoch.last_epoch, optimizer.param_groups[0]["lr"]) == (1, 0.025)
    with pytest.warns(UserWarning, match="0.5 times its base rates"):
        from_checkpoint(*make("Adam", {}), tmp_path / "run")


def test_a_rollback_does_not_keep_a_later_rate(tmp_path: Path) -> None:
    optimizer, params = make("Adam", {})
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    scheduled(optimizer, params, scheduler, range(2))
    to_checkpoint(optimizer, params, tmp_path / "run")
    scheduled(optimizer, params, scheduler, range(2, 5))
    with pytest.raises(ValueError, match="taken 5 steps, but the run stands at 2"):
        from_checkpoint(optimizer, params, tmp_path / "run", scheduler=scheduler)
    from_checkpoint(optimizer, params, tmp_path / "run", scheduler=scheduler, scheduler_steps=5)
    assert optimizer.param_groups[0]["lr"] == 0.05 / 32


def test_a_tied_tensor_is_saved_under_its_first_name_and_loaded_under_any(tmp_path: Path) -> None:
    optimizer, params = one(torch.float32, 1.0)
    to_checkpoint(optimizer, {"embed": params["x"], "head": params["x"]}, tmp_path / "run")
    assert list(description(tmp_path / "run")["optimizers"][0]["tensors"]) == ["embed"]
    optimizer, fresh = one(torch.float32)
    assert from_checkpoint(optimizer, {"head": fresh["x"], "embed": fresh["x"]}, tmp_path / "run") == 1
    assert fresh["x"].item() == params["x"].item()


def test_a_tensor_that_never_stepped_need_not_be_in_the_optimizer(tmp_path: Path) -> None:
    optimizer, params = one(torch.float32, 1.0)
    params["frozen"] = torch.full([2], 3.0)
    optimizer.param_groups[0]["params"].append(params["frozen"])
    to_checkpoint(optimizer, params, tmp_path / "run")
    optimizer, fresh = one(torch.float32)
    fresh["frozen"] = torch.zeros(2)
    from_checkpoint(optimizer, fresh, tmp_path / "run")
    torch.testing.assert_close(fresh, params, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["Adam", "SGD", "Adagrad"])
def test_state_takes_the_memory_layout_of_its_weights(name: str, tmp_path: Path) -> None:
    def channels_last() -> tuple[torch.optim.Optimizer, Params]:
        params = {"w": torch.ones(4, 3, 5, 5).to(memory_format=torch.channels_last)}
        options = {"momentum": 0.9} if name == "SGD" else {}
        return getattr(torch.optim, name)(list(params.values()), lr=0.1, fused=True, **options), params

    (straight, expected), (resumed, params) = channels_last(), channels_last()
    steps(straight, expected, range(3))
    to_checkpoint(straight, expected, tmp_path / "run")
    from_checkpoint(resumed, params, tmp_path / "run")
    steps(straight, expected, range(3, 5))
    steps(resumed, params, range(3, 5))
    torch.testing.assert_close(params, expected, atol=0, rtol=0)


def one(dtype: torch.dtype, gradient: float | None = None) -> tuple[torch.optim.Optimizer, Params]:
    params = {"x": torch.ones(1, dtype=dtype)}
    optimizer = torch.optim.Adam(list(params.values()), lr=0.1)
    if gradient is not None:
        params["x"].grad = torch.full_like(params["x"], gradient)
        optimizer.step()
    return optimizer, params


@pytest.mark.parametrize(("gradient", "squares"), [(1e-3, "1e-09"), (1e4, "1e\\+05")])
def test_state_that_f16_cannot_hold_is_refused(gradient: float, squares: str, tmp_path: Path) -> None:
    to_checkpoint(*one(torch.float32, gradient), tmp_path / "run")
    optimizer, params = one(torch.float16)
    with pytest.raises(ValueError, match=f"`exp_avg_sq` as torch.float16, which cannot hold {squares}"):
        from_checkpoint(optimizer, params, tmp_path / "run")
    assert (params["x"].item(), len(optimizer.state)) == (1, 0)
    assert from_checkpoint(*one(torch.bfloat16), tmp_path / "run") == 1


def test_state_that_has_overflowed_is_not_written(tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="`exp_avg_sq` cannot be inf"):
        to_checkpoint(*one(torch.float16, 1e4), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_damaged_checkpoint_is_refused(tmp_path: Path) -> None:
    path = tmp_path / "run"
    to_checkpoint(*one(torch.float32, 1.0), path)
    good = path.read_bytes()
    assert description(path)["version"] == 2
    for damaged in [good[:-1] + bytes([good[-1] ^ 1]), good[:-8] + bytes(8), good.replace(b"0.999", b"0.899")]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="checksums"):
            from_checkpoint(*one(torch.float32), path)


@pytest.mark.parametrize("squares", [0.001, -1.0, float("nan"), float("inf")])
def test_version_1_is_read_and_its_values_are_checked(squares: float, tmp_path: Path) -> None:
    to_checkpoint(*one(torch.float32, 1.0), tmp_path / "new")
    arrays = load_file(tmp_path / "new") | {"state/exp_avg_sq/x": torch.tensor([squares])}
    del arrays["checksums"]
    save_file(arrays, tmp_path / "old", {"fusestep": json.dumps(description(tmp_path / "new") | {"version": 1})})
    optimizer, params = one(torch.float32)
    if squares == 0.001:
        from_checkpoint(optimizer, params, tmp_path / "old")
        torch.testing.assert_close(optimizer.state_dict()["state"], one(torch.float32, 1.0)[0].state_dict()["state"])
    else:
        with pytest.raises(ValueError, match="`exp_avg_sq` cannot be"):
            from_checkpoint(optimizer, params, tmp_path / "old")


def test_both_sides_agree_on_the_checksums_of_long_and_empty_tensors(tmp_path: Path) -> None:
    def run() -> tuple[torch.optim.Optimizer, Params]:
        params = {"é": torch.ones(150_001, dtype=torch.bfloat16), "z": torch.ones(0), "a": torch.tensor(1.0)}
        return torch.optim.Adam(list(params.values())), params

    optimizer, params = run()
    recorder = Recorder(optimizer, params)
    steps(optimizer, params, range(1))
    recorder.save(tmp_path / "recording")
    to_checkpoint(optimizer, params, tmp_path / "out")
    replay(tmp_path / "recording", "--device", "cpu", "--load", tmp_path / "out", "--save", tmp_path / "back")
    assert from_checkpoint(*run(), tmp_path / "back") == 2


def test_tensors_that_the_optimizer_lacks_are_kept(tmp_path: Path) -> None:
    first, resumed = torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3)
    first(torch.randn(8, 3))
    to_checkpoint(torch.optim.Adam(first.parameters()), first.state_dict(keep_vars=True), tmp_path / "run")
    optimizer = torch.optim.Adam(resumed.parameters())
    with pytest.warns(UserWarning, match="left over.*running_mean"):
        from_checkpoint(optimizer, dict(resumed.named_parameters()), tmp_path / "run")
    from_checkpoint(optimizer, resumed.state_dict(keep_vars=True), tmp_path / "run")
    torch.testing.assert_close(resumed.state_dict(), first.state_dict(), atol=0, rtol=0)
    assert resumed.num_batches_tracked == 1


def test_a_link_is_followed_and_a_pipe_refused(tmp_path: Path) -> None:
    link, target, pipe = (tmp_path / name for name in ["link", "target", "pipe"])
    target.touch()
    target.chmod(0o640)
    link.symlink_to("target")
    to_checkpoint(*one(torch.float32, 1.0), link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert from_checkpoint(*one(torch.float32), target) == 1
    os.mkfifo(pipe)
    with pytest.raises(ValueError, match="pipe"):
        to_checkpoint(*one(torch.float32), pipe)
    assert pipe.is_fifo()
