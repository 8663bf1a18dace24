"""What nnkit's optimizers share: a step that updates every parameter or none, and state that loads as it was saved."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nnkit._shards import is_distributed
from nnkit._torch import disable_compile
from nnkit.optim import _saved as saved_format
from nnkit.optim import _sharded as sharded
from nnkit.optim._adamw_steps import AdamWSteps
from nnkit.optim._matrix_steps import MatrixSteps
from nnkit.optim._replicas import Replicas
from nnkit.optim._skips import Skips
from nnkit.optim._steps import LAZY_FIELDS, Entry, Steps, rule_of, take_scratch
from nnkit.optim._table_steps import TableSteps, settle_momentum
from nnkit.optim._teams import Team, joint_norm, mesh_teams, together
from nnkit.optim.clip import norm_in_float32

# Tables come last. The host waits for sparse ones, and meanwhile the device has the other rules' work.
RULES: dict[str, type[Steps]] = {"muon": MatrixSteps, "adamw": AdamWSteps, "sinkhorn": TableSteps}


class Optimizer(torch.optim.Optimizer):
    """Each group follows one of `RULES`."""

    # The order of the gradients' norm. This one tells whether they are finite, and cannot overflow.
    _norm_order: ClassVar[float] = math.inf
    # The attributes that a pickle keeps, beside torch's.
    _kept: ClassVar[tuple[str, ...]] = ("_replicas",)

    def __init__(self, params: ParamsT, defaults: dict[str, Any], group: Any = None) -> None:
        self._skips, self._replicas = Skips(), Replicas(group)
        # Kept in the groups, because tools that rebuild a state dict drop unknown top-level keys.
        super().__init__(params, defaults | {"format_version": saved_format.FORMAT_VERSION})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # torch calls this when it loads a state dict too.
        vars(self).setdefault("_skips", Skips())
        vars(self).setdefault("_replicas", Replicas(None))

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps this object has skipped, as an int64 scalar. Only reading it waits for the device."""
        return self._skips.total

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            check_group(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns the closure's result, if one is given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        try:
            self._step()
        except Exception:
            # GradScaler would leave these behind, and multiply the next call's scale by this one's.
            for name in ("grad_scale", "found_inf"):
                vars(self).pop(name, None)
            raise
        return loss

    @disable_compile
    def _step(self) -> None:
        teams = self._teams()
        # State that was made in inference mode could not be updated outside it.
        with torch.inference_mode(False), torch.no_grad():
            with together(teams):
                # Under a GradScaler, skipped steps are routine.
                self._skips.report(type(self).__name__, warn=not hasattr(self, "found_inf"))
                self._check()
                entries, prepared = self._prepare()
            if not entries:
                return
            with contextlib.ExitStack() as stack:
                for context in (context for steps in prepared for context in steps.surrounding()):
                    stack.enter_context(context)
                self._apply(teams, entries, prepared)

    def _apply(self, teams: list[Team], entries: list[Entry], prepared: list[Steps]) -> None:
        values = {param: value for steps in prepared for param, value in steps.gradients.items()}
        if isinstance(overflow := getattr(self, "found_inf", None), Tensor):
            # It travels in the norm, as other ranks' scalers may have seen none.
            values[overflow] = torch.zeros_like(overflow).masked_fill_(overflow != 0, math.inf)
        finite, factor = self._judge(joint_norm(teams, values, self._norm_order, norm_in_float32))
        self._skips.record(finite)
        # Only if the CPU steps a parameter does the host know. Otherwise the device skips the step.
        if not any(values[entry.param].is_cpu for entry in entries) or finite:
            for steps in prepared:
                steps.branch_off()
            for steps in prepared:
                steps.apply(finite, factor)
            states = {param: state for steps in prepared for param, state in steps.states.items()}
            self.state.update((entry.param, states[entry.param]) for entry in entries)
        self._finish(finite)

    def _check(self) -> None:
        for group in self.param_groups:
            check_group(group)

    def _rate(self, group: dict[str, Any]) -> float | Tensor:
        return group["lr"]

    def _judge(self, norm: Tensor) -> tuple[Tensor, Tensor | None]:
        """Whether to step, as a bool scalar, and what to multiply the gradients by."""
        return norm < math.inf, None

    def _finish(self, finite: Tensor) -> None:
        """Follows a step, taken or skipped."""

    def _teams(self) -> list[Team]:
        params = [param for group in self.param_groups for param in group["params"]]
        for param in params:
            sharded.settle_gradient(param)
        # SinkhornOptimizer's groups name no rule. Its replicas have no work to divide, and step on their own.
        return (self._replicas.find(params) if "rule" in self.param_groups[0] else []) + mesh_teams(params)

    def _prepare(self) -> tuple[list[Entry], list[Steps]]:
        """All that can fail comes here, before any parameter changes."""
        entries, by_rule, position = [], {name: list[Entry]() for name in RULES}, 0
        for group in self.param_groups:
            rate = self._rate(group)
            for param in group["params"]:
                if param.grad is not None:
                    entries.append(Entry(param, position, group, rate, _beside(param, self.state.get(param, {}))))
                    by_rule[rule_of(group)].append(entries[-1])
                position += 1
        is_new = any(entry.param.device.type == "cuda" for entry in entries if not entry.state)
        if is_new and torch.cuda.is_current_stream_capturing():
            raise ValueError("step: expected one before a CUDA graph is captured, or each replay resets the state")
        prepared = [RULES[name](own, self._replicas) for name, own in by_rule.items() if own]
        _reserve_scratch(prepared)
        return entries, prepared

    def state_dict(self) -> dict[str, Any]:
        for param, state in self.state.items():
            if "row_decay" in state and not saved_format.keeps_lazy_fields(param, self.state):
                # It costs the rows that are owed decay one rounding.
                settle_momentum(state)

        def pack_groups(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
            saved["state"] = {key: saved_format.saved_state(state) for key, state in saved["state"].items()}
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
                check_group(loaded | {"params": group["params"]})
            restored.update(saved_format.loaded_state(self.param_groups, self.state, saved, packed))
            return {**saved, "state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(restored), prepend=True),
        ):
            super().load_state_dict(state_dict)


def check_settings(group: dict[str, Any]) -> None:
    group.update(saved_format.python_numbers(group))
    RULES[rule_of(group)].check_settings(group)


def check_group(group: dict[str, Any]) -> None:
    check_settings(group)
    for position, param in enumerate(group["params"]):
        name = f"parameter {group['param_names'][position] if 'param_names' in group else position}"
        RULES[rule_of(group)].check_parameter(name, param, group)


def _beside(param: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state on the parameter's device. A model may have moved, and Lightning moves a host table's state."""
    # The lazy fields go where the step runs.
    away = [name for name, each in state.items() if each.device != param.device and name not in LAZY_FIELDS]
    if is_distributed(param) or not away:
        return state
    return state | {name: state[name].to(param.device) for name in away}


def _reserve_scratch(prepared: list[Steps]) -> None:
    """Take the most memory that any update needs, and free it. torch's allocator then has it at hand."""
    needs = [need for steps in prepared for need in steps.scratch]
    for device in {device for device, _ in needs}:
        take_scratch(device, max(size for own, size in needs if own == device))
