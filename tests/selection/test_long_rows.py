"""Rows that many programs share: sampling without top-k, and the model's own log-probabilities."""

import math

import pytest
import torch

from nnkit import Draw, TopKSampler
from nnkit.functional.selection.sample import sample
from tests.harness import assert_same_bits
from tests.selection.test_sample import seed_for, seeded

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.tilelang]


def awkward_rows(width):
    """Smooth, peaked, nearly flat, tied, clustered, far from 0, and not finite."""
    noise, nan, inf = torch.randn(width), math.nan, math.inf
    rows = [noise, 6 * noise, noise / 100, noise.round(), 0 * noise, 2 * noise.sort().values, noise - 300]
    sparse = torch.full((4, width), -inf)
    sparse[1, 1::2], sparse[2, [7, -1]], sparse[3, ::9] = nan, 1.0, noise[::9]
    return torch.cat([torch.stack(rows), sparse, noise.where(noise < 3, inf).where(noise > -2, nan)[None]])


def assert_follows_the_definition(logits, most=None, **settings):
    """Of each row on a GPU, 40 draws."""
    repeats = 40 if logits.is_cuda else 1
    logits = logits.repeat(repeats, 1)
    settings = {name: each.repeat(repeats) if torch.is_tensor(each) else each for name, each in settings.items()}
    settings |= seeded(len(logits), logits.device)
    ids, logprobs = TopKSampler(most)(logits, **settings, return_logprobs=True)
    expected_ids, expected_logprobs = sample(logits.double(), most, **settings)
    # Rounding moves a draw that lies on the boundary between two tokens.
    same = ids == expected_ids
    assert (~same).sum() <= len(logits) // 50
    torch.testing.assert_close(logprobs[same].double(), expected_logprobs[same], rtol=0, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, torch.float32),
        ({"temperature": 0.0}, torch.bfloat16),
        ({"top_p": 0.9003, "temperature": 0.8}, torch.float32),
        ({"top_p": 0.5003}, torch.bfloat16),
        ({"top_p": 0.9903, "min_p": 0.02}, torch.float16),
        ({"min_p": 0.1, "temperature": 1.3}, torch.float32),
    ],
    ids=str,
)
def test_awkward_rows(device, settings, dtype):
    assert_follows_the_definition(awkward_rows(9001).to(device, dtype), **settings)


@pytest.mark.parametrize("most", [None, 5])
def test_rows_with_and_without_top_k_share_a_batch(device, most):
    rows = [(0, 1, 0.9), (-1, 0.7, 1), (3, 1, 1), (700, 1, 0.9), (0, 0, 0.9), (10**6, 1, 0), (-2, 1, 1), (0, -1, 1)]
    rows += [(0, 1, math.nan), (0, 1e-30, 0.9), (0, 1e30, 0.5003), (0, -0.0, 1), (3, -0.0, 0.9)]
    top_k, temperature, top_p = (torch.tensor(each, device=device) for each in zip(*rows, strict=True))
    logits = 2 * torch.randn(len(rows), 4500, device=device)
    assert_follows_the_definition(logits, most, top_k=top_k, temperature=temperature, top_p=top_p)


@pytest.mark.parametrize("shift", [-3.0, 3.0])
@pytest.mark.parametrize("min_p", [0.0, 0.01])
def test_a_misleading_sample_changes_no_draw(device, backend, monkeypatch, shift, min_p):
    """The bracket then lies wholly above or below the cut."""
    if backend != "triton":
        pytest.skip("only Triton's kernels estimate the cut")
    from nnkit.kernels.triton.selection import sample as launcher

    find_bracket, missed = launcher.find_bracket, []

    def misled(rows, request, summary):
        bounds, bins = find_bracket(rows, request, summary._replace(samples=summary.samples + shift))
        missed.append(bounds[0, :2].tolist())
        return bounds, bins

    monkeypatch.setattr(launcher, "find_bracket", misled)
    logits = torch.randn(2, 8100, device=device)
    assert_follows_the_definition(logits, top_p=0.6, min_p=min_p)
    ordered = logits[0].sort(descending=True).values
    assert not missed[0][0] <= ordered[(ordered.softmax(0).cumsum(0) < 0.6).sum()] <= missed[0][1]


@pytest.mark.parametrize("top_p", [1.0, 0.99])
def test_no_random_bits_draw_a_token_without_weight(device, top_p):
    logits = torch.full((4, 13000), -30.0, device=device)
    logits[:, [5000, 9000]] = 0
    seeds = torch.tensor([seed_for(bits) for bits in (0, 2**62 - 1, 2**62, 2**63 - 1)], device=device)
    ids = TopKSampler(None, top_p=top_p)(logits, seeds=seeds, positions=torch.zeros_like(seeds))
    assert ids.tolist() == [5000, 5000, 9000, 9000]


def test_a_seeded_request_ignores_its_batch(device):
    sampler, logits, keys = TopKSampler(None, top_p=0.9), torch.randn(3, 2, 8208, device=device), seeded(3, device)
    together = sampler(logits[:, -1], **keys, top_logprobs=2)
    alone = sampler(logits[1:2, -1].clone(), **{name: key[1:2] for name, key in keys.items()}, top_logprobs=2)
    assert_same_bits([each[1:2] for each in together], list(alone))


@pytest.mark.parametrize(
    ("width", "top_k", "count", "dtype"),
    [(20, None, 0, torch.float32), (33008, 7, 3, torch.bfloat16), (33001, None, 40, torch.float32)],
    ids=str,
)
def test_the_models_own_logprobs_ignore_every_setting(device, width, top_k, count, dtype):
    logits, keys = (3 * torch.randn(2, width, device=device)).to(dtype), seeded(2, device)
    sampler, expected = TopKSampler(top_k, temperature=0.5, top_p=0.8), logits.double().log_softmax(-1)
    draw = sampler(logits, **keys, top_logprobs=count)
    assert isinstance(draw, Draw)
    assert_same_bits(draw[:2], sampler(logits, **keys, return_logprobs=True))
    assert torch.equal(draw.top_ids, logits.argsort(dim=-1, descending=True, stable=True)[:, :count])
    torch.testing.assert_close(draw.model_logprobs, expected.gather(-1, draw.ids[:, None])[:, 0].float())
    torch.testing.assert_close(draw.top_logprobs, expected.gather(-1, draw.top_ids).float())


def test_the_models_own_logprobs_of_values_that_are_not_finite(device):
    nan, inf, half = math.nan, math.inf, -math.log(2)
    logits = torch.tensor([[nan, -inf, nan, nan], [-inf, 1, nan, 1], [9, inf, nan, inf]], device=device)
    draw = TopKSampler()(logits, top_logprobs=3)
    assert draw.top_ids.tolist() == [[0, 0, 0], [1, 3, 0], [1, 3, 0]]
    torch.testing.assert_close(draw.model_logprobs.cpu(), torch.tensor([-inf, half, half]))
    torch.testing.assert_close(draw.top_logprobs.cpu(), torch.tensor([[-inf] * 3, *[[half, half, -inf]] * 2]))


@pytest.mark.parametrize("rows", [(), (0,), (2, 1)])
def test_a_draw_has_any_leading_dimensions(device, rows):
    draw = TopKSampler(None, top_p=0.9)(torch.randn(*rows, 4100, device=device), top_logprobs=2)
    assert [each.shape for each in draw] == [rows] * 3 + [(*rows, 2)] * 2


def test_a_draw_compiles_whole(device):
    sampler, logits = TopKSampler(None), torch.randn(2, 4100, device=device)
    settings = seeded(2, device) | {"top_logprobs": 2}
    compiled = torch.compile(sampler, fullgraph=True, backend="aot_eager")
    assert_same_bits(list(compiled(logits, **settings)), list(sampler(logits, **settings)))


@pytest.mark.parametrize("count", [-1, 10, True, 2.0])
def test_a_bad_top_logprobs_is_refused(device, count):
    with pytest.raises((ValueError, TypeError), match=r"^top_logprobs: expected"):
        TopKSampler()(torch.randn(2, 9, device=device), top_logprobs=count)
