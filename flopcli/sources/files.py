"""Tells what a file is from its first bytes, before any heavy library is imported."""

import os
from pathlib import Path

from flopcli.errors import LoadError, did_you_mean
from flopcli.sources.yolo import released

YAML_SUFFIXES = (".yaml", ".yml")
USE_ORIGINAL = "Count the .pt or .onnx file that it was made from."
BUILD_IT = "Write a function that builds the model and pass it as net.py:build."
OTHER_FORMATS = {
    **dict.fromkeys((".engine", ".trt", ".plan"), f"a TensorRT engine, which hides its layers. {USE_ORIGINAL}"),
    ".torchscript": f"a TorchScript archive, which holds code. {USE_ORIGINAL}",
    ".tflite": f"a TensorFlow Lite file. {USE_ORIGINAL}",
    ".ort": f"an ONNX Runtime file. {USE_ORIGINAL}",
    ".safetensors": f"weights with no architecture. {BUILD_IT}",
    ".py": "a Python file. Name the function that builds the model, as in net.py:build.",
    ".json": "a JSON file. For a Transformers config, write hf:./folder.",
    ".toml": "a TOML file. Pass a config with --config.",
}


def identify(path: Path) -> str:
    """`checkpoint`, `onnx` or `yaml`."""
    with path.open("rb") as file:
        start = file.read(64)
    suffix = path.suffix.lower()
    if not start:
        raise LoadError("the file is empty. Download or export it again.")
    if start.startswith(b"version https://git-lfs"):
        raise LoadError("this is a Git LFS pointer, not the model. Run: git lfs pull")
    if suffix in OTHER_FORMATS:
        raise LoadError(f"this is {OTHER_FORMATS[suffix]}")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise LoadError("this is a web page saved under a model's name. Download the raw file.")
    if suffix in YAML_SUFFIXES:
        return "yaml"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        _check_archive(path, start)
        return "checkpoint"
    if suffix == ".onnx" or start.startswith(b"\x08"):
        return "onnx"
    if start.startswith(b"ftrt"):
        raise LoadError(f"this is {OTHER_FORMATS['.engine']}")
    raise LoadError(
        "this is not a PyTorch checkpoint, an ONNX file or a YAML file. If it should be, download it again."
    )


def _check_archive(path: Path, start: bytes) -> None:
    import zipfile

    if not start.startswith(b"PK"):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "data.pkl" in members and members["data.pkl"].CRC:
                archive.read(members["data.pkl"])  # checks the structure's checksum, which torch does not
    except Exception as error:
        raise LoadError("the file is truncated or damaged. Download or save it again.") from error
    if "constants.pkl" in members:
        raise LoadError(f"this is {OTHER_FORMATS['.torchscript']}")
    if "data.pkl" not in members:
        raise LoadError("this is a zip archive, but not a PyTorch checkpoint. Unpack it and name the model inside.")


def not_found(name: str, path: Path) -> LoadError:
    if path.is_dir():
        hint = f"Write hf:{name}" if (path / "config.json").is_file() else "Name the model file inside it"
        return LoadError(f"this is a folder. {hint}.")
    if name.startswith(released.NOT_REPRODUCIBLE) or released.VARIANT.match(name):
        return LoadError("no such file, and this release cannot be rebuilt from its name. Download it and try again.")
    known = os.listdir(path.parent) if path.parent.is_dir() else []
    if name == path.name:
        known += released.MODELS
    hint = did_you_mean(path.name, known)
    if not hint and name.count("/") == 1 and not path.suffix:
        hint = f" For a Hugging Face model, write hf:{name}."
    return LoadError(f"no such file.{hint or ' Check the path, or see: flops list models'}")
