"""How often each counter is right on the test suite's cases, whose values are by formula."""

import contextlib
import io
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx_tool
from tabulate import tabulate

import flopcli

CASES = Path(__file__).parent.parent / "tests" / "cases"
sys.path.insert(0, str(CASES))

import onnx_cases  # noqa: E402
import torch_cases  # noqa: E402


def by_onnx_tool(path: str) -> int:
    graph = onnx_tool.Model(path).graph
    feeds = {spec["name"]: np.ones(spec["shape"], spec["dtype"]) for spec in flopcli.count(path, cache=False)[0].inputs}
    graph.shape_infer(feeds)
    graph.profile()
    return graph.macs[0]


def by_backend(backend: str) -> Callable[[str], int]:
    return lambda model: flopcli.count(model, backend=backend, cache=False)[0].macs


def score(title: str, count: Callable[[str], int], expected: dict[str, int]) -> list[object]:
    exact = near = failed = 0
    for model, macs in expected.items():
        try:
            with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
                found = count(model)
        except Exception:
            failed += 1
            continue
        exact += found == macs
        near += abs(found - macs) <= 0.05 * macs
    return [title, len(expected), exact, near, failed]


if __name__ == "__main__":
    modules = {f"{CASES}/torch_cases.py:{name}": macs for name, (macs, _) in torch_cases.EXPECTED.items()}
    with tempfile.TemporaryDirectory() as folder:
        graphs = {}
        for name, (model, macs, _) in onnx_cases.CASES.items():
            onnx.save(model, path := f"{folder}/{name}.onnx")
            graphs[path] = macs
        rows = [
            score("`flops`, PyTorch", by_backend("trace"), modules),
            score("`FlopCounterMode`", by_backend("torch"), modules),
            score("thop", by_backend("thop"), modules),
            score("`flops`, ONNX", by_backend("onnx"), graphs),
            score("onnx-tool", by_onnx_tool, graphs),
        ]
    print(tabulate(rows, ["Counter", "Cases", "Exact", "Within 5%", "Raised an error"], "github"))
