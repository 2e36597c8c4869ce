"""The PyTorch helper, against the command that `FUSESTEP` names."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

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
    assert len(files) >= 3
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


def test_a_checkpoint_keeps_the_base_rate_apart_from_the_schedule(tmp_path: Path) -> None:
    optimizer, params = make("Adam", {})
    torch.optim.lr_scheduler.LinearLR(optimizer, 0.25)
    to_checkpoint(optimizer, params, tmp_path / "run")
    with safe_open(tmp_path / "run", "pt") as file:
        settings = json.loads(file.metadata()["fusestep"])["optimizers"][0]["settings"]
    rates = [group["options"]["lr"] for group in settings["groups"]]
    assert [*rates, settings["lr_factor"]] == pytest.approx([0.05, 0.02, 0.25])
