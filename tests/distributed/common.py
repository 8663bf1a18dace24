"""A model with every family in it, whose sizes two ranks cannot split evenly, and a loop that trains it."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import nnkit

VOCAB, WIDTH, STREAMS, LENGTH = 13, 16, 2, 4


@functools.cache
def mesh(replicas=None):
    ranks = dist.get_world_size()
    if replicas is None:
        return init_device_mesh("cpu", (ranks,))
    return init_device_mesh("cpu", (replicas, ranks // replicas), mesh_dim_names=("replicas", "shards"))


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
        norm = nnkit.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        loads = nnkit.balance_experts(model, 0.01)
        history.append((total, whole(norm), [load.counts for load in loads.values()]))
    return history


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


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
