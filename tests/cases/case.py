"""What the generic suites and the benchmarks need to know about an op."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from hypothesis import strategies as st

from nnkit._diagnose import case, cases
from nnkit._diagnose.case import Maker as Maker

# Each distinct width compiles anew on a GPU, so the widths are few: tiny, odd, aligned and past a tile.
WIDTHS = st.sampled_from([1, 3, 16, 40, 72, 129, 320])
STREAMS = st.integers(1, 8)


@dataclass(frozen=True)
class Shape:
    """A full-size problem: benchmarked, and tested on a GPU."""

    tokens: int
    sizes: dict
    dtype: torch.dtype = torch.bfloat16


@dataclass(frozen=True, kw_only=True)
class Case(case.Case):
    # Draws `sizes`.
    sizes: st.SearchStrategy
    # One small `sizes`, for the suites that need only one.
    example: dict
    # Arguments that start with the leading dimensions. If there are any, the outputs do too.
    per_token: tuple = ()
    # invariants(arguments, outputs: list) asserts what must hold of any result.
    invariants: Callable | None = None
    # (argument, value) pairs that must be refused, besides the faulty tensors that the suite derives.
    refused: tuple = ()
    # The op holds a large product, which follows autocast.
    follows_autocast: bool = False
    # The kernels give a token the same bits in any batch. The experts' agree within rounding.
    batch_independent: bool = True
    shapes: list = field(default_factory=list)
    # `sizes` for the tests at models' widths, where the first shape's are too large.
    wide_sizes: dict | None = None
    # floor(tokens, itemsize, **sizes) -> the fewest bytes moved (forward, forward and backward or None).
    floor: Callable | None = None
    # Tensor arguments that may have any number of dimensions, 0 too.
    any_rank: tuple = ()
    # Backward turns to the definition under create_graph=True, and does not raise.
    second_derivative: bool = False
    # The tokens that make 2³¹ elements at a width of 4096.
    many_tokens: int = 2**17

    @classmethod
    def of(cls, name, sizes, example, **more):
        """The library's case, which has the op's inputs and how to judge its results, with what only the tests need."""
        return cls(**vars(cases.CASES[name]), sizes=sizes, example=example, **more)
