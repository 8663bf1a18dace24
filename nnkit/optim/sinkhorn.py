"""SinkhornOptimizer: a torch optimizer whose step is `nnkit.ops.sinkhorn_update` on every table, or on none."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nnkit import _checks as check
from nnkit.functional.sinkhorn.momentum_update import MOMENTUM_DTYPES
from nnkit.functional.sinkhorn.update import Rule, check_rule
from nnkit.optim import _saved as saved_format
from nnkit.optim import _sharded as sharded
from nnkit.optim._skips import Skips
from nnkit.optim._table_step import TableStep, settle_momentum

# On an accelerator, tensors of up to 1 MiB come from a pool of their own.
_SMALL_POOL = (2**20,) * 8


class SinkhornOptimizer(torch.optim.Optimizer):
    """Momentum whose rows and columns are balanced to equal norms, for embedding tables and output heads.

    Every parameter is a matrix with one row per token or n-gram; `nnkit.split_parameters` finds them.
    A row whose momentum is at most `tau` times the mean stays still, and the others move by an RMS of
    `gamma`·`lr`. `steps` counts the row and column normalisations and is odd. `weight_decay` is decoupled.

    With a sparse gradient, a step reads and writes only the rows that move.

    A parameter may be a DTensor that is split by rows or replicated. Then every rank of its mesh must step.

    `stochastic_rounding` keeps updates smaller than a 16-bit parameter's spacing from being lost.
    Its noise depends only on `seed`, the parameter's position and its step count, and on a shard's first row.

    A step with a gradient that is not finite changes nothing, and counts in `skipped_steps`. The next step warns of
    it, and raises FloatingPointError after 50 in a row. A step that runs out of memory changes nothing either.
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
        stochastic_rounding: bool = True,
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
            "format_version": saved_format.FORMAT_VERSION,
        }
        _check_settings(defaults)
        super().__init__(params, defaults)
        self._skips = Skips()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # torch pickles only the groups and the state, and calls this when it loads a state dict too.
        vars(self).setdefault("_skips", Skips())

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps this object has skipped, as an int64 scalar. Only reading it waits for the device."""
        return self._skips.total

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

        self._skips.report(type(self).__name__)
        for group in self.param_groups:
            _check_group(group)
        with torch.no_grad():
            tables, finite = self._prepare()
            if not tables:
                return loss
            self._skips.record(finite)
            # Only with a table on the CPU does the host know. Otherwise the device skips the step.
            if not any(table.weight.is_cpu for table in tables) or finite:
                for table in tables:
                    table.apply(finite)
                    self.state[table.param] = table.state
        return loss

    def _prepare(self) -> tuple[list[TableStep], Tensor]:
        """All that can fail comes here, before any table changes. Also returns whether every gradient is finite."""
        entries = [(group, param) for group in self.param_groups for param in group["params"]]
        params, finite = [param for _, param in entries], torch.ones((), dtype=torch.bool, device="cpu")
        for param in params:
            sharded.settle_gradient(param)
        try:
            tables = [
                TableStep(param, index, group, self.state.get(param))
                for index, (group, param) in enumerate(entries)
                if param.grad is not None
            ]
            if tables:
                finite = (
                    torch.stack([table.norms.total.to(tables[0].weight.device) for table in tables]).sum() < math.inf
                )
            _reserve_scratch(tables)
        except Exception as error:
            sharded.vote(params, finite, error)
            raise
        return tables, sharded.agree(params, finite)

    def state_dict(self) -> dict[str, Any]:
        for param, state in self.state.items():
            if not saved_format.keeps_lazy_fields(param, self.state):
                # It costs the rows that are owed decay one rounding.
                settle_momentum(state)

        def pack_groups(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            saved["param_groups"] = [saved_format.saved_group(group, saved["state"]) for group in saved["param_groups"]]

        with self.register_state_dict_post_hook(pack_groups, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of `state_dict` in its own dtypes. One that does not fit changes nothing."""
        restored: dict[Tensor, dict[str, Tensor]] = {}

        # torch casts state to each parameter's dtype, so the state goes around it. As hooks, these
        # two run after the user's pre-hooks and before the user's post-hooks.
        def withhold_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups, packed = saved_format.loaded_groups(self.param_groups, saved)
            for group, loaded in zip(self.param_groups, groups, strict=True):
                _check_group(loaded | {"params": group["params"]})
            restored.update(saved_format.loaded_state(self.param_groups, self.state, saved, packed))
            return {**saved, "state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)


def _reserve_scratch(tables: list[TableStep]) -> None:
    """Take the most memory that any table's update needs, and free it. torch's allocator then has it at hand."""
    for device in {table.weight.device for table in tables}:
        most = max(table.scratch for table in tables if table.weight.device == device)
        _ = [torch.empty(size, dtype=torch.uint8, device=device) for size in (most, *_SMALL_POOL)]


def _check_settings(group: dict[str, Any]) -> None:
    group.update(saved_format.python_numbers(group))
    check_rule(Rule.of(group))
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
