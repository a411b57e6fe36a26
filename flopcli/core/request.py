"""What to count: how a model is loaded, the input asked for, and the input really used."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from flopcli.core.ops import Shape
from flopcli.errors import FlopsError

Size = tuple[int, int]  # height, width

DEFAULT_SIZE = (640, 640)
MAX_SIDE = 16_384


class Loading(NamedTuple):
    fuse: bool = True
    trust: bool = False
    training: bool = False


class InputOption(NamedTuple):
    """One `--input`."""

    name: str | None
    shape: Shape
    dtype: str | None


class Request(NamedTuple):
    """One point of a sweep. None leaves the choice to the model."""

    imgsz: Size | None = None
    seq_len: int | None = None
    batch: int | None = None
    inputs: tuple[InputOption, ...] = ()
    dims: tuple[tuple[str, int], ...] = ()


class Input(NamedTuple):
    name: str
    shape: Shape
    dtype: str = "float32"


class Plan(NamedTuple):
    """A request as one model understood it."""

    inputs: tuple[Input, ...]
    batch: int = 1
    imgsz: Size | None = None
    seq_len: int | None = None
    notes: tuple[str, ...] = ()
    stride: int = 1  # valid image sides are multiples of this

    @property
    def elements(self) -> int:
        return sum(prod(spec.shape) for spec in self.inputs)


def agreeing(plan: Plan, request: Request) -> Plan:
    """The plan for an `--input`, unless another option asks for something else."""
    for option, asked, given in [("--batch", request.batch, plan.batch), ("--imgsz", request.imgsz, plan.imgsz)]:
        if asked and given and asked != given:
            raise FlopsError(f"--input {shape_text(plan.inputs[0].shape)} and {option} disagree. Give one of them.")
    return plan


def rounded_to_stride(size: Size, stride: int, notes: list[str]) -> Size:
    """Rounds up, and says so in `notes`."""
    height, width = (-(-side // stride) * stride for side in size)
    if (height, width) != size:
        notes.append(f"{size_text(size)} rounded up to {size_text((height, width))}, for stride {stride}")
    return height, width


def size_text(size: Size) -> str:
    return str(size[0]) if size[0] == size[1] else shape_text(size)


def sized_name(model: str, size: Sequence[int] | None, seq_len: int | None = None) -> str:
    """The model with its size, as it could be typed, and its sequence length if it has one."""
    name = f"{model}@{size_text((size[0], size[1]))}" if size else model
    return f"{name} ({seq_len} tokens)" if seq_len else name


def shape_text(shape: Shape | list[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
