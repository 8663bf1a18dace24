import math

import pytest
import torch

from nnkit import TopKSampler
from nnkit.functional._sampling import draw

DRAWS = 20_000


def transformers_probabilities(logits, top_k, temperature, top_p, min_p):
    warpers = pytest.importorskip("transformers.generation.logits_process")
    for warper in (
        warpers.TemperatureLogitsWarper(temperature),
        warpers.TopKLogitsWarper(top_k or logits.shape[-1]),
        warpers.TopPLogitsWarper(top_p),
        warpers.MinPLogitsWarper(min_p),
    ):
        logits = warper(None, logits)
    return logits.softmax(-1)


def check_frequencies(ids, probabilities):
    counts, expected = ids.cpu().bincount(minlength=len(probabilities)), len(ids) * probabilities
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 5 * expected.sqrt() + 3).all()


SETTINGS = [
    {"top_k": None, "temperature": 1.0, "top_p": 1.0, "min_p": 0.0},
    {"top_k": 5, "temperature": 2.0, "top_p": 1.0, "min_p": 0.0},
    {"top_k": 100, "temperature": 0.7, "top_p": 0.8, "min_p": 0.0},
    {"top_k": 6, "temperature": 3.0, "top_p": 0.7, "min_p": 0.0},
    {"top_k": None, "temperature": 2.0, "top_p": 1.0, "min_p": 0.3},
    {"top_k": 12, "temperature": 1.5, "top_p": 0.8, "min_p": 0.4},
    {"top_k": 12, "temperature": 1.0, "top_p": 0.0, "min_p": 0.0},
]


@pytest.mark.parametrize("settings", SETTINGS)
def test_draws_follow_transformers_warpers(device, settings):
    logits = torch.linspace(-3, 2, 20)[torch.randperm(20)]
    ids = TopKSampler(**settings)(logits.to(device).expand(DRAWS, -1))
    check_frequencies(ids, transformers_probabilities(logits[None], **settings)[0])


def test_each_row_takes_its_own_settings(device):
    logits, rows = (
        torch.randn(len(SETTINGS), 20),
        [settings | {"top_k": settings["top_k"] or 20} for settings in SETTINGS],
    )
    per_row = {name: torch.tensor([row[name] for row in rows], device=device).expand(DRAWS, -1) for name in rows[0]}
    ids = TopKSampler(None)(logits.to(device).expand(DRAWS, -1, -1), **per_row)
    for row, settings in enumerate(rows):
        check_frequencies(ids[:, row], transformers_probabilities(logits[row, None], **settings)[0])


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"temperature": 1e-60}, {"top_k": 1}, {"top_p": 0.0}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_greedy_takes_the_first_maximum(device, greedy, dtype):
    logits = torch.randint(-2, 3, (64, 30), device=device).to(dtype)
    expected = [row.index(max(row)) for row in logits.tolist()]
    assert TopKSampler(**greedy)(logits).tolist() == TopKSampler()(logits, **greedy).tolist() == expected


def test_top_k_keeps_the_lower_ids_of_a_tie(device):
    assert TopKSampler(3)(torch.zeros(500, 10, device=device)).unique().tolist() == [0, 1, 2]


def test_values_that_are_not_finite(device):
    nan, inf = math.nan, math.inf
    rows = [[nan] * 4, [-inf] * 4, [nan, -inf, -1e30, nan], [9, inf, nan, inf], [-inf, 0, 0, -inf]]
    ids = TopKSampler(None, top_p=0.99)(torch.tensor(rows, device=device).expand(200, -1, -1))
    assert [row.unique().tolist() for row in ids.T] == [[0], [0], [2], [1, 3], [1, 2]]


@pytest.mark.parametrize(("bits", "expected"), [(0, 1), (2, 1), (3, 3), (7, 3), (8, 1), (2**62 - 1, 3)])
def test_no_random_bits_draw_a_filtered_token(monkeypatch, bits, expected):
    monkeypatch.setattr(torch, "randint", lambda high, shape, device: torch.full(shape, bits))
    assert draw(torch.arange(5), torch.tensor([0, 3, 0, 5, 0]), None) == expected


def test_a_generator_alone_decides_the_draws(device):
    sampler, logits = TopKSampler(), torch.randn(100, 60, device=device)
    first, again, other = (sampler(logits, generator=torch.Generator(device).manual_seed(seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0), (2, 3)])
def test_any_leading_dimensions(device, rows):
    ids = TopKSampler(top_p=0.9)(torch.randn(*rows, 7, device=device))
    assert (ids.shape, ids.dtype) == (rows, torch.int64)


def test_compiles_whole(device):
    sampler = torch.compile(TopKSampler(2, top_p=0.99), fullgraph=True, backend="aot_eager")
    for rows in (200, 300):
        ids = sampler(torch.arange(9.0, device=device).repeat(rows, 1), temperature=torch.ones(rows, device=device))
        assert ids.unique().tolist() == [7, 8]


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew_on_each_replay(device):
    sampler, logits, graph = TopKSampler(top_p=0.9), torch.zeros(1, 129280, device=device), torch.cuda.CUDAGraph()
    sampler(logits)
    with torch.cuda.graph(graph):
        ids = sampler(logits)
    seen = set()
    for _ in range(100):
        graph.replay()
        seen.add(ids.item())
    assert len(seen) > 20


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 0),
        ("top_k", torch.tensor([1, 0])),
        ("top_k", torch.tensor([1, 6])),
        ("temperature", -1.0),
        ("temperature", torch.tensor([1.0, math.inf])),
        ("temperature", torch.ones(3)),
        ("top_p", 1.5),
        ("min_p", torch.tensor([0.0, math.nan])),
        ("generator", 0),
    ],
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: expected"):
        TopKSampler(5)(torch.randn(2, 9), **{name: value})
    if name != "generator":
        with pytest.raises((ValueError, TypeError), match=f"^{name}: expected"):
            TopKSampler(**{name: value})
