"""The suites of modules and whole models."""

from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import profiler
from benchmarks.__main__ import parse
from benchmarks.results import Results
from benchmarks.runner import Runner
from benchmarks.suites import host, optimizers, patched, training
from benchmarks.workload import FORWARD, TRAINING
from tests.benchmarks.runs import jobs, results_of, run, workloads

PARTS = {"mHC", "experts", "routing", "Engram", "Muon", "Sinkhorn", "AdamW", "clipping", "other"}
SMALL_V4 = "patched --device cpu --shrink 32 --layers 2 --experts 2 --steps 1 --checkpointing --shapes"


def small_trainer(device, **changes):
    sizes = {"width": 32, "heads": 2, "expert_size": 16, "engram_table_size": 100, "batch_size": 2, "seq_len": 16}
    corpus = training.Corpus([__file__], training.Tokenizer.load(None), 16)
    return training.Trainer(training.from_preset("tiny", **sizes, **changes), corpus, device)


def test_the_host_suite_times_every_module_beside_a_linear_layer(device):
    (workload,) = workloads("host --tokens 2 --width 32").values()
    (result,) = workload.measure(workload, device, "nnkit")
    assert {name: list(spent) for name, spent in result["calls_us"].items()} == {
        **{name: [FORWARD, TRAINING] for name in ("nn.Linear", "SwiGLU", "EngramGate", "MHCBlock", "MoE")},
        **{name: [FORWARD] for name in ("TopKSampler", "Int4Linear")},
    }


@pytest.mark.parametrize("mode", [FORWARD, TRAINING])
def test_a_batch_of_calls_sets_the_mode_and_never_accumulates(mode):
    module, x, seen = torch.nn.Linear(2, 2), torch.ones(3, 2, requires_grad=True), []
    module.register_forward_pre_hook(
        lambda *_: seen.append((module.training, torch.is_grad_enabled(), x.grad, module.weight.grad))
    )
    assert host._batch_us(module, [x], mode, 3) > 0
    assert seen == [(mode == TRAINING, mode == TRAINING, None, None)] * 4
    assert (x.grad is not None) == (module.weight.grad is not None) == (mode == TRAINING)


@pytest.mark.parametrize(
    ("flags", "modes"),
    [
        ("", ["step", "forward", "step", "graph_step", "graph"]),
        ("--no-decode", ["step", "step", "graph_step"]),
        ("--graph", ["graph_step", "graph"]),
        ("--no-graph", ["step", "forward", "step"]),
    ],
)
def test_training_is_timed_without_and_in_a_graph(flags, modes):
    assert [each.mode for each in workloads(f"training {flags}").values()] == modes


def test_a_token_is_decoded_and_a_graph_is_refused_on_a_cpu(tmp_path, in_this_process):
    arguments = "training --device cpu --contenders eager --only decoding"
    assert results_of(run(arguments, tmp_path))["eager"]["elapsed_us"] > 0
    with pytest.raises(SystemExit, match="1"):
        run(f"{arguments} --graph", tmp_path)
    assert "--graph: expected a model on one CUDA" in results_of(Results.load(tmp_path / "run.json"))["eager"]["error"]


def test_compiling_ahead_runs_backward_without_the_optimizer():
    (workload,) = workloads("training --device cpu --no-decode").values()
    assert workload.contenders["nnkit"](workload, torch.device("cpu"))() == []


def test_marks_follow_each_op_to_its_part_in_both_directions():
    trainer, marks, parts = small_trainer(torch.device("cpu")), profiler.Marks(lambda: None), defaultdict(list)

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            parts[op.overloadpacket.__name__].append(marks.parts[-1])
            return op(*args, **kwargs or {})

    with marks.on(training.calls_of(trainer)), Record():
        trainer.step()
    assert set(marks.parts) == PARTS | {"by name"}
    assert parts["grouped_linear"] == ["experts"] * 8 and parts["grouped_outer"] == ["experts"] * 4
    assert set(parts["sigmoid_backward"]) >= {"mHC", "Engram"} and "by name" not in parts["sigmoid_backward"]
    assert {part for op, each in parts.items() if "scaled_dot_product" in op for part in each} == {"by name"}
    assert set(parts["_fused_adamw_"]) == {"AdamW"}

    count = len(marks.parts)
    trainer.step()
    assert len(marks.parts) == count


@pytest.mark.parametrize(
    ("kernel", "part"),
    [
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1", "dense products"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_bprop", "attention"),
        ("void at::native::vectorized_elementwise_kernel", "norms, rotary, casts"),
    ],
)
def test_the_rest_of_the_model_is_told_apart_by_name(kernel, part):
    assert training.part_of("by name", kernel) == part
    assert training.part_of("Engram", kernel) == "Engram"


@pytest.mark.gpu
def test_a_profile_finds_time_in_every_part(device, triton_backend):
    trainer = small_trainer(device, dtype="bfloat16")
    trainer.step()
    parts = profiler.by_part(trainer.step, training.calls_of(trainer), training.part_of)["parts_ms"]
    assert parts.keys() == PARTS | {"attention", "dense products", "norms, rotary, casts"}
    assert min(parts.values()) > 0


def test_only_the_contender_without_muon_has_another_recipe():
    (workload,) = workloads("training --device cpu --no-decode").values()
    for name, has_muon in {"nnkit": True, "eager": True, "nnkit_no_muon": False}.items():
        groups = training._trainer(workload, torch.device("cpu"), name).optimizer.param_groups
        assert name in workload.contenders and any(group["rule"] == "muon" for group in groups) == has_muon


def test_adamw_is_read_at_equal_steps_and_at_equal_time(tmp_path, monkeypatch, capsys, in_this_process):
    def host_us(step):
        """The first step compiles. The others take 3 s with Muon, and 2 s without."""
        row, rules = step(), {group["rule"] for group in step.__self__.optimizer.param_groups}
        assert rules in ({"muon", "sinkhorn", "adamw"}, {"adamw"})
        return 1e6 * (100 if row["step"] == 1 else 2 + ("muon" in rules))

    small = small_trainer(torch.device("cpu"), layers=1, warmup_steps=2, mhc=False, moe=False, engram=False)
    monkeypatch.setitem(optimizers.PRESETS, "tiny", small.settings)
    monkeypatch.setattr(optimizers, "measure", SimpleNamespace(host_us=host_us))
    monkeypatch.setattr(optimizers, "_hybrid_seconds", [])
    monkeypatch.setattr(optimizers, "_library", lambda _: small.corpus)
    flags = "--steps 4 --eval-batches 1 --hybrid-rates 0.01 --adamw-rates 0.01 0.0001"
    found = run(f"optimizers --device cpu {flags}", tmp_path)
    hybrid, fast, slow = (record["results"]["nnkit"]["readings"] for record in found.workloads.values())
    assert [each[:2] for each in hybrid + fast + slow] == [[4, 12], [4, 12], [4, 8], [6, 12], [4, 8], [6, 12]]
    assert fast[1][2] < fast[0][2] < slow[0][2]
    out, err = capsys.readouterr()
    assert f"| AdamW | 0.01 | **{fast[0][2]:.3f} (4 steps, 8.0 s)** | **{fast[1][2]:.3f} (6 steps, 12.0 s)** |" in out
    assert f"| AdamW | 0.0001 | {slow[0][2]:.3f} (4 steps" in out and f"{slow[1][2]:.3f} (6 steps" in err


def test_the_optimizers_take_turns_in_one_process():
    runner = Runner(jobs("optimizers"), parse(["optimizers"]))
    assert len(runner._timers) == 6 and len(set(runner._timers.values())) == 1


@pytest.fixture
def narrow_v4(monkeypatch):
    pytest.importorskip("transformers")

    def config(*sizes, config=patched._config):
        narrow = config(*sizes)
        narrow.vocab_size, narrow.hidden_size = 64, 32
        return narrow

    monkeypatch.setattr(patched, "_config", config)


def test_both_models_start_alike_and_running_out_of_memory_is_recorded(
    tmp_path, monkeypatch, capsys, in_this_process, narrow_v4
):
    def prepare_within_memory(workload, *rest, prepare=patched.prepare):
        if workload.tokens > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return prepare(workload, *rest)

    monkeypatch.setattr(patched, "prepare", prepare_within_memory)
    with pytest.raises(SystemExit, match="1"):
        run(f"{SMALL_V4} 2x8 1x8", tmp_path)
    large, small = (record["results"] for record in Results.load(tmp_path / "run.json").workloads.values())
    assert large["nnkit"]["out_of_memory"] and "| 2×8 | out of memory | out of memory |" in capsys.readouterr().out
    assert small["nnkit"]["losses"] == pytest.approx(small["transformers"]["losses"], rel=0.01)


def test_both_models_have_the_same_parts(narrow_v4):
    (workload,), parts = workloads(f"{SMALL_V4} 1x8").values(), []
    for contender in workload.contenders:
        model, optimizer, step = patched.prepare(workload, torch.device("cpu"), contender)
        marks = profiler.Marks(lambda: None)
        with marks.on(patched.calls_of(model, optimizer)):
            step()
        parts.append(set(marks.parts))
    assert parts[0] == parts[1] >= {"mHC", "attention", "experts", "router", "head", "optimizer"}
