"""Runs transformers' models on nnkit's ops. Importing this registers `experts_implementation="nnkit"`."""

try:
    from transformers import __version__ as _version
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise ModuleNotFoundError(
        f"{__name__} needs transformers: pip install 'transformers>=5.17'", name="transformers"
    ) from error

if tuple(map(int, _version.split(".")[:2])) < (5, 17):
    raise ImportError(f"{__name__}: expected transformers 5.17 or newer, got {_version}")

from nnkit.integrations.transformers import _experts
from nnkit.integrations.transformers._patch import patch

__all__ = ["patch"]

_experts.register()
