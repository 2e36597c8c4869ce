"""PyTorch's side of a row. It runs in a worker process: see `peer.py`."""

import inspect
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from command import Row

MODEL_SIZES = Path(__file__).resolve().parents[2] / "data" / "model-sizes.json"
MIN_SECONDS = 0.2
MIN_SAMPLES = 7

MODES: dict[str, Row] = {
    "fused": {"fused": True},
    "foreach": {"foreach": True},
    "loop": {"foreach": False},
    "compile": {},
}


def facts() -> Row:
    found: Row = {
        "version": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "optimizers": [name for name in dir(torch.optim) if name[0].isupper()],
    }
    if torch.cuda.is_available():
        found.update(cuda_name=torch.cuda.get_device_name(), cuda_free=torch.cuda.mem_get_info()[0])
    return found


def warm_up() -> None:
    """Makes the imports that the first step would, without touching a GPU."""
    import torch._dynamo  # noqa: F401


def median_ms(work: Callable[[], object], device: str) -> float:
    """The median wall time of warmed-up work, sampled as `fusestep bench` samples its own."""

    def samples(seconds: float, count: int) -> list[float]:
        times: list[float] = []
        began = time.perf_counter()
        while len(times) < count or time.perf_counter() - began < seconds:
            start = time.perf_counter()
            work()
            if device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return times

    samples(MIN_SECONDS / 5, 2)
    return statistics.median(samples(MIN_SECONDS, MIN_SAMPLES)) * 1e3


def copy_gb_per_s(row: Row, device: str) -> float:
    torch.cuda.empty_cache()
    source = torch.rand(row["copy_bytes"] // 8, device=device)
    target = torch.empty_like(source)
    return 8 * source.numel() / 1e6 / median_ms(lambda: target.copy_(source), device)


def sizes(row: Row) -> list[int]:
    if row["model"]:
        return list(json.loads(MODEL_SIZES.read_text())[row["model"]])
    return [(row["size"] + index) // row["tensors"] for index in range(row["tensors"])]


def step_ms(row: Row, device: str, mode: str, dtype: str) -> float | None:
    """PyTorch's time for the step that `row` describes, or nothing if it has no such mode."""
    kind = getattr(torch.optim, row["rule"]["optimizer"])
    known = inspect.signature(kind).parameters
    if not MODES[mode].keys() <= known.keys():
        return None
    torch.cuda.empty_cache()
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in row["rule"].items() if key in known}
    params = [torch.rand(size, device=device, dtype=getattr(torch, dtype)).requires_grad_() for size in sizes(row)]
    for param in params:
        param.grad = torch.randn_like(param)
    try:
        optimizer = kind(params, **options, **MODES[mode])
        optimizer.step()
    except RuntimeError as error:
        # Some versions have a fused Adagrad on the CPU alone.
        if "`fused=True` requires" in str(error):
            return None
        raise

    def step() -> None:
        if row["clip"]:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()

    if mode != "compile":
        return median_ms(step, device)
    torch.compiler.reset()
    return median_ms(torch.compile(step), device)
