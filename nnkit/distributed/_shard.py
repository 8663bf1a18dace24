"""`shard`: FSDP2, expert parallelism and row-sharded tables in one call."""

import functools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard

from nnkit import _checks as check
from nnkit._shards import from_local, is_distributed
from nnkit.distributed._experts import sharded_class
from nnkit.distributed._table import ShardedTable
from nnkit.distributed._units import is_callable, plan_units
from nnkit.modules._attention_steps import AttentionSteps
from nnkit.modules._balanced import Balanced
from nnkit.modules._engram_table import EngramTable
from nnkit.modules._roles import HoldsMixing, LikeExperts, WholeLayer
from nnkit.modules.engram import Engram
from nnkit.modules.moe import Experts

Model = TypeVar("Model", bound=nn.Module)
Modules = Iterable[nn.Module | type[nn.Module]] | nn.Module | type[nn.Module]

_POLICY_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32)
_EXPERTS = (Experts, LikeExperts)


def shard(
    model: Model,
    mesh: DeviceMesh | None = None,
    *,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    expert_parallel: bool = False,
    shard_tables: bool = True,
    units: Modules = (),
    keep_float32: Modules = (),
) -> Model:
    """Shard `model` in place with FSDP2, and return it. Build the optimizers afterwards.

    `mesh` is (shards,) or (replicas, shards), by default all ranks. Each must hold the same weights, or meta tensors.
    Passes run in `param_dtype`, and gradients are then reduced in float32 unless `reduce_dtype` says otherwise. mHC's
    parameters, the routers' biases and attention's small parameters stay float32, and an MHCStack stays fused.

    With `expert_parallel`, each rank keeps some of the experts and the tokens come to them. With `shard_tables`, it
    keeps some rows of each Engram table and serves them. Neither is ever gathered.

    Each sublayer of an MHCBlock is a unit, which FSDP gathers while it runs. So is each layer of a patched transformers
    model, or with mHC each sublayer. `units` names more, as modules or classes. `keep_float32` names units that
    `param_dtype` leaves alone. Only a unit's first argument is cast.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    if not is_callable(model):
        raise TypeError(f"model: expected a module with a forward, got a {type(model).__name__}")
    check.choice("param_dtype", param_dtype, _POLICY_DTYPES)
    check.choice("reduce_dtype", reduce_dtype, _POLICY_DTYPES)
    check.flag("expert_parallel", expert_parallel)
    check.flag("shard_tables", shard_tables)
    _check_modules(model, shard_tables)
    named, kept = _chosen("units", units, model), _chosen("keep_float32", keep_float32, model)
    owners = _owners(model, expert_parallel, shard_tables)
    whole = {param for owner in owners for param in owner.parameters()}
    unconverted = {inner for module in kept for inner in module.modules()}
    # As an MHCStack does, a patched layer gathers mHC's parameters itself, so they stay float32 and fused.
    for layer in model.modules():
        if isinstance(layer, HoldsMixing) and layer not in named:
            kept.append(layer)
            for sublayer in map(layer.get_submodule, layer._sublayer_names):
                (kept if sublayer in unconverted else named).append(sublayer)
        elif isinstance(layer, WholeLayer):
            (kept if layer in unconverted else named).append(layer)
    # Attention gathers its own sinks, biases and norms. Each of its projections is a unit.
    for layer in model.modules():
        if isinstance(layer, AttentionSteps):
            kept.append(layer)
            for projection in layer._projections():
                (kept if projection in unconverted else named).append(projection)
    plan = plan_units(model, [each for each in named if each not in owners], kept, whole)
    mesh = _checked_mesh(mesh)

    parts = _split_rows(owners, mesh)
    for owner in owners:
        kind = owner.__class__
        owner.__class__ = sharded_class(kind) if isinstance(owner, _EXPERTS) else ShardedTable
        owner.param_dtype = None if owner in unconverted else param_dtype
    for modules, wide in plan:
        dtypes = (None, None) if wide else (param_dtype, reduce_dtype or (param_dtype and torch.float32))
        # FSDP would cast every input, routing weights and mixing coefficients too.
        policy = MixedPrecisionPolicy(*dtypes, cast_forward_inputs=False)
        fully_shard(modules if len(modules) > 1 else modules[0], mesh=mesh, mp_policy=policy, ignored_params=parts)
        for module in modules:
            # Engram takes streams of any dtype, and they keep theirs.
            if param_dtype is not None and not wide and not isinstance(module, Engram):
                module.register_forward_pre_hook(functools.partial(_cast_first, param_dtype), with_kwargs=True)
    for module in model.modules():
        if isinstance(module, Balanced):
            module._move_counts()
    return model


def _checked_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        if not dist.is_initialized():
            raise ValueError("mesh: expected a DeviceMesh, or torch.distributed.init_process_group to have been called")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        device_type = "cpu" if accelerator is None or dist.get_backend() == "gloo" else accelerator.type
        return init_device_mesh(device_type, (dist.get_world_size(),))
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh: expected a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim > 2 or (mesh.ndim == 2 and mesh.mesh_dim_names is None):
        raise ValueError(f"mesh: expected (shards,), or (replicas, shards) with mesh_dim_names, got {mesh}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"mesh: expected one that holds rank {dist.get_rank()}, got {mesh}")
    return mesh


def _check_modules(model: nn.Module, shard_tables: bool) -> None:
    for path, module in model.named_modules(prefix="model"):
        wrapped = isinstance(module, (FSDPModule, nn.parallel.DistributedDataParallel))
        if wrapped or any(map(is_distributed, module.parameters(recurse=False))):
            raise ValueError(f"{path}: expected a module that is not distributed yet, got {type(module).__name__}")
        if isinstance(module, EngramTable) and module.on_host:
            raise ValueError(f"{path}: expected storage='device', as a host table cannot be sharded, got 'host'")
        if shard_tables and isinstance(module, EngramTable):
            continue
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse and module.weight.requires_grad:
            remedy = "shard_tables=True or sparse=False" if isinstance(module, EngramTable) else "sparse=False"
            raise ValueError(f"{path}: expected {remedy}, as FSDP reduces only dense gradients, got sparse=True")


def _chosen(name: str, choices: Modules, model: nn.Module) -> list[nn.Module]:
    if isinstance(choices, (type, nn.Module)) and not isinstance(choices, nn.ModuleList):
        choices = [choices]
    if not isinstance(choices, Iterable) or isinstance(choices, str):
        raise TypeError(f"{name}: expected modules or their classes, got {type(choices).__name__}")
    chosen, modules = [], list(model.modules())
    for choice in choices:
        kind = choice.__name__ if isinstance(choice, type) else type(choice).__name__
        found = [each for each in modules if (isinstance(each, choice) if isinstance(choice, type) else each is choice)]
        if not found:
            raise ValueError(f"{name}: expected modules of the model or their classes, got {kind}")
        if not all(map(is_callable, found)):
            raise TypeError(f"{name}: expected modules with a forward, got {kind}")
        chosen += found
    return chosen


def _owners(model: nn.Module, expert_parallel: bool, shard_tables: bool) -> list[Any]:
    """The modules that keep their own shards, outside FSDP."""
    kinds = _EXPERTS * expert_parallel + (EngramTable,) * shard_tables
    owners = [module for module in model.modules() if isinstance(module, kinds)]
    if expert_parallel and not any(isinstance(owner, _EXPERTS) for owner in owners):
        raise ValueError(
            f"expert_parallel: expected a model with nnkit.Experts, got a {type(model).__name__} without. "
            "Patch a transformers model first"
        )
    owned = {param for owner in owners for param in owner.parameters()}
    for path, module in model.named_modules(prefix="model"):
        if isinstance(module, Experts) and expert_parallel and type(module) is not Experts:
            raise TypeError(f"{path}: expected Experts itself for expert_parallel, got {type(module).__name__}")
        if isinstance(module, _EXPERTS) and expert_parallel and "forward" in vars(module):
            raise ValueError(f"{path}: expected its class's forward for expert_parallel, got one set on the module")
        if not isinstance(module, kinds) and not owned.isdisjoint(module.parameters(recurse=False)):
            raise ValueError(f"{path}: expected parameters of its own, got one that is tied to a table or to experts")
    return owners


def _split_rows(owners: list[nn.Module], mesh: DeviceMesh) -> set[nn.Parameter]:
    """Replace the owners' tensors by DTensors, and return the new parameters. Only its own part reaches a device."""
    placements, last = [Replicate()] * (mesh.ndim - 1) + [Shard(0)], mesh.ndim - 1
    # By id, so that each whole tensor is freed as its part takes its place.
    parts: dict[int, Tensor] = {}
    slots = [
        (owner, name, id(tensor))
        for owner in owners
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
    ]
    for owner, name, key in slots:
        if key not in parts:
            whole = getattr(owner, name)
            share = -(-len(whole) // mesh.size(last))
            local = whole.detach()[share * mesh.get_local_rank(last) :][:share]
            local = local.to("meta" if whole.is_meta else mesh.device_type, copy=True).contiguous()
            part = from_local(local, mesh, placements, whole.shape)
            parts[key] = nn.Parameter(part, whole.requires_grad) if isinstance(whole, nn.Parameter) else part
        setattr(owner, name, parts[key])
    return {part for part in parts.values() if isinstance(part, nn.Parameter)}


def _cast_first(dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def cast(value: Any) -> Any:
        return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    if args or not kwargs:
        return (*map(cast, args[:1]), *args[1:]), kwargs
    first = next(iter(kwargs))
    return args, kwargs | {first: cast(kwargs[first])}
