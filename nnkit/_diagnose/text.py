"""The commands' plain text."""

import importlib.metadata
import os
import platform
import textwrap
from typing import TextIO

_PACKAGES = ("nnkit", "torch", "triton", "tilelang", "torch_npu", "transformers")
# Other distributions that bring the `triton` module.
_TRITON_BUILDS = ("triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "triton-ascend", "triton-windows")
_VARIABLES = (
    "TRITON_INTERPRET",
    "TORCH_DEVICE_BACKEND_AUTOLOAD",
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ASCEND_RT_VISIBLE_DEVICES",
)
_LABEL_WIDTH, _LINE_WIDTH, _MESSAGE_LENGTH = 12, 110, 400


def say(text: str = "", end: str = "\n", file: TextIO | None = None) -> None:
    print(text.encode("ascii", "backslashreplace").decode(), end=end, file=file, flush=True)


def field(label: str, value: str) -> None:
    first, rest = label.ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH
    say(textwrap.fill(value, _LINE_WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False))


def one_line(error: BaseException) -> str:
    """A compiler's message may quote pages of source, with the cause at either end."""
    message, half = " ".join(str(error).split()), _MESSAGE_LENGTH // 2
    if len(message) > _MESSAGE_LENGTH:
        message = f"{message[:half]} ... {message[-half:]}"
    cause = f" (from {one_line(error.__cause__)})" if error.__cause__ else ""
    return f"{type(error).__name__}: {message}{cause}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def show_installation() -> None:
    versions = {package: _version(package) for package in (*_PACKAGES, *_TRITON_BUILDS)}
    field("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    versions["nnkit"] = versions["nnkit"] or "(run from source)"
    field("packages", ", ".join(f"{package} {version}" for package, version in versions.items() if version))
    if any(versions[build] for build in _TRITON_BUILDS):
        del versions["triton"]
    if absent := [package for package in _PACKAGES if package in versions and not versions[package]]:
        field("absent", ", ".join(absent))
    names = sorted(name for name in os.environ if name.startswith("NNKIT_") or name in _VARIABLES)
    field("variables", " ".join(f"{name}={os.environ[name]}" for name in names) or "none set")
