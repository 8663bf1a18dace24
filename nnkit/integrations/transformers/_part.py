"""What the patched classes share, and what happens to a module that nnkit cannot run."""

from typing import Any

from nnkit.backend import _warn_once, get_backend


class Part:
    """A mixin that replaces the forward of the transformers class that follows it among the bases.

    `patch` only changes a module's class, so a part has no state. Its class keeps the original's name, by which
    device maps and FSDP's wrapping policies find it. Pickles name it too, so it cannot move.
    """

    @staticmethod
    def _why_not(module: Any) -> str | None:
        """Why this part would not compute what an unpatched module does, or None."""
        return None

    def extra_repr(self) -> str:
        return "nnkit"


def hand_over(module: Any, reason: str) -> None:
    """Say that transformers' own code runs a module. A named kernel backend refuses that."""
    backend, name = get_backend(), type(module).__name__
    if backend not in ("auto", "eager"):
        raise ValueError(f"backend {backend!r} cannot run {name}: {reason}")
    _warn_once(f"nnkit leaves {name} to transformers: {reason}")
