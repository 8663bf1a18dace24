"""Runs and trains transformers' models with nnkit.

Importing this registers `experts_implementation="nnkit"`, and lets AutoModelForCausalLM load retrofitted models.
"""

from typing import TYPE_CHECKING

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
from nnkit.integrations.transformers._generate import generate
from nnkit.integrations.transformers._patch import patch
from nnkit.integrations.transformers._retrofit import pretrained as _pretrained
from nnkit.integrations.transformers._retrofit.retrofit import retrofit

if TYPE_CHECKING:
    from nnkit.integrations.transformers._trainer import Trainer

__all__ = ["Trainer", "generate", "patch", "retrofit"]

_experts.register()
_pretrained.register()


def __getattr__(name: str) -> type:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # transformers' Trainer takes seconds to import, and needs accelerate.
    from nnkit.integrations.transformers._trainer import Trainer

    return Trainer
