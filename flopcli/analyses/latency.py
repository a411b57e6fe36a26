"""Measures how long a model really takes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

from flopcli.core.result import Record, Result
from flopcli.sources.model import Model

MIN_RUNS, MAX_RUNS, TARGET_SECONDS = 10, 1000, 2.0


class Runner(NamedTuple):
    run: Callable[[], object]  # returns when the device has finished
    runtime: str
    threads: int


@dataclass(frozen=True)
class Bench:
    device: str = "cpu"
    precision: str | None = None
    threads: int | None = None
    runs: int | None = None
    warmup: int = 3

    def measure(self, model: Model, result: Result) -> Record:
        with self._runner(model, result) as runner:
            for _ in range(self.warmup):
                runner.run()
            times: list[float] = []
            while len(times) < (self.runs or MAX_RUNS):
                start = time.perf_counter()
                runner.run()
                times.append(time.perf_counter() - start)
                if not self.runs and len(times) >= MIN_RUNS and sum(times) >= TARGET_SECONDS:
                    break
        median = statistics.median(times)
        return {
            "median_seconds": median,
            "p90_seconds": sorted(times)[ceil(0.9 * len(times)) - 1],
            "achieved_gflops_per_second": result.gflops / median,
            "runtime": runner.runtime,
            "device": self.device,
            "threads": runner.threads,
            "runs": len(times),
            "warmup": self.warmup,
        }

    def _runner(self, model: Any, result: Result) -> AbstractContextManager[Runner]:
        if model.format == "ONNX":
            from flopcli.analyses.latency_onnx import onnx_runner

            return onnx_runner(model, result.plan, self)
        from flopcli.analyses.latency_torch import torch_runner

        return torch_runner(model, result.plan, self)
