"""Times `flops` and its peers as whole processes taking turns: python benchmarks/speed.py FOLDER [PATTERN]"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

FLOPS = str(Path(sys.executable).with_name("flops"))
PEERS = str(Path(__file__).with_name("peers.py").resolve())
THREE, SWEEP = [320, 640, 1280], list(range(320, 1281, 32))
ROUNDS = 5


class Job(NamedTuple):
    title: str
    peer: str
    models: list[str]
    sizes: list[int]
    target: str = ""
    cached: bool = False


JOBS = [
    Job("YOLO26n checkpoint, three sizes", "ultralytics", ["yolo26n.pt"], THREE, "1.5x"),
    Job("The same, cached", "ultralytics", ["yolo26n.pt"], THREE, "10x", cached=True),
    Job("YOLO26x checkpoint, three sizes", "ultralytics", ["yolo26x.pt"], THREE, "2.3x"),
    Job("Five YOLO26 checkpoints, 31 sizes", "ultralytics", [f"yolo26{scale}.pt" for scale in "nsmlx"], SWEEP, "6x"),
    Job("resnet50, three sizes", "thop", ["resnet50"], THREE, "3x"),
    Job("vit_h_14 at 224", "thop", ["vit_h_14"], [224], "5x, 900 MB"),
    Job("Dynamic YOLO26n ONNX, three sizes", "onnx-tool", ["yolo26n.onnx"], THREE, "1x; 2x if clean"),
    Job("Dynamic YOLO26x ONNX, three sizes", "onnx-tool", ["yolo26x.onnx"], THREE, "2x"),
    Job("ViT-L/16 ONNX, 1.2 GB", "onnx-tool", ["vit_l_16.onnx"], [224], "10x, 250 MB"),
    Job("YOLO11m-seg checkpoint, three sizes", "ultralytics", ["yolo11m-seg.pt"], THREE),
    Job("YOLOv8s-pose checkpoint, three sizes", "ultralytics", ["yolov8s-pose.pt"], THREE),
    Job("RT-DETR-l checkpoint, three sizes", "ultralytics", ["rtdetr-l.pt"], THREE),
    Job("Dynamic YOLO11m-seg ONNX, three sizes", "onnx-tool", ["yolo11m-seg.onnx"], THREE),
]


def measure(command: list[str]) -> tuple[float, float]:
    """Wall seconds and peak resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def race(job: Job) -> list[str]:
    sizes = list(map(str, job.sizes))
    ours = [FLOPS, *job.models, "--imgsz", *sizes, *([] if job.cached else ["--no-cache"])]
    theirs = [sys.executable, PEERS, job.peer, ",".join(job.models), *sizes]
    # The first round warms the disk cache, and ours, and is dropped.
    rounds = [(*measure(ours), *measure(theirs)) for _ in range(ROUNDS + 1)][1:]
    seconds, megabytes, peer_seconds, peer_megabytes = map(statistics.median, zip(*rounds))
    figures = [f"{peer_seconds:.2f} s, {peer_megabytes:,.0f} MB", f"{seconds:.2f} s, {megabytes:,.0f} MB"]
    print(job.title, *figures, file=sys.stderr)
    return [job.title, job.peer, *figures, f"{peer_seconds / seconds:.1f}x", job.target]


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(FLOPS_CACHE_DIR=cache, YOLO_CONFIG_DIR=cache, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
        rows = [race(job) for job in JOBS if "".join(sys.argv[2:]) in job.title]
    print(tabulate(rows, ["Job", "Peer", "Peer took", "`flops` took", "Faster by", "Target"], "github"))
