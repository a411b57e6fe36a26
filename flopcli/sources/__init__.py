"""Turns a model's name into a model. Each kind of source imports its libraries only when it is opened."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from flopcli.core.request import Loading
from flopcli.errors import LoadError
from flopcli.sources import files
from flopcli.sources.model import Model
from flopcli.sources.yolo import released

USER_CODE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_][\w.]*)")


class Source(NamedTuple):
    """A name, understood but not yet opened."""

    kind: str
    target: Any
    packages: tuple[str, ...] = ()  # whose code decides the count
    content: Callable[[], bytes] | None = None  # what else decides it; None when that cannot be known

    @property
    def format(self) -> str:
        return "ONNX" if self.kind == "onnx" else "PyTorch"


def is_code(name: str) -> bool:
    return USER_CODE.fullmatch(name) is not None and not name.startswith(("timm:", "hf:"))


def locate(model: Any, folder: Path) -> Source:
    """Paths are relative to `folder`."""
    if not isinstance(model, str):
        return Source("object", model)
    scheme, colon, rest = model.partition(":")
    if colon and scheme == "timm":
        return Source("timm", rest, ("timm",), rest.encode)
    if colon and scheme == "hf":
        from flopcli.sources.hub import find_config

        config = find_config(rest, folder)
        return Source("hf", config, ("transformers", "timm"), config.read_bytes)
    if "://" in model:
        raise LoadError("flops does not download models. Download the file, then give its path.")
    path = folder / Path(model).expanduser()
    if path.is_file():
        return _locate_file(path)
    if code := USER_CODE.fullmatch(model):
        return Source("code", (*code.groups(), folder))
    if path.suffix in files.YAML_SUFFIXES:
        return _yaml_source(released.find_yaml(model, path), path.stem)
    if model in released.MODELS:
        return Source("released", model, ("ultralytics",), model.encode)
    if re.fullmatch(r"\w+", model) and not model.startswith(("yolo", "rtdetr")):
        return Source("torchvision", model, ("torchvision",), model.encode)
    raise files.not_found(model, path)


def _locate_file(path: Path) -> Source:
    kind = files.identify(path)
    if kind == "yaml":
        return _yaml_source(path, path.stem)
    if kind == "onnx":
        from flopcli.sources.onnx.slim import read_slim

        slim = read_slim(path)
        return Source("onnx", (path, slim), ("onnx",), lambda: slim)

    def digest() -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return Source("checkpoint", path, ("ultralytics", "torchvision"), digest)


def _yaml_source(path: Path, stem: str) -> Source:
    return Source("yaml", (path, stem), ("ultralytics", "torchvision"), lambda: stem.encode() + path.read_bytes())


@contextmanager
def open_model(source: Source, loading: Loading) -> Iterator[Model]:
    if source.kind == "onnx":
        from flopcli.sources.onnx.model import OnnxModel

        yield OnnxModel(*source.target)
    elif source.kind in ("checkpoint", "yaml", "released"):
        from flopcli.sources.yolo import library, model

        with library.ultralytics_imported():
            yield model.OPENERS[source.kind](source.target, loading)
    elif source.kind == "torchvision":
        from flopcli.sources.torchvision_zoo import TorchvisionModel

        yield TorchvisionModel(source.target, loading)
    elif source.kind == "timm":
        from flopcli.sources.timm_zoo import TimmModel

        yield TimmModel(source.target, loading)
    elif source.kind == "hf":
        from flopcli.sources.transformers_zoo import TransformersModel

        yield TransformersModel(source.target, loading)
    elif source.kind == "code":
        from flopcli.sources.user_code import open_callable

        location, name, folder = source.target
        with open_callable(location, name, folder, loading) as opened:
            yield opened
    else:
        from flopcli.sources.user_code import open_object

        yield open_object(source.target, loading)
