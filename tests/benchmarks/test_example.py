"""The benchmarks of the example's training, at tiny sizes. Nothing here judges speed."""

import json
import signal
import types
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import ablation, breakdown, example, step_tables, training
from tests.examples.runs import shrunk, small_trainer

PARTS = {"mHC", "experts", "routing", "Engram", "Sinkhorn", "AdamW", "clipping", "other"}


@pytest.fixture(autouse=True)
def _keep_the_signal_handler():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def test_a_contender_trains_and_decodes_in_its_own_process(tmp_path, capsys):
    training.main(f"--preset tiny --contenders eager --steps 2 --out {tmp_path}/run.json".split())
    result = json.loads((tmp_path / "run.json").read_text())["results"]["eager"]
    assert result["losses"] == pytest.approx([5.5] * 3, abs=0.5)
    assert len(result["each_step_ms"]) == 2 and result["token_ms"] > 0
    assert f"| ms a step | {result['step_ms']:.2f} |" in capsys.readouterr().out


def test_a_contender_that_runs_out_of_time_is_recorded(tmp_path):
    run, options = {"results": {}}, types.SimpleNamespace(preset="tiny", steps=1, decode=True, job_limit=0.05)
    options.out, options.graph = tmp_path / "run.json", False
    training._measure("nnkit", run, options)
    (failure,) = json.loads(options.out.read_text())["results"]["nnkit"].values()
    assert "no answer" in failure["error"]


def test_runs_in_a_graph_do_not_replace_those_without():
    runs = [
        {"suite": "training", "graph": graph, "results": {"nnkit": {"step_ms": step}}}
        for graph, step in ((False, 3.0), (True, 2.0))
    ]
    found = step_tables.regions(runs)
    assert "| ms a step | 3.00 |" in found["training"] and "| ms a step | 2.00 |" in found["graph"]


def test_marks_follow_each_op_to_its_part_in_both_directions():
    trainer, marks, parts = small_trainer(torch.device("cpu")), breakdown.Marks(lambda: None), defaultdict(list)

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            parts[op.overloadpacket.__name__].append(marks.parts[-1] if marks.parts else "other")
            return op(*args, **kwargs or {})

    with marks.on(trainer, is_compiled=False), Record():
        trainer.step()
    assert set(marks.parts) == PARTS | {"by name"}
    assert parts["grouped_linear"] == ["experts"] * 8 and parts["grouped_outer"] == ["experts"] * 4
    assert set(parts["sigmoid_backward"]) >= {"mHC", "Engram"} and "by name" not in parts["sigmoid_backward"]
    assert parts["flip"] == ["by name"] * 4
    assert set(parts["_fused_adamw_"]) == {"AdamW"}

    count = len(marks.parts)
    trainer.step()
    assert len(marks.parts) == count


@pytest.mark.parametrize(
    ("kernel", "part"),
    [
        ("_project_backward", "mHC"),
        ("_experts_up", "experts"),
        ("_route_forward", "routing"),
        ("_gate_backward", "Engram"),
        ("cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape", "experts"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1", "dense products"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop", "attention"),
        ("triton_poi_fused__scaled_dot_product_cudnn_attention_1", "fused by the compiler"),
        ("void at::native::vectorized_elementwise_kernel", "norms, rotary, casts"),
    ],
)
def test_the_rest_of_the_model_is_told_apart_by_name(kernel, part):
    assert breakdown.part_of("by name", kernel) == part
    assert breakdown.part_of("Engram", kernel) == "Engram"


@pytest.mark.gpu
def test_a_profile_finds_time_in_every_part(device, triton_backend):
    trainer = small_trainer(device, dtype="bfloat16")
    trainer.step()
    parts = breakdown.profile_step(trainer, is_compiled=False)["parts_ms"]
    assert parts.keys() == PARTS | {"attention", "dense products", "norms, rotary, casts"}
    assert min(parts.values()) > 0


def test_the_ablation_adds_one_part_at_a_time_and_draws_its_json(tmp_path, monkeypatch, capsys):
    def in_this_process(suite, environment, **job):
        lost = job["seed"] == 1 and job["variant"] == "+ mHC"
        reply = {"error": "the process crashed"} if lost else ablation.train(**job)
        return types.SimpleNamespace(ask=lambda *_: reply, stop=lambda: None, kill=lambda: None)

    monkeypatch.setitem(example.PRESETS, "tiny", shrunk())
    monkeypatch.setattr(example, "start_worker", in_this_process)
    monkeypatch.setattr(ablation, "library_text", lambda _: bytes(range(256)) * 4)
    out, picture = tmp_path / "run.json", tmp_path / "ablation.png"
    with pytest.raises(SystemExit, match="1"):
        ablation.main(f"--preset tiny --steps 2 --seeds 2 --out {out}".split())
    run = json.loads(out.read_text())
    assert len(run["results"]) == 8
    (plain,), (mhc,), (engram,), (sinkhorn,) = step_tables.finished_seeds(run).values()
    assert plain["parameters"] < mhc["parameters"] < engram["parameters"] == sinkhorn["parameters"]
    assert mhc["table_parameters"] == 0 < engram["table_parameters"]
    assert engram["losses"][0] == sinkhorn["losses"][0] and engram["held_out"] != sinkhorn["held_out"]

    capsys.readouterr()
    ablation.main(f"--plot {out} --picture {picture}".split())
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert f"| plain | {plain['parameters']:,} | 0 | {plain['held_out'][-1][1]:.3f} |" in capsys.readouterr().out
    out.write_text("[]")
    with pytest.raises(SystemExit, match="expected the output of"):
        ablation.main(f"--plot {out} --picture {picture}".split())
