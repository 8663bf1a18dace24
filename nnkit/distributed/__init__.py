"""Sharding plans on torch.distributed."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nnkit.distributed._shard import shard

__all__ = ["shard"]


def __getattr__(name: str) -> Any:
    # Importing FSDP takes seconds, and brings Triton with it.
    if name != "shard":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nnkit.distributed._shard import shard

    return shard


def __dir__() -> list[str]:
    return [*globals(), *__all__]
