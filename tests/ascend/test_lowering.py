"""The TileLang kernels as Ascend would get them: lowered to AscendC within its limits, which then runs on a CPU."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("tilelang")

import nnkit
from nnkit._diagnose.cases import CASES as CHECKED
from nnkit.backend import IMPLEMENTED
from nnkit.kernels.tilelang import launch, limits
from nnkit.kernels.tilelang.operands import Slot
from nnkit.kernels.tilelang.plan import DIALECTS, ROW_ROLES, Split, make_plan
from tests.ascend.emulator import built, emulate
from tests.cases import CASES
from tests.cases.case import Maker
from tests.harness import assert_matches_definition, run
from tests.kernel_names import KERNEL_NAMES

pytestmark = pytest.mark.usefixtures("tilelang_backend", "poisoned_allocations")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ASCEND = DIALECTS["npu"]
CONTEXT = dict.fromkeys(("mapped", "masked", "packed", "cached"), True)
ROUTING = {"experts": 80, "top_k": 4, "num_groups": 5, "top_groups": 2, "biased": True, "masked": True}
# An op, its tokens, dtype and sizes. Rows of 528 are copied, four at a time, and end in a tail; rows of 1061 cannot be
# copied. 37 tokens take each of the three cores round several times, and leave a tile with one row.
RUNS = [
    ("mhc_expand", 37, BF16, {"streams": 3, "width": 528}),
    ("mhc_pre_apply_mix", 37, FP16, {"streams": 3, "width": 1061}),
    ("mhc_post", 37, BF16, {"streams": 4, "width": 528}),
    ("mhc_sinkhorn", 37, FP32, {"streams": 3, "iters": 20}),
    # Two groups of mixes, and columns and tokens that both end within a patch.
    ("mhc_block", 37, BF16, {"streams": 4, "width": 528, "sublayer": torch.sin}),
    ("mhc_head", 37, FP16, {"streams": 3, "width": 141}),
    ("mhc_multilayer_recompute", 37, BF16, {"streams": 4, "width": 528, "layers": 3, "last_post": False}),
    ("engram_gate", 37, BF16, {"streams": 3, "width": 1061, "masked": True}),
    # Only some of the operands fit on chip.
    ("engram_gate", 7, BF16, {"streams": 4, "width": 7168}),
    ("engram_hash", 37, BF16, {"layers": 2, "max_ngram": 4, "heads": 3}),
    ("engram_rows", 37, BF16, {"layers": 1, "max_ngram": 3, "heads": 2, "length": 9} | CONTEXT),
    ("engram_lookup", 37, BF16, {"columns": 3, "num_rows": 5, "row_width": 528}),
    ("moe_experts", 19, BF16, {"width": 24, "expert_size": 528, "experts": 3, "top_k": 2, "limit": 1.5}),
    ("scaled_silu_and_mul", 37, BF16, {"width": 544}),
    ("rotate", 37, BF16, {"heads": 5, "head_dim": 80, "pairs": 7, "eps": 1e-6, "inverse": True}),
    ("muon_update", 7, BF16, {"width": 1024, "seed": -(2**40) - 5}),
    ("sample", 7, BF16, {"vocabulary": 1061, "most": 50, "per_row": True, "top_logprobs": 3}),
    ("topk_gate", 101, BF16, {"experts": 73, "top_k": 5}),
    ("moe_topk_gate", 101, BF16, ROUTING | {"scoring": "softmax"}),
    ("normalize_weight", 1601, BF16, {"top_k": 5}),
    ("sinkhorn_finalize", 37, FP32, {"width": 129, "masked": True}),
    ("sinkhorn_update", 37, BF16, {"width": 528, "masked": True, "steps": 3, "momentum_dtype": BF16}),
]


def inputs(name, tokens, dtype, sizes):
    return CASES[name].inputs(Maker((tokens,), dtype, "cpu"), **sizes)


def variants_of(name, arguments, monkeypatch, cases=CASES):
    """The kernels that an op launches. None of them runs."""
    variants = []

    def skipped(variant, device):
        variants.append(variant)
        return make_plan(ASCEND, variant.split, dict(variant.slots)), lambda *_: None

    with monkeypatch.context() as patch:
        emulate(patch, None)
        patch.setattr(launch, "_compiled", skipped)
        run(cases[name], cases[name].op, arguments)
    return variants


@pytest.mark.parametrize("spec", RUNS, ids=lambda spec: f"{spec[0]}-{spec[1]}")
def test_the_ascendc_gives_the_right_numbers(spec, monkeypatch, capfd):
    emulate(monkeypatch, built)
    assert_matches_definition(CASES[spec[0]], inputs(*spec))
    assert "Warning" not in capfd.readouterr().err


def test_those_runs_reach_every_kernel(monkeypatch):
    reached = {variant.body.name for spec in RUNS for variant in variants_of(spec[0], inputs(*spec), monkeypatch)}
    assert reached == KERNEL_NAMES["tilelang"]


def test_the_check_command_reaches_every_kernel(monkeypatch):
    reached = {
        variant.body.name
        for name, case in CHECKED.items()
        if "tilelang" in IMPLEMENTED.get(case.name, ())
        for sizes in (case.odd, case.aligned)
        for variant in variants_of(name, case.inputs(Maker((3,), BF16, "cpu"), **sizes), monkeypatch, CHECKED)
    }
    assert reached == KERNEL_NAMES["tilelang"]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_stochastic_rounding_has_the_definitions_noise(dtype, monkeypatch):
    emulate(monkeypatch, built)
    case = CASES["sinkhorn_update"]
    arguments = inputs(*RUNS[-1]) | {"lr": 0.01, "rounding_seed": torch.tensor(-(2**40) - 5)}
    arguments["weight"] = arguments["weight"].to(dtype)
    ours, theirs = (run(case, function, arguments).outputs[1] for function in (case.op, case.definition))
    assert (ours != arguments["weight"]).float().mean() > 0.1
    assert (ours != theirs).float().mean() < 1e-3


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"asc_syncthreads\(\);", ""),
        (r"asc_sync_wait\(PIPE_MTE2, PIPE_V.*", ""),
        (r"asc_sync_wait\(PIPE_MTE3, PIPE_V.*", ""),
        (r"asc_sync_wait\(PIPE_V, PIPE_MTE2.*", ""),
        (r"asc_sync_notify\(PIPE_V, PIPE_MTE3.*", ""),
        (r"< 33\)", "< 40)"),
    ],
    ids=[
        "no barrier",
        "no wait for a load",
        "no wait for a store",
        "no wait for the threads",
        "no flag",
        "no mask on the tail",
    ],
)
def test_the_stand_in_shows_a_fault(pattern, replacement, monkeypatch):
    def broken(variant):
        kernel = built(variant)
        is_last = variant.body.name == "_post_backward"
        return kernel.rebuilt_from(re.sub(pattern, replacement, kernel.source)) if is_last else kernel

    emulate(monkeypatch, broken)
    with pytest.raises(AssertionError, match=r"exceeds|nothing sets|nothing waits"):
        assert_matches_definition(CASES["mhc_post"], inputs(*RUNS[2]))


@settings(max_examples=300)
@given(
    width=st.integers(1, 2**16).map(lambda width: width * 16) | st.integers(1, 9000),
    parts=st.lists(st.tuples(st.sampled_from([*ROW_ROLES, "sums", "whole"]), st.integers(1, 9), st.booleans())),
)
def test_a_plan_keeps_the_limits_at_any_size(width, parts):
    slots = {
        f"operand{at}": Slot(role, BF16 if narrow and role != "sums" else FP32, count * width)
        for at, (role, count, narrow) in enumerate(parts)
    }
    plan = make_plan(ASCEND, Split(width, BF16), slots)
    held = [slots[name] for name in plan.on_chip]
    versions = [1 if slot.role == "sums" else plan.versions for slot in held]
    # TileLang starts each buffer at a multiple of 32 bytes.
    sizes = [-(-count * plan.teams * slot.row_bytes // 32) * 32 for count, slot in zip(versions, held, strict=True)]
    copied = [("", slot.row_bytes) for slot in held if slot.role != "sums"]
    limits.check("kernel", sum(sizes) + 4 * plan.exchange_size, plan.threads, copied)


@pytest.mark.parametrize(
    ("changes", "width", "reason"),
    [
        ({"on_chip_bytes": 2**21}, 32768, "at most 253952 bytes of on-chip buffer, got 1310720"),
        ({"on_chip_bytes": 248 * 1024}, 11264, "at most 221184 bytes of buffer in SIMT code, got 225280"),
        ({"threads": 2048}, 33, "at most 1024 SIMT threads, got 2048"),
        ({"copies_multiples_of": 4}, 4099, "copies in multiples of 32 bytes, got rows of 16396 for x"),
    ],
)
def test_a_kernel_past_a_limit_is_refused_before_it_compiles(changes, width, reason, monkeypatch):
    variant = variants_of("mhc_expand", {"x": torch.ones(1, width), "streams": 4}, monkeypatch)[0]
    monkeypatch.setitem(DIALECTS, "npu", ASCEND._replace(**changes))
    monkeypatch.setattr("tilelang.compile", None)
    with pytest.raises(ValueError, match=f"expand_forward does not fit an Ascend vector core: expected {reason}"):
        launch._compiled.__wrapped__(variant, SimpleNamespace(type="npu"))


def test_an_npu_gets_the_ascend_target_and_one_program_for_each_vector_core(monkeypatch):
    variant = variants_of("normalize_weight", {"weights": torch.ones(1, 2)}, monkeypatch)[0]
    monkeypatch.setattr("tilelang.compile", lambda function, target, **_: target)
    npu = SimpleNamespace(get_device_properties=lambda index: SimpleNamespace(vector_core_num=50 + index))
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
    device = SimpleNamespace(type="npu", index=6)
    plan, target = launch._compiled.__wrapped__(variant, device)
    assert (target, plan.dialect.programs_per_core * launch._cores.__wrapped__(device)) == ("ascend", 56)


def test_schedules_and_token_counts_compile_nothing(monkeypatch):
    case, sizes = CASES["sinkhorn_update"], {"width": 72, "steps": 3}
    first = variants_of(case.name, inputs(case.name, 1, FP32, sizes), monkeypatch)
    scheduled = {"lr": 1, "momentum": 0, "tau": 0.5, "gamma": 2, "eps": 1e-8, "weight_decay": 1}
    assert variants_of(case.name, inputs(case.name, 3000, FP32, sizes) | scheduled, monkeypatch) == first


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_cpu_declines_16_bit_floats(dtype):
    with pytest.raises(ValueError, match="cannot run mhc_expand: on a CPU the kernels take float32"):
        nnkit.ops.mhc_expand(torch.ones(2, dtype=dtype))


def test_a_sublayer_may_run_under_autocast_on_a_cpu():
    block, x = nnkit.MHCBlock(torch.nn.Linear(72, 72), 72), torch.randn(3, 4, 72)
    with torch.autocast("cpu", BF16):
        expected = nnkit.functional.mhc_block(x, block.fn, block.scale, block.base, block.sublayer)
        torch.testing.assert_close(block(x), expected, rtol=0, atol=2**-6)
