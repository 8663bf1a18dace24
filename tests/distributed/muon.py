"""Muon on shards and replicas, against one process that gets the same gradients."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import nnkit
from nnkit import Muon
from nnkit._shards import from_local
from nnkit.optim import _matrix_steps
from nnkit.optim._matrix_layout import on_owners
from nnkit.optim._replicas import shared_out
from nnkit.optim._teams import Team, joint_norm, together
from nnkit.optim.clip import norm_in_float32
from tests.distributed.common import (
    assert_close,
    assert_moved_alike,
    assert_same_on_all_ranks,
    collectives,
    device_type,
    kernels_on_a_gpu,
    local,
    mesh,
    orthogonalised,
    over_ranks,
    summed_rows,
    whole,
)
from tests.distributed.launch import cases
from tests.distributed.optimizer import LAYOUTS, spread

# Each parameter's shape, its `split_rows`, and how many matrices that makes.
AWKWARD = [
    ((1, 8), None, 1),
    ((3, 8), None, 1),
    *[((18, 8), None, 1)] * 3,
    ((18, 8), 6, 3),
    ((18, 8), 3, 6),
    ((17, 8), [2, 2, 7, 6], 4),
    ((1, 6, 8), None, 1),
    ((3, 6, 8), 3, 6),
    ((5, 2, 9, 8), [3, 6], 20),
]
# Fewer shapes, as each may compile kernels.
ON_A_GPU = [((1, 64), None, 1), ((32, 64), None, 1), ((96, 64), 32, 3), ((1, 32, 64), None, 1), ((3, 64, 64), 32, 6)]


def lay_out(tensor, layout, strided=False):
    if layout in LAYOUTS or layout == "offloaded":
        tensor = spread(tensor, LAYOUTS.get(layout))
    if strided and isinstance(tensor, DTensor):
        own = local(tensor).mT.contiguous().mT
        return DTensor.from_local(
            own, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
        )
    return tensor.cpu() if layout == "offloaded" else tensor.mT.contiguous().mT if strided else tensor.clone()


class Pair:
    """The same parameters and gradients for one process, and for the ranks."""

    def __init__(self, layout, listed=None, dtype=None, strided=False):
        on_cpu = device_type() == "cpu"
        self.layout, self.strided, self.listed = layout, strided, listed or (AWKWARD if on_cpu else ON_A_GPU)
        dtype, device = dtype or (torch.float64 if on_cpu else torch.float32), device_type()
        self.starts = [
            torch.randn(shape).to("cpu" if layout == "offloaded" else device, dtype) for shape, *_ in self.listed
        ]
        self.plain = [nn.Parameter(start.clone()) for start in self.starts]
        self.params = [nn.Parameter(lay_out(start, layout, strided)) for start in self.starts]
        self.wrapper = DistributedDataParallel(nn.ParameterList(self.params)) if layout == "ddp" else None
        self.reference = Muon(self.groups(self.plain), 0.1)
        self.optimizer = Muon(self.groups(self.params), 0.1, group=dist.group.WORLD if layout == "group" else None)

    def groups(self, params):
        return [
            {"params": [each], "split_rows": split} for each, (_, split, _) in zip(params, self.listed, strict=True)
        ]

    def draw_gradients(self):
        for plain, param in zip(self.plain, self.params, strict=True):
            plain.grad = torch.randn(plain.shape).to(plain)
            param.grad = lay_out(plain.grad, self.layout, self.strided)

    def step(self):
        """Returns the sizes of this rank's batches."""
        self.draw_gradients()
        with kernels_on_a_gpu(self.layout == "offloaded"):
            self.reference.step()
            with orthogonalised() as sizes:
                self.optimizer.step()
        return sizes

    def assert_steps_alike(self, steps=2):
        for _ in range(steps):
            sizes = self.step()
            assert over_ranks(sum(sizes)) == sum(count for *_, count in self.listed)
        self.assert_alike()
        return sizes

    def assert_alike(self):
        for param, plain, start in zip(self.params, self.plain, self.starts, strict=True):
            assert_moved_alike(whole(param), plain, start)
            assert_same_on_all_ranks(whole(param))
            buffer = self.optimizer.state[param]["momentum_buffer"]
            assert (local(buffer).shape, local(buffer).device) == (local(param).shape, local(param).device)
            assert_close(whole(buffer), self.reference.state[plain]["momentum_buffer"], 1e-6)


@cases("rows", "replicated", "replicas_of_rows", "offloaded", "group", "ddp")
def scenario_muon_matches_one_process(folder, case):
    Pair(case).assert_steps_alike()


@cases("rows", "replicas_of_rows", "group")
def scenario_muon_takes_any_strides_in_many_batches(folder, case):
    for most in (1, 20_000):
        with mock.patch.object(_matrix_steps, "_MOST_ON_A_CPU", most):
            sizes = Pair(case, strided=most > 1).assert_steps_alike(1)
        assert most > 1 or max(sizes, default=1) == 1


def scenario_experts_may_be_split_twice(folder):
    Pair("rows_twice", [((5, 6, 8), 3, 10)]).assert_steps_alike(1)
    with pytest.raises(ValueError, match="expected a matrix that one mesh dimension splits"):
        Pair("rows_twice")
    with pytest.raises(ValueError, match="expected a DTensor that is split by rows or replicated"):
        Muon([nn.Parameter(spread(torch.ones(4, 4), [Shard(1)]))], 0.1)


def scenario_muons_kernels_take_shards(folder):
    pair = Pair("rows", [((1, 16), None, 1), ((9, 16), 3, 3), ((1, 3, 16), None, 1)], torch.float32)
    with mock.patch(f"{__name__}.kernels_on_a_gpu", lambda _: nnkit.use_backend("triton")):
        for group in pair.optimizer.param_groups + pair.reference.param_groups:
            group["coefficients"] = [(2.0, -1.5, 0.5)]
        pair.assert_steps_alike(1)


@cases("rows", "replicas_of_rows", "ddp")
def scenario_rounding_noise_does_not_depend_on_the_ranks(folder, case):
    # float16 on a GPU would only compile more kernels.
    for dtype in (torch.bfloat16, torch.float16)[: 1 + (device_type() == "cpu")]:
        pair = Pair(case, dtype=dtype)
        pair.step()
        actual, expected = (torch.cat([whole(p).flatten() for p in each]) for each in (pair.params, pair.plain))
        # A product's last bit may depend on its batch. With other noise, a third of the values would differ.
        assert (actual != expected).float().mean() < (0.002 if device_type() == "cpu" else 0.05)
        assert_same_on_all_ranks(actual)


def sent_in_a_step(pair):
    pair.step()
    pair.draw_gradients()
    with collectives() as seen:
        pair.optimizer.step()
    pair.reference.step()
    pair.assert_alike()
    return seen


def scenario_whole_experts_and_heads_are_not_exchanged(folder):
    ranks = dist.get_world_size()
    pair = Pair("rows", [((ranks + 1, 6, 8), 3, None), ((1, 6, 8), None, None), ((8 * ranks, 8), 4, None)])
    # The vote, and the ranks' norms.
    assert sent_in_a_step(pair) == [("allreduce_", 4 * (3 + 3)), ("allreduce_", 8 * ranks)]


def scenario_cut_matrices_of_one_shape_travel_together(folder):
    ranks = dist.get_world_size()
    pair = Pair("rows", [((2 * ranks, 8), None, 1)] * ranks)
    assert sent_in_a_step(pair)[2:] == [("alltoall_base_", pair.plain[0].nbytes)] * 2
    assert pair.step() == [1]


def scenario_replicas_divide_the_work_evenly(folder):
    ranks = dist.get_world_size()
    pair = Pair("ddp", [((4, 8), None, 1)] * (2 * ranks))
    assert sent_in_a_step(pair)[2:] == [("broadcast_", 2 * pair.plain[0].nbytes)] * ranks
    assert pair.step() == [2]


def scenario_a_group_of_one_steps_alone(folder):
    pair = Pair("ddp")
    pair.optimizer = Muon(pair.groups(pair.params), 0.1, group=dist.new_subgroups(1)[0])
    assert sent_in_a_step(pair) == []


def scenario_an_optimizer_outside_the_wrapper_steps_alone(folder):
    wrapped, outside = Pair("ddp"), Pair("plain")
    if dist.get_rank() == 0:
        outside.draw_gradients()
        with collectives() as seen:
            outside.optimizer.step()
        assert not seen
    torch.manual_seed(1)
    wrapped.assert_steps_alike(1)


@cases("another_model", "the_same_model")
def scenario_ranks_may_free_an_old_wrapper_at_different_times(folder, case):
    pair = Pair("plain", AWKWARD[:4])
    old = [DistributedDataParallel(nn.ParameterList(pair.params) if "same" in case else nn.Linear(2, 2)) for _ in "ab"]
    pair.wrapper = DistributedDataParallel(nn.ParameterList(pair.params))
    for _ in range(2):
        if dist.get_rank() == 0:
            old.pop()
            gc.collect(0)
        pair.assert_steps_alike(1)


@cases("one", "many", "by_hand")
def scenario_partitioned_state_matches_one_process(folder, case):
    """With one parameter, the other ranks' optimizers have none."""
    # It warns of TorchScript, in every process that collects the tests.
    from torch.distributed.optim import ZeroRedundancyOptimizer

    pair = Pair("ddp", [((4, 8), None, 1)] * (1 if case == "one" else 9))
    if case == "by_hand":
        pair.optimizer = Muon(pair.params[dist.get_rank() :: dist.get_world_size()], 0.1)
    else:
        pair.optimizer = ZeroRedundancyOptimizer(pair.params, Muon, lr=0.1)
    for _ in range(2):
        assert over_ranks(sum(pair.step())) == len(pair.params)
    own = slice(dist.get_rank(), None, dist.get_world_size()) if case == "by_hand" else slice(None)
    assert_close(pair.params[own], pair.plain[own])


def scenario_replicas_without_a_cpu_backend_do_not_vote(folder):
    """A vote would wait for the device. The others wait at the norm instead, so the rank that failed can try again."""
    pair = Pair("ddp", [((4, 8), None, 1)])
    with mock.patch("nnkit.optim._teams.device_types", return_value=["cuda"]):
        assert [name for name, _ in sent_in_a_step(pair)] == ["allreduce_", "broadcast_"]
        if dist.get_rank() == 1:
            fault = mock.patch("nnkit.optim._base._reserve_scratch", side_effect=torch.OutOfMemoryError)
            with fault, pytest.raises(torch.OutOfMemoryError):
                pair.optimizer.step()
        pair.assert_steps_alike(1)
        # Shards may differ in which gradients they have.
        assert sent_in_a_step(Pair("rows", AWKWARD[:1]))[0] == ("allreduce_", 4 * (3 + 1))


def scenario_an_offloaded_shards_state_stays_on_the_host(folder):
    # torch moves a shard to its mesh's device, which here would fail.
    elsewhere = mesh()
    with mock.patch.object(DeviceMesh, "device_type", "cuda"):
        shape = torch.Size([2 * elsewhere.size(), 3])
        state = from_local(own := torch.randn(2, 3), elsewhere, [Shard(0)], shape)
    assert state.is_cpu and state.shape == shape and torch.equal(local(state), own)


def scenario_rows_can_be_gathered_by_a_sum(folder):
    """As the scenarios on a GPU must."""
    for placements in (*LAYOUTS.values(), [Shard(0), Replicate()]):
        for rows in (1, 7):
            assert torch.equal(summed_rows(spread(values := torch.randn(rows, 2), placements)), values)


@contextlib.contextmanager
def no_host_wait():
    # gloo carries CUDA tensors through the host.
    is_checked = dist.get_backend() == "nccl"
    if is_checked:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if is_checked:
            torch.cuda.set_sync_debug_mode("default")


def scenario_the_collectives_work_on_any_group(folder):
    """A step on one rank has no use for them, so this is how NCCL gets to run them on one card."""
    ranks, rank, group = dist.get_world_size(), dist.get_rank(), mesh().get_group()
    matrices = torch.randn(3, 2 * ranks, 8).to(device_type(), torch.bfloat16)
    param = nn.Parameter(matrices.clone())
    param.grad, team = matrices, Team([group], [param], {})

    def flip(batch):
        batch.copy_(batch.flip(1))

    # The first round starts the communicator.
    for guard in (contextlib.nullcontext, no_host_wait):
        rows, batch = matrices[:, 2 * rank : 2 * rank + 2].flatten(0, 1).clone(), matrices.clone()
        with guard():
            on_owners(flip, rows, [(2,) * ranks] * 3, mesh(), 0)
            shared_out(flip, (group,), batch)
            with together([team]):
                norm = joint_norm([team], {param: param.grad}, 2.0, norm_in_float32)
        assert torch.equal(rows.view(3, 2, 8), matrices.flip(1)[:, 2 * rank : 2 * rank + 2])
        assert torch.equal(batch, matrices.flip(1))
        assert_close(norm, matrices.float().norm(), 1e-5)

    # What is offloaded goes by way of the device.
    rows, batch = matrices[:, 2 * rank : 2 * rank + 2].cpu().flatten(0, 1).clone(), matrices.cpu().clone()
    on_owners(flip, rows, [(2,) * ranks] * 3, mesh(), 0)
    shared_out(flip, (group,), batch)
    assert torch.equal(batch, matrices.flip(1).cpu())
    assert torch.equal(rows.view(3, 2, 8), batch[:, 2 * rank : 2 * rank + 2])

    shard = nn.Parameter(spread(matrices))
    shard.grad = torch.zeros_like(shard)
    with together([Team([group], [shard], {})]):
        pass
    with pytest.raises(KeyError), together([Team([group], [shard], {})]):
        raise KeyError
