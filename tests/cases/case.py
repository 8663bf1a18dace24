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


@dataclass(frozen=True)
class Variant:
    """What is compiled ahead of time: the case's first shape, with these changes."""

    # Only the registers of "tuned" are judged, and only on sm_90.
    name: str = "tuned"
    sizes: dict = field(default_factory=dict)
    dtype: torch.dtype | None = None
    # `--quick` leaves it out.
    slow: bool = False
    # Further changes for the targets whose registers are not judged.
    quicker_sizes: dict = field(default_factory=dict)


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

    variants: list = field(default_factory=lambda: [Variant()])
    # One token count for each class of counts that has its own kernels. After these, no count may compile anything.
    token_classes: tuple = (48,)

    # The benchmarks time it first, so that a time limit cuts off the others.
    headline: bool = False
    # A benchmark suite of its own times it on many shapes, so the `ops` suite does not.
    own_suite: bool = False
    # The benchmarks also time each shape with so few tokens.
    decoding_tokens: tuple = ()
    # operations(tokens, **sizes) -> (forward, forward and backward), where products set the pace of many tokens.
    operations: Callable | None = None
    # The benchmarks time the definition under torch.compile too.
    time_compiled: bool = True

    @classmethod
    def of(cls, name, sizes, example, **more):
        """The library's case, which has the op's inputs and how to judge its results, with what only the tests need."""
        return cls(**vars(cases.CASES[name]), sizes=sizes, example=example, **more)
