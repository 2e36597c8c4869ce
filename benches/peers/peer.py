"""Sets PyTorch's times beside rows of `fusestep bench`.

PyTorch runs in a worker process, so that its crash costs one figure, and so that it holds no GPU
memory, not even a CUDA context, while fusestep runs.
"""

import contextlib
import importlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from command import PATIENCE, Command, Failure, Row


def in_worker(name: str, *arguments: object) -> Any:
    try:
        return getattr(importlib.import_module("torch_side"), name)(*arguments)
    except Exception as error:
        # PyTorch's own exceptions do not all unpickle, and would import it in the parent.
        raise Failure(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}") from None


class Peer:
    def __init__(self) -> None:
        self.worker: ProcessPoolExecutor | None = None
        self.facts: Row = self.call("facts")
        if "cuda_name" in self.facts:
            self.stop()

    def call(self, name: str, *arguments: object) -> Any:
        """Calls a function of `torch_side.py`. After a failure, which can spoil CUDA, the worker is replaced."""
        self.worker = self.worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.worker.submit(in_worker, name, *arguments).result(PATIENCE)
        except Exception as error:
            for child in multiprocessing.active_children():
                child.kill()
            self.stop()
            raise Failure(str(error) or f"no answer in {PATIENCE} s") from error

    def stop(self) -> None:
        if self.worker:
            self.worker.shutdown()
        self.worker = None

    def adapter(self, command: Command) -> str | None:
        """The adapter that was asked for; or else, beside CUDA, the same card through a native back end."""
        if command.adapter or "cuda_name" not in self.facts:
            return command.adapter
        adapters = list(command.json(["adapters"]))
        usable = [adapter for adapter in adapters if adapter["backend"] != "gl" and self.is_cuda_card(adapter)]
        if not usable:
            raise Failure(
                f"PyTorch has {self.facts['cuda_name']}, but wgpu has only {[found['adapter'] for found in adapters]}; "
                "install the card's Vulkan driver, or ask for one of these with `--adapter`"
            )
        return str(adapters.index(max(usable, key=lambda adapter: self.facts["cuda_name"] in adapter["adapter"])))

    def is_cuda_card(self, adapter: Row) -> bool:
        """ROCm and Vulkan name a card differently, so any discrete one may be it."""
        name = self.facts.get("cuda_name")
        return bool(name) and not adapter["software"] and (adapter["discrete"] or name in adapter["adapter"])

    def device(self, row: Row) -> str | None:
        """Where PyTorch can take the same step, if anywhere."""
        if row["rule"]["optimizer"] not in self.facts["optimizers"]:
            return None
        return "cpu" if row["device"] == "cpu" else "cuda" if self.is_cuda_card(row) else None

    def rows(self, command: Command, flags: Sequence[str], compiled: bool) -> Iterator[Row]:
        """Runs `bench`. A shared machine's speed drifts, so each row's peer is timed straight after it."""
        listed = command.listed(flags)
        if not any(map(self.device, listed)):
            yield from command.run(flags, listed)
            return
        for planned in listed:
            if device := self.device(planned):
                # If it fails, so will the row's own calls, which say why.
                with contextlib.suppress(Failure):
                    self.call("warm_up")
            (row,) = command.run(flags, [planned])
            if device and "failure" not in row:
                self.add(row, device, compiled)
            if device == "cuda":
                self.stop()
            yield row

    def add(self, row: Row, device: str, compiled: bool) -> None:
        def attempt(what: str, name: str, *arguments: object) -> Any:
            try:
                return self.call(name, row, device, *arguments)
            except Failure as failure:
                row.setdefault("torch_failures", {})[what] = str(failure)
                return None

        def times(dtype: str, *modes: str) -> dict[str, float]:
            timed = {mode: attempt(f"{dtype} {mode}", "step_ms", mode, dtype) for mode in modes}
            return {mode: ms for mode, ms in timed.items() if ms is not None}

        row["torch_ms"] = times("float32", "fused", "foreach")
        if "fused" not in row["torch_ms"]:
            row["torch_ms"] |= times("float32", "loop")
        if row["weights"] == "bf16":
            in_bf16 = times("bfloat16", "fused") or times("bfloat16", "foreach", "loop")
            row["torch_bf16_ms"] = min(in_bf16.values(), default=None)
        if compiled:
            row["torch_ms"] |= times("float32", "compile")
        if device == "cuda":
            row["copy_gb_per_s"] = max(row["copy_gb_per_s"], attempt("copy", "copy_gb_per_s") or 0)
