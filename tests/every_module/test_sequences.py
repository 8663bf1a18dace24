"""Tokens that must not affect each other do not: other documents, and masked ones. Nor does cutting into pieces."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from tests.every_module.harness import Call, Subject, cases_where, examples
from tests.harness import assert_as_accurate

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

SHARE = {"eager": 1 / 2, "triton": 1 / 12, "tilelang": 1 / 12}
SEEDS = st.integers(0, 2**16)
# Each has a part of one token, and one that is longer than the convolution's reach.
LENGTHS = st.lists(st.integers(0, 4), max_size=3).flatmap(lambda more: st.permutations([10, 1, 3, *more]))


def assert_alike(subject, call, ours, theirs):
    """Two ways to run the module, `forward(module, **inputs)`, give the same outputs, gradients and cache."""
    inputs = subject.inputs(call)
    (_, first), (_, second) = (subject.run(inputs, call, forward) for forward in (ours, theirs))
    assert first.keys() == second.keys()
    # Only the order of sums differs, and the gate's slope magnifies that.
    assert_as_accurate(first.values(), second.values(), second.values(), floor=3e-5)


def in_parts(module, lengths, axis, outer, cache=None, **inputs):
    """One call for each part of the sequences, which lie along `axis`."""
    parts = zip(*(tensor.split(lengths, axis) for tensor in inputs.values()), strict=True)
    return torch.cat([module(**dict(zip(inputs, part, strict=True)), cache=cache) for part in parts], outer + axis)


@cases_where(lambda case: case.sequential)
def test_packed_documents_equal_the_documents_apart(module_case, backend, device):
    @examples(SHARE[backend])
    @given(module_case.settings(backend == "eager"), LENGTHS, st.sampled_from([(), ("mask",)]), SEEDS)
    def check(settings, lengths, flipped, seed):
        lengths = [length for length in lengths if length]
        # A document that has an earlier one's id is still a new one.
        ids = torch.tensor([at % 2 for at, length in enumerate(lengths) for _ in range(length)], device=device)
        assert_alike(
            Subject(module_case, settings, torch.float32, device, seed),
            Call((len(ids),), frozenset({"document_ids", "cache", *flipped}), seed=seed),
            lambda module, **inputs: module(**inputs, document_ids=ids),
            functools.partial(in_parts, lengths=lengths, axis=0, outer=module_case.outer_dimensions),
        )

    check()


@cases_where(lambda case: case.sequential)
def test_pieces_with_a_cache_equal_the_whole(module_case, backend, device):
    @examples(SHARE[backend])
    @given(module_case.settings(backend == "eager"), LENGTHS, st.sets(st.sampled_from(["mask", "document_ids"])), SEEDS)
    def check(settings, lengths, flipped, seed):
        def in_pieces(module, **inputs):
            cache = module.new_cache(2, **module_case.cache_settings)
            return in_parts(module, lengths, 1, module_case.outer_dimensions, cache, **inputs)

        # No gradient flows through a cache.
        call = Call((2, sum(lengths)), frozenset({"cache", *flipped}), mode="inference", seed=seed)
        assert_alike(Subject(module_case, settings, torch.float32, device, seed), call, in_pieces, None)

    check()


@cases_where(lambda case: "mask" in case.options)
def test_masked_tokens_do_not_affect_the_others(module_case, backend, device):
    @examples(SHARE[backend])
    @given(module_case.settings(backend == "eager"), st.frozensets(st.sampled_from(list(module_case.options))), SEEDS)
    def check(settings, flipped, seed):
        subject, flipped = Subject(module_case, settings, torch.float32, device, seed), flipped - {"mask"}
        others = subject.inputs(Call((2, 7), flipped, seed=seed + 1))

        def where_live(mask, tensor, other, outer=0):
            return tensor.where(mask.reshape(mask.shape + (1,) * (tensor.ndim - outer - mask.ndim)), other)

        def live_outputs(module, **inputs):
            outer = module_case.outer_dimensions
            return tree_map(lambda output: where_live(inputs["mask"], output, 0, outer), module(**inputs))

        def with_other_padding(module, **inputs):
            # A masked token still belongs to its document.
            names = [name for name in inputs.keys() - {"mask", "document_ids"} if torch.is_tensor(inputs[name])]
            padded = {name: where_live(inputs["mask"], inputs[name], others[name]) for name in names}
            return live_outputs(module, **inputs | padded)

        assert_alike(subject, Call((2, 7), flipped, seed=seed), with_other_padding, live_outputs)

    check()
