"""The suites of ops hold every workload, and their contenders compute the same thing."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from benchmarks import peers
from benchmarks.runner import assign
from benchmarks.suites import ops, sampling, topk
from benchmarks.workload import FORWARD, STEP, TRAINING, Workload
from tests.benchmarks.runs import jobs, run, workloads
from tests.cases import CASES

pytest.importorskip("triton")


def each_of(arguments, wanted):
    chosen = [each for suite in arguments for each in workloads(suite).values() if wanted(each)]
    return pytest.mark.parametrize("workload", chosen, ids=lambda workload: workload.key)


def step_of(contender, workload, device):
    torch.manual_seed(0)
    step = workload.contenders[contender](workload, device)
    return step, step()


def test_every_shape_is_a_workload_and_headlines_come_first():
    listed, few = list(workloads("ops").values()), ops.DECODING_TOKENS
    for case in CASES.values():
        own = [each for each in listed if each.name == case.name and each.tokens > few and each.blocks == 1]
        shapes = () if case.own_suite else case.shapes
        assert len(own) == sum(shape.tokens > few for shape in shapes) * (2 if case.differentiable else 1)
    names = list(dict.fromkeys(each.name for each in listed))
    assert names[:6] == ["engram_gate", "mhc_block", "sinkhorn_update", *ops.STACKS]


@each_of(
    ["ops --tokens 2 --width 32", "model --tokens 2 --width 32"],
    lambda each: each.blocks > 1 or each.table == "model",
)
def test_networks_run_backward_to_their_input(workload):
    _, grads = step_of("nnkit", workload, torch.device("cpu"))
    assert workload.mode == TRAINING and grads[0].shape[-1] == 32 and grads[0].isfinite().all() and grads[0].any()


@each_of(
    ["ops --tokens 40 --width 32", "engram --tokens 40 --width 32"],
    lambda each: each.name not in CASES and each.mode in (FORWARD, STEP),
)
def test_the_steps_on_large_tables_run(workload, device):
    _, outputs = step_of("nnkit", workload, device)
    assert len(outputs) == (workload.mode == FORWARD and not workload.name.startswith("step_"))
    assert all(output.isfinite().all() and output.any() for output in outputs)


def test_tile_kernels_takes_swiglu_only_in_its_own_format():
    (takes,) = [takes for op, name, _, takes in peers.PEERS if (op, name) == ("silu_and_mul_quant", "tile_kernels")]

    def runs(fmt, group_size):
        return takes(Workload("quant", "op", FORWARD, 8, {"width": 8192, "group_size": group_size, "fmt": fmt}, {}))

    assert runs("fp8", 128) and not runs("fp8", 64) and not runs("mxfp4", 32)


@pytest.mark.parametrize(
    ("suite", "only", "peer", "line", "mean"),
    [
        ("topk", "topk_indexer", "torch_topk", "| topk_indexer 24×64×32 |", "topk_indexer against torch.topk"),
        ("int4", "int4_gemm", "int_mm", "| int4_gemm 24×64×128 |", "int4_gemm against torch._int_mm"),
    ],
    ids=["topk", "int4"],
)
def test_a_grid_is_timed_and_averaged(suite, only, peer, line, mean, device, tmp_path, capsys, in_this_process):
    run(f"{suite} --device {device.type} --tokens 24 --width 64 --only {only} --contenders nnkit {peer}", tmp_path)
    printed = capsys.readouterr().out
    assert line in printed and f"{mean}, 1 shape: geometric mean" in printed


def test_the_grids_hold_every_shape_with_its_peers_beside_it():
    listed = jobs("topk") + jobs("int4")
    assert Counter((job.workload.name, job.contender) for job in listed) == {
        ("topk_indexer", "nnkit"): 90,
        # Rows of 256 are shorter than k.
        ("topk_indexer", "torch_topk"): 80,
        **{
            (name, contender): count
            for name, count, peers in [
                ("topk_sorted", 5, ["torch_topk"]),
                ("topk_pattern", 12, ["torch_topk"]),
                ("topk_large_k", 1, ["torch_topk"]),
                ("topk_odd_length", 1, ["torch_topk"]),
                ("int4_gemm", 32, ["int_mm", "linear"]),
                ("int4_linear", 51, ["linear"]),
            ]
            for contender in ("nnkit", *peers)
        },
    }
    keys = [job.workload.key for job in listed]
    assert keys == sorted(keys, key=keys.index)
    assert Counter(name for name, _ in set(assign(jobs("topk"), cores=16))) == {"nnkit": 8, "torch_topk": 1}


def test_floors_are_one_read_and_the_output():
    floors = {key: each.floor_bytes for key, each in workloads("topk").items()}
    assert floors["topk_indexer/256x1048576x1024/bfloat16/forward"] == 2**29 + 2**20
    assert floors["topk_sorted/6x129280x512/float32/forward"] == 6 * (4 * 129280 + 12 * 512)


@each_of(["topk --tokens 3 --width 64"], lambda each: each.name.startswith("topk"))
def test_both_sides_select_the_same_values(workload, device, triton_backend):
    scores = topk.scores_of(workload, device)
    (_, ours), (_, (values, _)) = (step_of(name, workload, device) for name in ("nnkit", "torch_topk"))
    if workload.name == "topk_sorted":
        assert torch.equal(ours[0], values)
    else:
        assert [each.dtype for each in ours] == [torch.int32]
    assert torch.equal(scores.gather(1, ours[-1].long()).sort().values, values.sort().values)

    steps = scores.diff()
    never_falls_or_rises = {"equal": (True, True), "ascending": (True, False), "descending": (False, True)}
    expected = never_falls_or_rises.get(workload.sizes["pattern"], (False, False))
    assert ((steps >= 0).all(), (steps <= 0).all()) == expected


@pytest.mark.parametrize("contender", ["nnkit", "transformers"])
@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-6}], ids=str)
def test_each_setting_reaches_both_samplers(contender, setting, device, triton_backend):
    pytest.importorskip("transformers")
    workload = workloads("sampling --tokens 3 --width 64")["sampler/3x64,top_p=0.9/float32/forward"]
    workload = replace(workload, sizes={"vocabulary": 64, "top_k": 32} | setting)
    _, (ids,) = step_of(contender, workload, device)
    assert torch.equal(ids, sampling.logits_of(workload, device).argmax(-1))


@each_of(["int4 --tokens 24 --width 64"], lambda each: each.name == "int4_gemm")
def test_all_three_products_agree(workload, device, triton_backend):
    (ours,), (int8,), (half,) = (step_of(name, workload, device)[1] for name in ("nnkit", "int_mm", "linear"))
    assert ours.any() and torch.equal(ours, int8)
    torch.testing.assert_close(half, ours.half())


@each_of(["int4 --tokens 3 --width 64"], lambda each: each.name == "int4_linear")
def test_the_layers_agree_and_record_their_weights(workload, device, triton_backend):
    (ours, (y,)), (theirs, (exact,)) = (step_of(name, workload, device) for name in ("nnkit", "linear"))
    assert (y - exact).float().norm() < 0.15 * exact.float().norm()
    assert theirs.facts["weight_bytes"] == 64 * 128 * 2
    # 4 bits a weight, and 32 a group.
    bits = 4 + 32 / (workload.sizes["group_size"] or workload.sizes["k"])
    assert ours.facts["weight_bytes"] / theirs.facts["weight_bytes"] == pytest.approx(bits / 16, rel=0.01)


def test_attention_is_checked_and_both_layers_run(device):
    pytest.importorskip("transformers")
    op, *_, layer, _, _ = workloads("attention --tokens 9 --width 16").values()
    step, grads = step_of("nnkit", op, device)
    assert step.facts["error_ppm"] < 10_000 and all(grad.any() for grad in grads)
    missing = [sum(grad is None for grad in step_of(name, layer, device)[1]) for name in ("nnkit", "transformers")]
    assert missing == [0, 6]


@each_of(["retrofit --tokens 5 --width 36"], lambda each: each.tokens <= 5)
def test_a_retrofitted_model_and_its_rival_run(workload):
    pytest.importorskip("transformers")
    for build in (workload.contenders["nnkit"], workload.rival):
        step = build(workload, torch.device("cpu"))
        (first,), (second,) = step(), step()
        assert first.isfinite().all() and second.isfinite().all() and first.any()
