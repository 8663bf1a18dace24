"""What the generic suites and the benchmarks need to know about an op."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from hypothesis import strategies as st

import nnkit

# Each distinct width compiles anew on a GPU, so the widths are few: tiny, odd, aligned and past a tile.
WIDTHS = st.sampled_from([1, 3, 16, 40, 72, 129, 320])
STREAMS = st.integers(1, 8)


class Maker:
    """Makes an op's seeded inputs for given leading dimensions, activation dtype and device."""

    def __init__(self, lead, dtype, device, seed=0):
        self.lead, self.dtype, self.device = tuple(lead), dtype, torch.device(device)
        self.tokens = torch.Size(lead).numel()
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape, dtype=torch.float32, std=1.0, mean=0.0):
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(mean, std, generator=self.generator)

    def uniform(self, *shape, low=0.0, high=1.0):
        return torch.empty(shape, device=self.device).uniform_(low, high, generator=self.generator)

    def integers(self, *shape, low=0, high):
        return torch.randint(low, high, shape, device=self.device, generator=self.generator)

    def activation(self, *shape, std=1.0):
        """A normal tensor [*lead, *shape] in the activation dtype."""
        return self.normal(*self.lead, *shape, dtype=self.dtype, std=std)


@dataclass(frozen=True)
class Shape:
    """A full-size problem: benchmarked, and tested on a GPU."""

    tokens: int
    sizes: dict
    dtype: torch.dtype = torch.bfloat16


@dataclass(frozen=True)
class Case:
    # The op's name in nnkit.ops and nnkit.functional, unless it is `private`.
    name: str
    # inputs(make: Maker, **sizes) -> the op's keyword arguments.
    inputs: Callable
    # Draws `sizes`.
    sizes: st.SearchStrategy
    # One small `sizes`, for the suites that need only one.
    example: dict
    # Arguments that start with the leading dimensions. If there are any, the outputs do too.
    per_token: tuple = ()
    # Arguments whose gradients are checked.
    differentiable: tuple = ()
    # Arguments that the op updates in place; they are compared like outputs.
    mutates: tuple = ()
    # invariants(arguments, outputs: list) asserts what must hold of any result.
    invariants: Callable | None = None
    # (argument, value) pairs that must be refused, besides the faulty tensors that the suite derives.
    refused: tuple = ()
    # The op has the mHC projection, which may round `fn` to TF32 for 16-bit activations.
    tf32: bool = False
    # The op holds a large product, which follows autocast.
    follows_autocast: bool = False
    # The kernels give a token the same bits in any batch. The experts' agree within rounding.
    batch_independent: bool = True
    # steady(arguments) -> a bool per token: False leaves an ill-conditioned token out of gradient checks.
    steady: Callable | None = None
    shapes: list = field(default_factory=list)
    # `sizes` for the tests at models' widths, where the first shape's are too large.
    wide_sizes: dict | None = None
    # floor(tokens, itemsize, **sizes) -> the fewest bytes moved (forward, forward and backward or None).
    floor: Callable | None = None
    # compare(arguments, outputs: list) replaces the comparison of errors, for results that are codes.
    compare: Callable | None = None
    # Tensor arguments that may have any number of dimensions, 0 too.
    any_rank: tuple = ()
    # Backward turns to the definition under create_graph=True, and does not raise.
    second_derivative: bool = False
    # The tokens that make 2³¹ elements at a width of 4096.
    many_tokens: int = 2**17
    # (op, definition) of an op that only modules call.
    private: tuple = ()

    @property
    def op(self):
        return self.private[0] if self.private else getattr(nnkit.ops, self.name)

    @property
    def definition(self):
        return self.private[1] if self.private else getattr(nnkit.functional, self.name)
