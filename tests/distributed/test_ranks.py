"""Many ranks against one process. The scenarios are in `tests/distributed`, and all run in one pair of ranks."""

import copy
import fcntl
import functools
import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import nnkit
from tests.distributed import launch
from tests.distributed.common import Model, batch, optimizers_for, train, whole_gradient
from tests.test_backend import run_python

# Those that need the fewest kinds of collective come first. A failure ends only its own scenario.
ON_ONE_CARD = [
    *(f"muon_matches_one_process-{case}" for case in ("group", "ddp", "rows", "offloaded")),
    "rounding_noise_does_not_depend_on_the_ranks-rows",
    "the_collectives_work_on_any_group",
    *(f"one_ranks_overflow_is_skipped_by_all-{case}" for case in ("ddp", "by_hand")),
    *(f"a_step_on_real_gradients_matches-{case}" for case in ("ddp", "fully_shard", "expert_parallel", "offloaded")),
    "replicas_of_a_host_table_step_together",
]
# NCCL refuses two ranks on one card.
RANKS_ON_ONE_CARD = {"gloo": 2, "nccl": 1}


def once(tmp_path_factory, name, run):
    """The first of xdist's workers to come runs the scenarios for all."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (results := folder / "results.json").exists():
            results.write_text(json.dumps(run(folder)))
        return json.loads(results.read_text())


def selected(request, argument):
    return [item.callspec.params[argument] for item in request.session.items if argument in item.fixturenames]


@pytest.fixture(scope="session")
def failures(request, tmp_path_factory):
    names, ranks = selected(request, "scenario"), int(os.environ.get("NNKIT_TEST_RANKS", "2"))
    return once(tmp_path_factory, "ranks", lambda folder: launch.run(names, folder, ranks))


@pytest.fixture(scope="session")
def failures_on_one_card(request, tmp_path_factory):
    def run(folder, backend):
        names = [name for own, name in selected(request, "gpu_scenario") if own == backend]
        (folder / backend).mkdir()
        return launch.run(names, folder / backend, RANKS_ON_ONE_CARD[backend], backend, "cuda", stall=50, limit=110)

    def run_both(folder):
        with ThreadPoolExecutor() as pool:
            results = pool.map(functools.partial(run, folder), RANKS_ON_ONE_CARD)
            return dict(zip(RANKS_ON_ONE_CARD, results, strict=True))

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return once(tmp_path_factory, "one_card", run_both)


@pytest.mark.parametrize("scenario", launch.scenarios())
def test_ranks(scenario, failures):
    if failures[scenario]:
        pytest.fail(failures[scenario], pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_scenario", list(itertools.product(RANKS_ON_ONE_CARD, ON_ONE_CARD)), ids="-".join)
def test_ranks_on_one_card(gpu_scenario, failures_on_one_card):
    backend, name = gpu_scenario
    if failure := failures_on_one_card[backend][name]:
        pytest.fail(failure, pytrace=False)


def test_the_scenarios_for_one_card_exist():
    assert set(ON_ONE_CARD) <= set(launch.scenarios())


def test_shard_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        nnkit.distributed.shard(torch.nn.Linear(2, 2))


def test_import_loads_no_dtensor():
    code = "import sys, nnkit; print(nnkit.distributed.__all__, 'torch.distributed.tensor' in sys.modules)"
    assert run_python(code).stdout.strip() == "['shard'] False"


@pytest.fixture
def one_rank(tmp_path, device):
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", f"file://{tmp_path}/store", None, 1, 0)
    yield
    dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True])
def test_a_sharded_model_trains_on_the_kernels_in_bfloat16(sparse, one_rank, device, triton_backend):
    model, tokens = Model(sparse=sparse), batch(0).to(device)
    # Far from a tie, which rounding could break either way.
    model.stack.layers[2].sublayer.moe.gate.e_score_correction_bias[0] = -1
    reference = copy.deepcopy(model).to(device, torch.bfloat16)
    nnkit.distributed.shard(model, param_dtype=torch.bfloat16, expert_parallel=True)
    expected, logits = reference(tokens), model(tokens)
    torch.testing.assert_close(logits, expected, rtol=0.03, atol=0.03)
    upstream = torch.randn_like(logits)
    expected.backward(upstream)
    logits.backward(upstream)
    for (name, param), twin in zip(model.named_parameters(), reference.parameters(), strict=True):
        grad, wanted = whole_gradient(param), whole_gradient(twin).float()
        assert param.dtype == grad.dtype == torch.float32 and (grad - wanted).norm() <= 0.1 * wanted.norm(), name
    model.zero_grad()
    history = train(model, optimizers_for(model), [0] * 4)
    assert history[-1][0] < history[0][0] and history[-1][2][0].sum() == 4 * 4 * 2


@pytest.mark.gpu
def test_a_sharded_fp8_table_from_the_meta_device(one_rank, device, triton_backend):
    table = nnkit.distributed.shard(nnkit.Engram(8, 7, row_width=32, fp8=True, device="meta").embed)
    table.to_empty(device=device).reset_parameters()
    ids = torch.tensor([6, 0, 6], device=device)
    assert torch.equal(table(ids).float(), table.weight.to_local().float()[ids] * 2.0**-8)
    with pytest.raises(ValueError, match="rows: expected ids from 0 to 6, got 7"):
        table(ids + 1)
