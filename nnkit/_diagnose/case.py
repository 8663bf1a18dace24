"""What it takes to check an op against its definition."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnkit import functional, ops
from nnkit._diagnose.accuracy import Deviation

Arguments = dict[str, Any]

# The tokens of each size. The aligned one has more than a device has cores, so a persistent kernel goes round again.
TOKENS = {"odd": 37, "aligned": 256}
# Ops share kernels, which compile once per width. The odd one leaves a tail after a whole tile.
ODD_WIDTH, MODEL_WIDTH = 1061, 4096


class Maker:
    """Makes an op's seeded inputs for given leading dimensions, activation dtype and device."""

    def __init__(self, lead: Sequence[int], dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> None:
        self.lead, self.dtype, self.device = tuple(lead), dtype, torch.device(device)
        self.tokens = torch.Size(lead).numel()
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, std: float = 1.0, mean: float = 0.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(mean, std, generator=self.generator)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def integers(self, *shape: int, low: int = 0, high: int) -> Tensor:
        return torch.randint(low, high, shape, device=self.device, generator=self.generator)

    def activation(self, *shape: int, std: float = 1.0) -> Tensor:
        """A normal tensor [*lead, *shape] in the activation dtype."""
        return self.normal(*self.lead, *shape, dtype=self.dtype, std=std)


@dataclass(frozen=True)
class Case:
    # The op's name in nnkit.ops and nnkit.functional, unless it is `private`.
    name: str
    # inputs(make: Maker, **sizes) -> the op's keyword arguments.
    inputs: Callable[..., Arguments]
    # The `sizes` that `python -m nnkit check` runs: one with tails, and one like a model's.
    odd: Arguments
    aligned: Arguments
    # Arguments whose gradients are checked.
    differentiable: tuple[str, ...] = ()
    # Arguments that the op updates in place; they are compared like outputs.
    mutates: tuple[str, ...] = ()
    # The op has the mHC projection, which may round `fn` to TF32 for 16-bit activations.
    tf32: bool = False
    # On the way to a gradient, its kernels round to 16 bits where the definition does not.
    rounds_inside: bool = False
    # The inputs are integers, the same for every dtype.
    integer: bool = False
    # steady(arguments) -> a bool per token: False leaves an ill-conditioned token out of gradient checks.
    steady: Callable[[Arguments], Tensor] | None = None
    # compare(arguments, outputs) replaces the comparison of errors, for results that are codes.
    compare: Callable[[Arguments, list[Tensor]], Iterable[Deviation]] | None = None
    # (op, definition) of an op that only modules call, and the name by which users know it.
    private: tuple[Callable[..., Any], ...] = ()
    known_as: str | None = None

    @property
    def label(self) -> str:
        return self.known_as or self.name

    @property
    def op(self) -> Callable[..., Any]:
        return self.private[0] if self.private else getattr(ops, self.name)

    @property
    def definition(self) -> Callable[..., Any]:
        return self.private[1] if self.private else getattr(functional, self.name)
