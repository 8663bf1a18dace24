"""SinkhornOptimizer: a torch optimizer over `nnkit.ops.sinkhorn_update`."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nnkit import ops
from nnkit.functional import _checks as check
from nnkit.functional.sinkhorn import (
    MOMENTUM_DTYPES,
    check_gradient_values,
    check_update_settings,
    check_update_tensors,
)
from nnkit.modules._shards import first_row, is_distributed, local_part, rows_like
from nnkit.ops.sinkhorn import select_update, shard_update
from nnkit.ops.sinkhorn_sparse import LazyMomentum, select_sparse_update, sparse_update
from nnkit.ops.sparse_rows import check_sparse_rows, check_sparse_values, has_sparse_rows
from nnkit.optim import _sharded as sharded

# Version 1 had no lazy decay, and is otherwise the same.
_FORMAT_VERSION, _READABLE_VERSIONS = 2, (1, 2)
_LAZY_FIELDS = ("row_decay", "row_norm")
_UPDATE_SETTINGS = ("lr", "momentum", "nesterov", "steps", "tau", "gamma", "eps", "weight_decay")
# Odd and far apart, so that no two seeds, parameters, shards or steps of a real run share their noise.
_SEED_STRIDE, _PARAMETER_STRIDE, _SHARD_STRIDE = 0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9


class SinkhornOptimizer(torch.optim.Optimizer):
    """Momentum whose rows and columns are balanced to equal norms, for embedding tables and output heads.

    Every parameter is a matrix with one row per token or n-gram; `nnkit.split_parameters` finds them.
    A row whose momentum is at most `tau` times the mean stays still, and the others move by an RMS of
    `gamma`·`lr`. `steps` counts the row and column normalisations and is odd. `weight_decay` is decoupled.

    With a sparse gradient, a step reads and writes only the rows that move.

    A parameter may be a DTensor that is split by rows or replicated. Then every rank of its mesh must step.

    `stochastic_rounding` keeps updates smaller than a bfloat16 parameter's spacing from being lost.
    Its noise depends only on `seed`, the parameter's position and its step count, and on a shard's first row.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        steps: int = 11,
        tau: float = 1e-3,
        gamma: float = 0.18,
        eps: float = 1e-20,
        weight_decay: float = 0.0,
        momentum_dtype: torch.dtype = torch.float32,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "steps": steps,
            "tau": tau,
            "gamma": gamma,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum_dtype": momentum_dtype,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
            # Kept in the groups, because tools that rebuild a state dict drop unknown top-level keys.
            "format_version": _FORMAT_VERSION,
        }
        _check_settings(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns the closure's result, if one is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        # Everything is checked first, so that a refusal leaves no parameter updated.
        for group in self.param_groups:
            _check_group(group)
        updates = [(index, *entry) for index, entry in enumerate(_entries(self.param_groups))]
        updates = [(index, group, param) for index, group, param in updates if param.grad is not None]
        for _, _, param in updates:
            sharded.settle_gradient(param)
        with sharded.refusing_together([param for _, param in _entries(self.param_groups)]):
            for _, group, param in updates:
                self._check_update(group, param)
        with torch.no_grad():
            for index, group, param in updates:
                self._update(index, group, param)
        return loss

    def _check_update(self, group: dict[str, Any], param: Any) -> None:
        weight = local_part(param)
        if state := self.state.get(param):
            buffer = local_part(state["momentum_buffer"])
            check_update_tensors(weight, weight, buffer, None)
        else:
            buffer = weight.new_empty(0, dtype=group["momentum_dtype"])
        (select_sparse_update if has_sparse_rows(param.grad) else select_update)(weight, buffer)
        if is_distributed(param):
            sharded.check_gradient(param)
        elif has_sparse_rows(param.grad):
            check_sparse_rows(param.grad)
            check_sparse_values(param.grad)
        else:
            check_gradient_values(param.grad._values() if param.grad.is_sparse else param.grad)

    def _update(self, index: int, group: dict[str, Any], param: Any) -> None:
        weight, grad, shard = local_part(param), sharded.local_gradient(param), sharded.row_shard(param)
        is_new = not self.state.get(param)
        state = self.state.get(param) or {
            "momentum_buffer": rows_like(weight.new_zeros(weight.shape, dtype=group["momentum_dtype"]), param),
            # On the device, so that a replayed CUDA graph draws fresh rounding noise.
            "step": torch.zeros((), device=param.device, dtype=torch.int64),
        }
        rounding_seed = None
        if group["stochastic_rounding"] and param.dtype == torch.bfloat16:
            stream = group["seed"] * _SEED_STRIDE + index * _PARAMETER_STRIDE + first_row(param) * _SHARD_STRIDE
            rounding_seed = state["step"] + stream % 2**62
        settings: dict[str, Any] = {name: group[name] for name in _UPDATE_SETTINGS} | {"rounding_seed": rounding_seed}
        if has_sparse_rows(grad):
            sparse_update(weight, grad, _lazy_momentum(state, param, is_new), **settings, shard=shard)
        else:
            buffer = _whole_momentum(state)
            # Coalescing sums repeated elements in a fixed order.
            grad = grad.coalesce().to_dense() if grad.is_sparse else grad
            if shard is None:
                ops.sinkhorn_update(weight, grad, buffer, **settings)
            else:
                # torch.distributed.checkpoint makes the state by such a step. Its rows need no table of scratch.
                rows = 0 if is_new and not group["lr"] and not grad.any() else len(weight)
                shard_update(weight[:rows], grad[:rows], buffer[:rows], **settings, shard=shard)
        # An optimizer that an earlier release pickled whole still bears that release's version.
        group["format_version"] = _FORMAT_VERSION
        state["step"] += 1
        self.state[param] = state

    def state_dict(self) -> dict[str, Any]:
        # torch.distributed.checkpoint loads only the fields of a dense step, so those must stand on their own.
        for param, state in self.state.items():
            if "row_decay" in state and is_distributed(param):
                # That is how shards are saved, so they must lose nothing there. It costs masked rows one rounding.
                _whole_momentum(state)
            elif "row_decay" in state:
                _lazy_momentum(state, param, is_zero=False).shift_decay()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of `state_dict` in its own dtypes. One that does not fit changes nothing."""
        restored: dict[Tensor, dict[str, Tensor]] = {}

        # torch casts state to each parameter's dtype, so the state goes around it. As hooks, these
        # two run after the user's pre-hooks and before the user's post-hooks.
        def withhold_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            restored.update(_restored_state(self.param_groups, self.state, saved))
            groups = [group | {"format_version": _FORMAT_VERSION} for group in saved["param_groups"]]
            return {**saved, "state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)


def _entries(groups: Iterable[dict[str, Any]]) -> list[tuple[dict[str, Any], Any]]:
    return [(group, param) for group in groups for param in group["params"]]


def _whole_momentum(state: dict[str, Tensor]) -> Tensor:
    """This rank's part of the buffer, with the decay that it was owed. The state loses its lazy fields."""
    buffer = local_part(state["momentum_buffer"])
    if "row_decay" in state:
        buffer.mul_(local_part(state.pop("row_decay")).unsqueeze(1))
        del state["row_norm"]
    return buffer


def _lazy_momentum(state: dict[str, Tensor], param: Tensor, is_zero: bool) -> LazyMomentum:
    """This rank's part of the state, which gains the fields that it lacks."""
    buffer = local_part(state["momentum_buffer"])
    if "row_decay" not in state:
        _, *fields = LazyMomentum.of(buffer, param, is_zero)
        state["row_decay"], state["row_norm"] = (rows_like(field, param) for field in fields)
    return LazyMomentum(buffer, local_part(state["row_decay"]), local_part(state["row_norm"]))


def _check_settings(group: dict[str, Any]) -> None:
    check_update_settings(*(group[name] for name in _UPDATE_SETTINGS))
    check.choice("momentum_dtype", group["momentum_dtype"], MOMENTUM_DTYPES)
    check.flag("stochastic_rounding", group["stochastic_rounding"])
    check.integer("seed", group["seed"], low=0)


def _check_group(group: dict[str, Any]) -> None:
    _check_settings(group)
    for position, param in enumerate(group["params"]):
        name = f"parameter {group['param_names'][position] if 'param_names' in group else position}"
        if param.ndim != 2:
            raise ValueError(
                f"{name}: expected a matrix [rows, width], got shape {list(param.shape)}. "
                "nnkit.split_parameters(model) separates the tables from what another optimizer should train"
            )
        check.tensor(name, param, (..., "width"))
        sharded.check_layout(name, param)
        if group["stochastic_rounding"] and param.dtype == torch.float16:
            raise TypeError(f"{name}: expected bfloat16 or float32 with stochastic_rounding, got torch.float16")


def _restored_state(
    groups: list[dict[str, Any]], current: dict[Tensor, Any], saved: dict[str, Any]
) -> dict[Tensor, dict[str, Tensor]]:
    """Check a state dict against the optimizer's groups, and copy its state to the parameters' devices."""
    versions = {group.get("format_version") for group in saved.get("param_groups", [{}])}
    if not versions or not versions <= set(_READABLE_VERSIONS):
        found = "none, so another optimizer saved it" if None in versions else ", ".join(map(str, versions))
        raise ValueError(f"state_dict: expected a format version up to {_FORMAT_VERSION}, got {found}")
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
    if sizes != saved_sizes:
        raise ValueError(f"state_dict: expected groups of {sizes} parameters, got {saved_sizes}")
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        _check_group({**saved_group, "params": group["params"]})

    restored = {}
    for (_, param), (_, key) in zip(_entries(groups), _entries(saved["param_groups"]), strict=True):
        if state := saved["state"].get(key):
            name = f"state_dict, parameter {key}"
            check.tensor(f"{name}, momentum_buffer", state.get("momentum_buffer"), param.shape, dtypes=MOMENTUM_DTYPES)
            check.tensor(f"{name}, step", state.get("step"), (), dtypes=(torch.int64,))
            lazy = _LAZY_FIELDS if state.keys() & _LAZY_FIELDS else ()
            for field in lazy:
                check.tensor(f"{name}, {field}", state.get(field), param.shape[:1], dtypes=check.WIDE_FLOATS)
            # torch.distributed.checkpoint fills a shard's own buffer, which a copy would double.
            buffer = state["momentum_buffer"]
            if not is_distributed(param) or buffer is not current.get(param, {}).get("momentum_buffer"):
                buffer = sharded.copy_for(param, buffer, name)
            restored[param] = {"momentum_buffer": buffer, "step": state["step"].to(param.device, copy=True)}
            restored[param] |= {field: sharded.copy_for(param, state[field], name) for field in lazy}
    return restored
