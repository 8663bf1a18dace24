"""transformers' Trainer, with HybridOptimizer as its default."""

import contextlib
import functools
import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers.trainer
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn

from nnkit import _checks as check
from nnkit._shards import is_distributed, local_part
from nnkit.integrations.transformers import _training_arguments as arguments
from nnkit.integrations.transformers._patch import unpatched_routers
from nnkit.modules._balanced import Balanced
from nnkit.modules.balance import ExpertLoad, balance_trained
from nnkit.optim import HybridOptimizer, clip_grad_norm_
from nnkit.optim._layers import plain_name, unwrapped


class Trainer(transformers.Trainer):
    """Trains with HybridOptimizer, unless `optim`, `optimizers` or `optimizer_cls_and_kwargs` names another.

    The optimizer's settings come from the TrainingArguments, and `overrides` and `balance_rate` are its own. With any
    optimizer, each step balances the routers, nnkit's or patched, logs their load and clips sparse gradients too.
    """

    optimizer: Any

    def __init__(
        self, *args: Any, overrides: Mapping[Any, Any] | None = None, balance_rate: float | None = None, **kwargs: Any
    ) -> None:
        if balance_rate is not None:
            check.number("balance_rate", balance_rate)
        given = {"overrides": overrides, "balance_rate": balance_rate}
        self._given: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self._expert_load: Mapping[str, ExpertLoad] = {}
        self._skips_logged = 0
        super().__init__(*args, **kwargs)
        self._came_sharded = self.is_fsdp_enabled and any(map(is_distributed, self.model.parameters()))
        if (own := self._hybrid()) is not None:
            arguments.check_agreement(own, self.args, self._given)
        elif self._builder() is not None:
            self._check_wrapper()
        elif overrides is not None:
            raise ValueError("overrides: expected them with HybridOptimizer, got another optimizer")
        self._check_routers()
        if any(
            (own.get("rule", "") if isinstance(own, Mapping) else own) is None for own in (overrides or {}).values()
        ):
            raise ValueError("overrides: expected rules or settings, got None. No other optimizer would train those")

    def _hybrid(self) -> HybridOptimizer | None:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer if isinstance(optimizer, HybridOptimizer) else None

    def _builder(self) -> functools.partial[HybridOptimizer] | None:
        """What makes a HybridOptimizer for a model, if one is to be made."""
        if self.optimizer is not None:
            return None
        return arguments.builder(self.args, self.optimizer_cls_and_kwargs, self._given)

    def _check_routers(self) -> None:
        build, own = self._builder(), self._hybrid()
        settings = build.keywords if build else self._given if own is None else {"balance_rate": own.balance_rate}
        trains_unpatched = any(each.weight.requires_grad for each in unpatched_routers(self.model))
        if trains_unpatched and settings.get("balance_rate", arguments.BALANCE_RATE):
            raise ValueError(
                f"model: expected patch(model), got an unpatched {type(self.model).__name__}, whose routers cannot be "
                "balanced. To train it as it is, set balance_rate=0"
            )
        if self._given.get("balance_rate") and not any(isinstance(each, Balanced) for each in self.model.modules()):
            raise ValueError("balance_rate: expected a model with an nnkit.Router or a patched one, got one without")

    def _check_wrapper(self) -> None:
        is_fsdp1 = self.is_fsdp_xla_enabled or (self.is_fsdp_enabled and not self.accelerator.is_fsdp2)
        if self.is_deepspeed_enabled or is_fsdp1:
            raise ValueError(
                f"args: expected DDP or FSDP2 for HybridOptimizer, got {'FSDP1' if is_fsdp1 else 'DeepSpeed'}, "
                "which flattens the matrices. Set fsdp_config={'version': 2} with fsdp=True, or optim='adamw_torch'"
            )

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if (build := self._builder()) is not None:
            self.optimizer, self._skips_logged = build(self.model if model is None else model), 0
        if self._hybrid() is not None:
            self._check_wrapper()
        if self.is_fsdp_enabled:
            _check_dense(self.model)
        return super().create_optimizer(model)

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        # This follows accelerate's `prepare`, which tells parameters apart by address, and so mixes up empty shards.
        if self.is_fsdp_enabled and (hybrid := self._hybrid()) is not None:
            named = {plain_name(name): param for name, param in self.model.named_parameters()}
            for group in hybrid.param_groups:
                group["params"] = [named[name] for name in group["param_names"]]
        return super().create_scheduler(*args, **kwargs)

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> Any:
        # accelerate applies mixed precision as it shards, and so not to a model that is sharded already.
        if self._came_sharded:
            return self.accelerator.autocast()
        return super().autocast_smart_context_manager(*args, **kwargs)

    # transformers calls these two before each step, the first only if it is to clip.

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self._hybrid() is not None:
            return None
        return (
            self._clip_sparse(model, self.args.max_grad_norm) if _is_sparse(model) else super()._clip_grad_norm(model)
        )

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if self._hybrid() is not None:
            return None
        if grad_norm is None and _is_sparse(model):
            grad_norm = self._clip_sparse(model, math.inf)
        grad_norm = super()._get_grad_norm(model, grad_norm)
        self._balance(model, local_part(grad_norm).isfinite() if isinstance(grad_norm, Tensor) else None)
        return grad_norm

    def _clip_sparse(self, model: nn.Module, max_norm: float) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), max_norm)

    def _balance(self, model: nn.Module, finite: Tensor | None) -> None:
        """As HybridOptimizer's step does."""
        if routers := {name: each for name, each in model.named_modules() if isinstance(each, Balanced)}:
            # A router knows its ranks under torch's own wrappers only.
            group = torch.distributed.group.WORLD if self.is_deepspeed_enabled else None
            rate = self._given.get("balance_rate", arguments.BALANCE_RATE)
            self._expert_load = balance_trained(routers, rate, group, finite)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Only the logs of training steps have this key, and they have waited for the device already.
        if "loss" in logs:
            if (hybrid := self._hybrid()) is not None and hybrid.grad_norm is not None:
                skips = int(hybrid.skipped_steps)
                logs.update(grad_norm=float(hybrid.grad_norm), skipped_steps=skips - self._skips_logged)
                self._expert_load, self._skips_logged = hybrid.expert_load, skips
            loads = [ExpertLoad(load.counts.cpu()) for load in self._expert_load.values()]
            if used := [load for load in loads if load.counts.any()]:
                logs["expert_max_violation"] = max(float(load.max_violation) for load in used)
                logs["idle_experts"] = sum(int(load.idle) for load in used)
            # A frozen indexer's stays 0.
            losses = [getattr(each, "indexer_loss", None) for each in self.model.modules()]
            if learning := [float(loss) for loss in losses if isinstance(loss, Tensor) and loss != 0]:
                logs["indexer_loss"] = statistics.fmean(learning)
        super().log(logs, start_time)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # transformers would save most MoE models under their original names, which resuming does not translate back.
        model = unwrapped(self.model)
        if not isinstance(model, transformers.PreTrainedModel):
            return super()._save_checkpoint(*args, **kwargs)
        with _replaced(model, "save_pretrained", functools.partial(model.save_pretrained, save_original_format=False)):
            return super()._save_checkpoint(*args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        # To learn a checkpoint's version, transformers reads its config as the base class, which refuses V4's.
        if not isinstance(config := getattr(self.model, "config", None), transformers.PreTrainedConfig):
            return super()._load_from_checkpoint(*args, **kwargs)
        with _replaced(transformers.trainer, "PreTrainedConfig", type(config)):
            return super()._load_from_checkpoint(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        # safetensors refuses a plain module's tied weights.
        if not hasattr(unwrapped(self.model), "save_pretrained"):
            state_dict = _untied(self.model.state_dict() if state_dict is None else state_dict)
        super()._save(output_dir, state_dict)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if load_result.missing_keys and load_result.unexpected_keys:
            raise ValueError(
                f"checkpoint: expected the model's names, such as {load_result.missing_keys[0]}, "
                f"got others, such as {load_result.unexpected_keys[0]}. Load its weights with from_pretrained"
            )
        super()._issue_warnings_after_load(load_result)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


def _check_dense(model: nn.Module) -> None:
    for path, module in model.named_modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if is_sparse and any(param.requires_grad and not is_distributed(param) for param in module.parameters()):
            raise ValueError(
                f"{path}: expected sparse=False, or an Engram in a model that nnkit.distributed.shard has split, "
                "as FSDP reduces only dense gradients, got sparse=True"
            )


def _is_sparse(model: nn.Module) -> bool:
    return any(param.grad is not None and param.grad.is_sparse for param in model.parameters())


def _untied(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each tensor that shares its memory with an earlier one becomes a copy."""
    first: dict[int, str] = {}
    shared = [name for name, each in state.items() if first.setdefault(each.untyped_storage().data_ptr(), name) != name]
    return state | {name: state[name].to("cpu", copy=True) for name in shared}
