"""Times each command and source, and jobs of ten times the usual size: python benchmarks/scaling.py FOLDER"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from speed import FLOPS, measure
from tabulate import tabulate

LLAMA = Path(__file__).resolve().parent.parent / "tests" / "reference" / "llm" / "llama-3-70b"
ROUNDS = 3
# In a process of its own, since a child's peak memory starts from its parent's.
MAKE_CHAINS = """
import numpy as np, onnx
from onnx import helper as h
for length in (1_000, 10_000):
    nodes = [h.make_node("Conv", [f"x{i}", f"w{i}"], [f"x{i + 1}"], f"/block.{i}/Conv") for i in range(length)]
    weights = [onnx.numpy_helper.from_array(np.ones((16, 16, 1, 1), "float32"), f"w{i}") for i in range(length)]
    ends = [[h.make_tensor_value_info(f"x{i}", 1, [1, 16, "h", "w"])] for i in (0, length)]
    onnx.save(h.make_model(h.make_graph(nodes, "chain", *ends, weights)), f"chain{length}.onnx")
"""
JOBS = {
    "1,000 ONNX nodes, `--by layer`": "chain1000.onnx --by layer",
    "10,000 ONNX nodes, `--by layer`": "chain10000.onnx --by layer",
    "Checkpoint, 30 sizes": "yolo26n.pt --imgsz 32:960:32",
    "Checkpoint, 300 sizes": "yolo26n.pt --imgsz 32:9600:32",
    "ONNX, 30 sizes": "yolo26n.onnx --imgsz 32:960:32",
    "ONNX, 300 sizes": "yolo26n.onnx --imgsz 32:9600:32",
    "5 checkpoints": "yolo26n.pt " * 5,
    "50 checkpoints": "yolo26n.pt " * 50,
    "640 px": "yolo26x.pt --imgsz 640",
    "6,400 px": "yolo26x.pt --imgsz 6400",
    "`--json --by layer --hardware`": "yolo26x.pt --json --by layer --hardware h100",
    "`--plot`": "yolo26n.pt --imgsz 320 640 1280 --plot sweep.png",
    "`--sparsity`": "yolo26x.pt --sparsity",
    "`compare --by layer`": "compare yolo26n.pt yolo26n.onnx --by layer",
    "`check`": "check yolo26n.pt --max-gflops 6",
    "`fit`": "fit yolo26n.pt yolo26x.pt --max-gflops 100",
    "`train`": "train yolo26n.pt --samples 1000",
    "A released name": "yolo11x.pt",
    "`timm:convnext_large`": "timm:convnext_large",
    "Llama 3 70B, 8,192 tokens": f"hf:{LLAMA} --seq-len 8192",
}
API_JOBS = {
    "`flopcli.count`, checkpoint, three sizes": "'yolo26n.pt', [320, 640, 1280]",
    "`flopcli.count`, ONNX, three sizes": "'yolo26n.onnx', [320, 640, 1280]",
}


def timed(command: list[str]) -> str:
    seconds, megabytes = map(statistics.median, zip(*(measure(command) for _ in range(ROUNDS))))
    return f"{seconds:.2f} s, {megabytes:,.0f} MB"


def row(title: str, fresh: list[str], cached: list[str]) -> list[str]:
    measure(cached)
    return [title, timed(fresh), timed(cached)]


def api(arguments: str) -> list[str]:
    return [sys.executable, "-c", f"import flopcli; flopcli.count({arguments})"]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    subprocess.run([sys.executable, "-c", MAKE_CHAINS], check=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FLOPS_CACHE_DIR"] = cache
        rows = [row(title, [FLOPS, *job.split(), "--no-cache"], [FLOPS, *job.split()]) for title, job in JOBS.items()]
        rows += [row(title, api(f"{job}, cache=False"), api(job)) for title, job in API_JOBS.items()]
    print(tabulate(rows, ["Job", "Counted afresh", "Cached"], "github"))
