"""A model with every family in it, whose sizes two ranks cannot split evenly, and a loop that trains it."""

import contextlib
import functools
import math
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import nnkit
from nnkit.optim import _matrix_steps

VOCAB, WIDTH, STREAMS, LENGTH = 13, 16, 2, 4


def device_type():
    """The CPU ranks see no GPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@functools.cache
def mesh(replicas=None):
    ranks = dist.get_world_size()
    if replicas is None:
        return init_device_mesh(device_type(), (ranks,))
    replicas = math.gcd(replicas, ranks)
    return init_device_mesh(device_type(), (replicas, ranks // replicas), mesh_dim_names=("replicas", "shards"))


class Sparse(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.norm, self.moe = nn.RMSNorm(WIDTH), nnkit.MoE(WIDTH, 16, 3, 2, **settings)

    def forward(self, x, input_ids):
        return self.moe(self.norm(x), input_ids=input_ids)


class Model(nn.Module):
    def __init__(self, sparse=False, tied=False, init="paper", small=False):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.hash = nnkit.NgramHash(VOCAB, 11, max_ngram=2, heads=3)
        self.expand = nnkit.MHCExpand(STREAMS)
        settings = {"max_ngram": 2, "heads": 3, "row_width": 16, "streams": STREAMS, "sparse": sparse}
        start = "identity" if init == "identity" else "normal"
        engram = nnkit.Engram(WIDTH, self.hash.num_rows[0], conv=not small, init=start, **settings)
        sublayers = [Sparse()] if small else [Sparse(hash_vocab_size=VOCAB), Sparse()]
        blocks = [nnkit.MHCBlock(each, WIDTH, streams=STREAMS, sinkhorn_iters=2, init=init) for each in sublayers]
        self.stack = nnkit.MHCStack([engram, *blocks], recompute=2)
        self.reduce = nnkit.MHCHead(WIDTH, streams=STREAMS)
        self.lm_head = nn.Linear(WIDTH, VOCAB, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, tokens):
        kwargs = [{"rows": self.hash(tokens)[0]}] + [{"input_ids": tokens}] * (len(self.stack.layers) - 1)
        return self.lm_head(self.reduce(self.stack(self.expand(self.embed(tokens)), kwargs)))


def optimizers_for(model):
    tables, rest = nnkit.split_parameters(model)
    # With these settings, rows fall under the mask within a few steps.
    sinkhorn = nnkit.SinkhornOptimizer(tables, 0.05, momentum=0.3, tau=0.3, steps=3)
    return [sinkhorn, torch.optim.AdamW(rest, 0.01, eps=1e-4)]


def hybrid_for(model, **settings):
    # With the default eps, AdamW would lift a gradient that is only rounding noise to full size.
    return nnkit.HybridOptimizer(model, 0.01, **{"max_grad_norm": 0.5, "adamw_eps": 1e-4} | settings)


def batch(step):
    return torch.randint(VOCAB, (4, LENGTH + 1), generator=torch.Generator().manual_seed(step))


def own_share(whole, step):
    """Unequal shares of a batch. On odd steps, the last rank gets nothing."""
    ranks = dist.get_world_size()
    shares = [*whole.tensor_split(ranks - 1), whole[:0]] if step % 2 else whole.tensor_split(list(range(1, ranks)))
    return shares[dist.get_rank()]


def train(model, optimizers, steps, *, alone=False, micro_batches=1):
    """Each step's loss, gradient norm and expert loads: of all ranks together, or of one process `alone`."""
    history, device = [], next(model.parameters()).device
    for step in steps:
        total = torch.zeros((), dtype=torch.float64, device=device)
        for micro in range(micro_batches):
            tokens = batch(step + 100 * micro).to(device)
            tokens, scale = (tokens, 1) if alone else (own_share(tokens, step + micro), dist.get_world_size())
            logits = model(tokens[:, :-1]).flatten(0, 1)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            loss = nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="sum") / (4 * LENGTH)
            (loss * scale).backward()
            total += loss.detach()
        if not alone:
            dist.all_reduce(total)
        is_hybrid = isinstance(optimizers[0], nnkit.HybridOptimizer)
        norm = None if is_hybrid else nnkit.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if is_hybrid:
            norm, loads = optimizers[0].grad_norm, optimizers[0].expert_load
        else:
            loads = nnkit.balance_experts(model, 0.01)
        history.append((total, whole(norm), [load.counts for load in loads.values()]))
    return history


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor
    if tensor.device_mesh.device_type == "cpu" or tensor.ndim == 0:
        return tensor.full_tensor()
    # `full_tensor` gathers by the one collective in which gloo reads CUDA memory as the host's, and crashes.
    return summed_rows(tensor)


def summed_rows(tensor):
    """The whole of a DTensor that is split by rows or replicated, by all-reduce alone."""
    rows, groups = torch.arange(len(tensor)), []
    for dim, placement in enumerate(tensor.placements):
        if placement.is_shard(0):
            groups.append(group := tensor.device_mesh.get_group(dim))
            rows = [*rows.chunk(group.size()), *[rows[:0]] * group.size()][group.rank()]
    total = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device_type())
    total[rows.to(total.device)] = local(tensor).to(total.device)
    for group in groups:
        dist.all_reduce(total, group=group)
    return total.to(tensor.device)


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole_state(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


def whole_gradient(param):
    if not param.grad.is_sparse:
        return whole(param.grad)
    dense = param.grad.to_dense()
    if isinstance(param, DTensor):
        dist.all_reduce(dense, group=param.device_mesh.get_group(param.device_mesh.ndim - 1))
    return dense


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_same_on_all_ranks(tensor):
    own = tensor.detach().to(device_type()).contiguous().view(-1).view(torch.uint8)
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    assert all(torch.equal(part, own) for part in parts)


def assert_moved_alike(actual, expected, start):
    """On a GPU the iteration runs in 16 bits, which errs by 0.6% against float64."""
    if device_type() == "cpu":
        assert_close(actual, expected, 1e-9 if actual.dtype == torch.float64 else 1e-5)
    else:
        assert (actual - expected).norm() <= 0.02 * (expected - start).norm()


def kernels_on_a_gpu(offloaded=False):
    return nnkit.use_backend("triton" if device_type() == "cuda" and not offloaded else "auto")


@contextlib.contextmanager
def orthogonalised():
    """Yields a list that fills with the size of each batch that this rank orthogonalises."""
    sizes, iterate = [], _matrix_steps.orthogonalize_

    def counting(backend, matrices, coefficients):
        sizes.append(len(matrices))
        iterate(backend, matrices, coefficients)

    with mock.patch.object(_matrix_steps, "orthogonalize_", counting):
        yield sizes


def over_ranks(number):
    dist.all_reduce(total := torch.tensor(number, device=device_type()))
    return total.item()


@contextlib.contextmanager
def collectives():
    """Yields a list that fills with (name, bytes sent) for every collective, DTensor's own included."""
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            name = op._opname
            if "c10d" in op.namespace and name not in ("wait_tensor", "_wrap_tensor_autograd"):
                sent = args[1] if name == "alltoall_base_" else args[0]
                seen.append((name, sum(each.nbytes for each in torch.utils._pytree.tree_leaves(sent))))
            return op(*args, **(kwargs or {}))

    with Recorder():
        yield seen
