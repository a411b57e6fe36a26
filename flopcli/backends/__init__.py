"""The counters: ours, two that wrap other tools, and any that packages add."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NamedTuple

from flopcli.core.ops import Graph
from flopcli.core.request import Plan
from flopcli.core.result import Totals
from flopcli.errors import FlopsError, UsageError, did_you_mean, summarize
from flopcli.sources.model import Model

ENTRY_POINT_GROUP = "flopcli.backends"
Count = Callable[[Any, Plan], Graph | Totals]


class Backend(NamedTuple):
    name: str
    target: str  # "module:function", imported on first use
    reads: str | None  # the model format; a plug-in checks that itself
    summary: str

    def load(self) -> Count:
        try:
            return resolve_name(self.target)
        except (Exception, SystemExit) as error:
            raise FlopsError(f"the {self.name} backend did not load ({summarize(error)}). Reinstall it.") from error

    def run(self, model: Model, plan: Plan) -> Graph | Totals:
        counted = self.load()(model, plan)
        if isinstance(counted, Graph):
            return counted
        if isinstance(counted, Totals) and type(counted.macs) is int and isinstance(counted.params, int | None):
            return counted
        raise FlopsError(f"the {self.name} backend returned {counted!r:.60}. It must return flopcli.Totals of ints.")


BUILT_IN = {
    backend.name: backend
    for backend in [
        Backend("trace", "flopcli.backends.trace.backend:count", "PyTorch", "Exact, on shapes; the default"),
        Backend("onnx", "flopcli.backends.onnx.backend:count", "ONNX", "Exact, on shapes; the default"),
        Backend("torch", "flopcli.backends.peers:flop_counter_mode", "PyTorch", "FlopCounterMode on a real pass"),
        Backend("thop", "flopcli.backends.peers:thop_profile", "PyTorch", "What Ultralytics prints"),
    ]
}


def available() -> dict[str, Backend]:
    from importlib.metadata import entry_points

    added = {
        entry.name: Backend(entry.name, entry.value, None, f"From {entry.dist.name if entry.dist else entry.module}")
        for entry in entry_points(group=ENTRY_POINT_GROUP)
    }
    return BUILT_IN | {name: backend for name, backend in added.items() if name not in BUILT_IN}


def find(name: str) -> Backend:
    if name in BUILT_IN:
        return BUILT_IN[name]
    known = available()
    if name not in known:
        raise UsageError(f"there is no backend '{name}'.{did_you_mean(name, known)} There are: {', '.join(known)}.")
    return known[name]
