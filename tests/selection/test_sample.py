import math

import pytest
import torch

import nnkit
from nnkit import TopKSampler
from nnkit.functional.selection import sample as _sampling
from tests.harness import DTYPES, assert_same_bits

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.tilelang]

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


@pytest.mark.parametrize("temperature", [10**30, 1e39, torch.full((300,), 1e300, dtype=torch.float64)])
def test_a_huge_temperature_draws_any_finite_logit(device, temperature):
    logits = torch.tensor([1.0, -math.inf, 2, 0], device=device).expand(300, -1)
    temperature = temperature.to(device) if isinstance(temperature, torch.Tensor) else temperature
    assert TopKSampler()(logits, temperature=temperature).unique().tolist() == [0, 2, 3]


def test_top_k_keeps_the_lower_ids_of_a_tie(device):
    assert TopKSampler(3)(torch.zeros(500, 10, device=device)).unique().tolist() == [0, 1, 2]


def test_values_that_are_not_finite(device):
    nan, inf = math.nan, math.inf
    rows = [[nan] * 4, [-inf] * 4, [nan, -inf, -1e30, nan], [9, inf, nan, inf], [-inf, 0, 0, -inf]]
    ids = TopKSampler(None, top_p=0.99)(torch.tensor(rows, device=device).expand(200, -1, -1))
    assert [row.unique().tolist() for row in ids.T] == [[0], [0], [2], [1, 3], [1, 2]]


def seed_for(bits):
    """The seed that gives these 64 random bits at position 0: SplitMix64 run backwards, twice."""
    for _ in range(2):
        for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            bits = (bits ^ bits >> shift ^ bits >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
        bits = (bits - 0x9E3779B97F4A7C15) % 2**64
    return bits - 2**64 * (bits >> 63)


def seeded(count, device):
    return {"seeds": torch.arange(count, device=device) * 7 - 3, "positions": torch.arange(count, device=device) % 5}


@pytest.mark.parametrize("top_k", [None, 4])
def test_no_random_bits_draw_a_filtered_token(device, top_k):
    seeds = torch.tensor([seed_for(bits) for bits in (0, 2**62 - 1, 2**62, 2**63 - 1)], device=device)
    logits = torch.tensor([-math.inf, 1, -9, 1, -math.inf], device=device).expand(4, -1)
    ids = TopKSampler(top_k, min_p=0.1)(logits, seeds=seeds, positions=torch.zeros_like(seeds))
    assert ids.tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_seeded_draws_follow_the_distribution(device, varied):
    logits, keys = torch.randn(20), {name: torch.full((DRAWS,), 3, device=device) for name in ("seeds", "positions")}
    keys[varied] = torch.arange(DRAWS, device=device)
    ids = TopKSampler(**SETTINGS[2])(logits.to(device).expand(DRAWS, -1), **keys)
    check_frequencies(ids, transformers_probabilities(logits[None], **SETTINGS[2])[0])
    # Neighbouring keys are independent.
    pairs = transformers_probabilities(logits[None], **SETTINGS[2])[0]
    check_frequencies(ids[::2] * 20 + ids[1::2], pairs.outer(pairs).flatten())


def test_a_seeded_request_ignores_its_batch_and_the_global_seed(device):
    sampler, logits, keys = TopKSampler(top_p=0.9), torch.randn(40, 300, device=device), seeded(40, device)
    together, order = sampler(logits, **keys), torch.randperm(40, device=device)[:11]
    assert torch.equal(sampler(logits[order], **{name: key[order] for name, key in keys.items()}), together[order])


@pytest.mark.parametrize("settings", SETTINGS)
def test_logprobs_are_those_of_the_filtered_distribution(device, settings):
    logits = torch.randn(50, 20)
    ids, logprobs = TopKSampler(**settings)(logits.to(device), return_logprobs=True)
    expected = transformers_probabilities(logits, **settings).gather(-1, ids.cpu()[:, None])[:, 0].log()
    torch.testing.assert_close(logprobs.cpu(), expected)


def test_logprobs_of_greedy_and_hopeless_rows(device):
    logits = torch.tensor([[1.0, 2.0], [math.nan, -math.inf]], device=device)
    ids, logprobs = TopKSampler(temperature=0)(logits, return_logprobs=True)
    assert (ids.tolist(), logprobs.tolist()) == ([1, 0], [0, -math.inf])


def test_top_p_keeps_the_lower_ids_of_a_tie(device):
    logits = torch.tensor([0.0, 0, 0, math.log(3), 0, 0, 0, 0], device=device).expand(500, -1)
    assert TopKSampler(None, top_p=0.45)(logits).unique().tolist() == [0, 1, 3]
    three = torch.full((500,), 3, device=device)
    assert TopKSampler(None, top_p=0.7)(logits, top_k=three).unique().tolist() == [0, 3]


@pytest.mark.parametrize(
    ("vocabulary", "top_k", "dtype"),
    [(50257, 50, DTYPES[0]), (129280, 512, DTYPES[2]), (50257, None, DTYPES[1]), (20000, 5000, DTYPES[2])],
    ids=str,
)
def test_real_vocabularies(device, vocabulary, top_k, dtype):
    """The last position's logits, with banned tokens and NaNs among them, against the definition."""
    count = 400 if device.type == "cuda" else 3
    logits = (4 * torch.randn(count, 2, vocabulary, device=device)).to(dtype)[:, -1]
    logits[:, 5::7], logits[:, 3::11] = -math.inf, math.nan
    settings, keys = {"temperature": 0.9, "top_p": 0.9, "min_p": 1e-4}, seeded(count, device)
    ids, logprobs = TopKSampler(top_k, **settings)(logits, **keys, return_logprobs=True)
    expected_ids, expected_logprobs = _sampling.sample(logits.double(), top_k, **settings, **keys)
    # Rounding moves a draw that lies on the boundary between two tokens.
    same = ids == expected_ids
    assert (~same).sum() <= count // 100
    torch.testing.assert_close(logprobs[same].double(), expected_logprobs[same], rtol=0, atol=1e-3)


def test_generators_on_a_cpu_give_the_draws_of_earlier_releases():
    with nnkit.use_backend("auto"):
        flat = TopKSampler(8)(torch.zeros(6, 8), generator=torch.Generator().manual_seed(0))
    assert flat.tolist() == [5, 3, 2, 6, 0, 0]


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
        ("top_k", -2),
        ("top_k", torch.ones(2)),
        ("temperature", -1.0),
        ("temperature", math.inf),
        ("temperature", torch.ones(3)),
        ("top_p", 1.5),
        ("min_p", math.nan),
        ("generator", 0),
    ],
)
def test_bad_settings_are_refused(cpu_backend, name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: expected"):
        TopKSampler(5)(torch.randn(2, 9), **{name: value})
    if name != "generator":
        with pytest.raises((ValueError, TypeError), match=f"^{name}: expected"):
            TopKSampler(**{name: value})


def test_seeds_need_positions_and_exclude_a_generator(device):
    logits, keys = torch.randn(2, 9, device=device), seeded(2, device)
    for name, arguments in (
        ("positions", {"seeds": keys["seeds"]}),
        ("seeds", {"positions": keys["positions"]}),
        ("generator", keys | {"generator": torch.Generator(device)}),
    ):
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            TopKSampler()(logits, **arguments)


@pytest.mark.parametrize("most", [None, 5])
def test_a_row_with_a_bad_setting_is_greedy_and_disturbs_no_other(most, device):
    faults = [("top_k", -2), *(("temperature", value) for value in (-1, math.inf, math.nan))]
    faults += [(name, value) for name in ("top_p", "min_p") for value in (-0.1, 2, math.nan)]
    rows, sampler = 2 * len(faults), TopKSampler(most)
    good = {"top_k": 4, "temperature": 2.0, "top_p": 0.9, "min_p": 0.01}
    settings = {name: torch.full((rows,), value, device=device) for name, value in good.items()}
    logits, keys = torch.randn(rows, 40, device=device), seeded(rows, device) | {"return_logprobs": True}
    expected = sampler(logits, **settings, **keys)
    for row, (name, value) in enumerate(faults):
        settings[name][2 * row] = value
    ids, logprobs = sampler(logits, **settings, **keys)
    assert torch.equal(ids[1::2], expected[0][1::2]) and torch.equal(logprobs[1::2], expected[1][1::2])
    assert torch.equal(ids[::2], logits[::2].argmax(-1)) and logprobs[::2].isnan().all()


@pytest.mark.parametrize("width", [96, 99])
def test_a_top_k_of_0_or_minus_1_is_no_limit_and_a_rows_own_may_exceed_the_modules(width, device):
    logits = torch.randn(32, 2, width, device=device)[:, -1]
    keys = seeded(32, device) | {"return_logprobs": True, "temperature": 3.0}
    whole = TopKSampler(None)(logits.contiguous(), **keys)
    for unlimited in (0, -1):
        assert_same_bits(TopKSampler(unlimited)(logits, **keys), whole)
        assert_same_bits(TopKSampler(5)(logits, top_k=unlimited, **keys), whole)
    limits = [0, 3, -1, 20]
    mixed = TopKSampler(5)(logits, top_k=torch.tensor(limits * 8, device=device), **keys)
    for first, limit in enumerate(limits):
        expected = TopKSampler(limit)(logits, **keys)
        torch.testing.assert_close(*([each[first::4] for each in result] for result in (mixed, expected)))
