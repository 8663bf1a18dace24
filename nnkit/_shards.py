"""Parameters that may be DTensors. torch's package for those is slow to import, so it loads once one is met."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """The memory that this rank holds, outside autograd."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def split_dims(tensor: Any) -> tuple[int, ...]:
    """The dimensions of a DTensor's mesh along which ranks hold different parts."""
    return tuple(dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate())


def shard_number(tensor: Any) -> int:
    """Equal on the ranks that hold the same part, and on no others."""
    shard = 0
    for dim in split_dims(tensor) if is_distributed(tensor) else ():
        shard = shard * tensor.device_mesh.size(dim) + tensor.device_mesh.get_local_rank(dim)
    return shard


def first_row(tensor: Any) -> int:
    """Where this rank's rows begin. DTensor deals them out as `torch.chunk` does, so late ranks may get none."""
    start, count = 0, tensor.shape[0]
    for dim in split_dims(tensor) if is_distributed(tensor) else ():
        share = -(-count // tensor.device_mesh.size(dim))
        skipped = min(share * tensor.device_mesh.get_local_rank(dim), count)
        start, count = start + skipped, min(share, count - skipped)
    return start


def from_local(local: Tensor, mesh: Any, placements: Any, shape: torch.Size) -> Tensor:
    """The DTensor of this shape of which `local` is this rank's part, on the same device."""
    from torch.distributed.tensor import DTensor

    if local.device.type not in (mesh.device_type, "meta"):
        # torch would move an offloaded shard to the mesh's device.
        offloaded = torch.empty_like(from_local(local.to("meta"), mesh, placements, shape), device=local.device)
        local_part(offloaded).copy_(local)
        return offloaded
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def rows_like(local: Tensor, tensor: Any) -> Tensor:
    """`local`, which has an entry for each of this rank's rows or values of `tensor`, laid out as that is."""
    if not is_distributed(tensor):
        return local
    return from_local(local, tensor.device_mesh, tensor.placements, tensor.shape[: local.ndim])


def laid_out_like(whole: Tensor, tensor: Any) -> Tensor:
    """A value that every rank has, split as `tensor` is. Nothing is sent."""
    if not is_distributed(tensor):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)


def device_types(group: Any) -> list[str]:
    """Those for which a process group has a backend."""
    return [pair.partition(":")[0] for pair in torch.distributed.get_backend_config(group).split(",")]


def readable(tensor: Tensor, group: Any) -> Tensor:
    """The tensor, or a copy where a process group can read it. NCCL cannot read an offloaded shard."""
    known = device_types(group)
    return tensor if tensor.device.type in known else tensor.to(known[0])


def sum_in(values: Tensor, groups: Iterable[Any]) -> Tensor:
    """The sum over these process groups in turn. `values` may be overwritten."""
    total = values
    for group in groups:
        torch.distributed.all_reduce(total := readable(total, group), group=group)
    return total.to(values.device)


def sum_over(values: Tensor, mesh: Any, dims: Any = None) -> Tensor:
    """`sum_in` these dimensions of a mesh, by default all."""
    return sum_in(values, map(mesh.get_group, range(mesh.ndim) if dims is None else dims))


def share_first(tensor: Tensor, mesh: Any) -> None:
    """Give every rank of a mesh the values that its first rank has."""
    sent = tensor.to(mesh.device_type).contiguous()
    for dim in range(mesh.ndim):
        torch.distributed.broadcast(sent, group=mesh.get_group(dim), group_src=0)
    tensor.copy_(sent)


def normal_(tensor: Any, std: float) -> None:
    """`nn.init.normal_`. That gives all shards the same values on a CPU, where DTensor has no generator of its own."""
    if not (is_distributed(tensor) and tensor.is_cpu):
        nn.init.normal_(tensor, std=std)
        return
    generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")) + shard_number(tensor))
    nn.init.normal_(local_part(tensor), std=std, generator=generator)
