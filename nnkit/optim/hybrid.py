"""HybridOptimizer: one torch optimizer for a whole model, which also clips and balances."""

import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._torch import TakesLossScale, foreach_copy_
from nnkit.functional.sinkhorn.update import check_rate
from nnkit.modules._balanced import Balanced
from nnkit.modules.balance import ExpertLoad, balance_trained
from nnkit.optim._base import Optimizer
from nnkit.optim._group import Group
from nnkit.optim._layers import plain_name
from nnkit.optim._printout import describe
from nnkit.optim._recipe import ADAMW_BETAS, ADAMW_EPS, Recipe
from nnkit.optim._steps import Entry

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class HybridOptimizer(TakesLossScale, Optimizer):
    """DeepSeek-V4.1's recipe: Muon for matrices, the Sinkhorn update for tables, and AdamW for the rest.

    `print(optimizer)` shows which parameter has which rule. `overrides` changes that. Its keys are patterns of names,
    parameters, modules, their classes, or a rule, for all that have it so far. A value is "muon", "sinkhorn", "adamw",
    a dict of settings, or None to leave the parameters to another optimizer. Later entries win.

    `step` clips the gradients' joint norm to `max_grad_norm`, unless that is None, and may scale some in place. It
    moves the bias of each router that is not frozen by `balance_rate`. If a gradient is not finite, it changes nothing
    and counts in `skipped_steps`. `grad_norm` and `expert_load` describe the last step.

    Every group has the same `lr`, for schedulers to set, and steps by that times its `lr_factor`.

    Under DistributedDataParallel or FSDP2 every rank must step. Without either, `group` can name the ranks that
    hold the same parameters and gradients.
    """

    _norm_order = 2.0
    _kept = (*Optimizer._kept, "max_grad_norm", "balance_rate", "_recipe", "_routers", "_first_lr")

    def __init__(
        self,
        model: nn.Module,
        lr: float | Tensor,
        *,
        weight_decay: float = 0.1,
        max_grad_norm: float | None = 1.0,
        balance_rate: float = 1e-3,
        adamw_betas: tuple[float, float] = ADAMW_BETAS,
        adamw_eps: float = ADAMW_EPS,
        overrides: Mapping[Any, str | Mapping[str, Any] | None] | None = None,
        group: "ProcessGroup | None" = None,
    ) -> None:
        check_rate(lr)
        check.number("weight_decay", weight_decay)
        self.max_grad_norm, self.balance_rate = max_grad_norm, balance_rate
        self._check_own_settings()
        adamw = {"betas": adamw_betas, "eps": adamw_eps}
        self._recipe = Recipe(model, weight_decay, {} if overrides is None else overrides, adamw)
        self._find_routers()
        self._first_lr, self._logged = copy.deepcopy(lr), dict[str | None, Tensor]()
        if not (groups := self._recipe.groups([param for param in model.parameters() if param.requires_grad])):
            raise ValueError(f"model: expected a parameter to train, got a {type(model).__name__} without one")
        # Schedulers that cycle the momentum look for it here.
        super().__init__(groups, {"lr": lr, "momentum": 0.95}, group)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm before clipping. Only reading its value waits for the device."""
        return self._logged[None].clone() if self._logged else None

    @property
    def expert_load(self) -> Mapping[str, ExpertLoad]:
        """Each router's load in the last step, by its name."""
        return {name: ExpertLoad(self._logged[name].clone()) for name in self._routers if name in self._logged}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.param_groups = [Group(group) for group in self.param_groups]
        vars(self).setdefault("_logged", {})
        for group in self.param_groups:
            # A CUDA graph may be captured next, and then the rate must be on the device already.
            self._rate(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters of the model, such as thawed ones. The recipe groups them, and the given settings win."""
        groups = [param_group] if isinstance(param_group, Group) else self._recipe.added_groups(param_group)
        before = len(self.param_groups)
        try:
            for group in groups:
                check.number("lr_factor", group["lr_factor"])
                # A new group joins the schedule where it stands.
                lr = group.get("lr", (self.param_groups[0] if before else self.defaults)["lr"])
                # In a shared tensor, a change that is made group by group would compound.
                super().add_param_group(Group(group, lr=copy.deepcopy(lr)))
                if group["rule"] == "adamw":
                    del self.param_groups[-1]["momentum"]
        except (TypeError, ValueError):
            del self.param_groups[before:]
            raise

    def state_dict(self) -> dict[str, Any]:
        # torch.distributed.checkpoint expects state for every trainable parameter, even one that never had a gradient.
        unused = {
            param: Entry(param, 0, group, 0.0, {}).working_state()
            for group in (self.param_groups if self.state else ())
            for param in group["params"]
            if param.requires_grad and not self.state.get(param)
        }
        self.state.update(unused)
        try:
            return super().state_dict()
        finally:
            for param in unused:
                del self.state[param]

    def _find_routers(self) -> None:
        modules = self._recipe.model.named_modules()
        self._routers = {plain_name(name): each for name, each in modules if isinstance(each, Balanced)}

    def _check_own_settings(self) -> None:
        if self.max_grad_norm is not None and self.max_grad_norm != math.inf:
            check.number("max_grad_norm", self.max_grad_norm, open_low=True)
        check.number("balance_rate", self.balance_rate)

    def _check(self) -> None:
        super()._check()
        self._check_own_settings()
        for group in self.param_groups:
            check.number("lr_factor", group["lr_factor"])
        for name, param in self._recipe.left_out(self.param_groups).items():
            if param.requires_grad and param.grad is not None:
                raise ValueError(
                    f"parameter {name}: expected it in a group, as it has a gradient, but it was thawed, added or "
                    "replaced (as by sharding) after the optimizer was built. Build that later, or call add_param_group"
                )

    def _rate(self, group: Any) -> float | Tensor:
        lr, given = group["lr"], self.defaults["lr"]
        if isinstance(lr, Tensor) and isinstance(given, Tensor) and lr.device == given.device:
            # Until its own copy is changed, a group follows the tensor that the user holds.
            lr = given.where(lr == self._first_lr, lr)
        return group.rate(lr)

    def _judge(self, norm: Tensor) -> tuple[Tensor, Tensor | None]:
        scale = getattr(self, "grad_scale", None)
        factor = None if scale is None else scale.to(norm).reciprocal()
        norm = norm if factor is None else norm * factor
        self._log({None: norm})
        finite = norm < math.inf
        if self.max_grad_norm is not None:
            clipped = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
            factor = clipped if factor is None else clipped * factor
        return finite, None if factor is None else factor.where(finite, 1.0)

    def _finish(self, finite: Tensor) -> None:
        # The model may have been patched, or have gained routers, since the last step.
        self._find_routers()
        if self._routers:
            loads = balance_trained(self._routers, self.balance_rate, self._replicas.group, finite)
            self._log({name: load.counts for name, load in loads.items()})

    def _log(self, values: dict[str | None, Tensor]) -> None:
        """The norm, or loads by name. They stay in the same tensors, which a captured graph may be writing too."""
        held = [key for key, value in values.items() if self._logged.setdefault(key, value).device == value.device]
        self._logged.update({key: values[key] for key in values.keys() - held})
        if held:
            foreach_copy_([self._logged[key] for key in held], [values[key] for key in held])

    def __repr__(self) -> str:
        lines = [f"max_grad_norm={self.max_grad_norm}, balance_rate={self.balance_rate}, routers={len(self._routers)}"]
        lines += describe(self.param_groups, self._recipe)
        return f"{type(self).__name__}(" + "".join(f"\n  {line}" for line in lines) + "\n)"
