"""Makes GradScaler right for a parameter on the CPU, such as a host table, while its scale is on a GPU.

torch copies the scale and the overflow flag to the CPU without waiting, and reads them at once. So while the GPU is
busy, it unscales by whatever that memory held before.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import _MultiDeviceReplicator
from torch.optim.optimizer import register_optimizer_step_pre_hook


@functools.cache
def wait_for_scales() -> None:
    """From now on, in the whole process, those copies are complete before they are read."""
    get = _MultiDeviceReplicator.get

    def get_when_there(self: _MultiDeviceReplicator, device: torch.device) -> Tensor:
        if device.type == "cpu" and device not in self._per_device_tensors:
            self._per_device_tensors[device] = self.master.to(device, copy=True)
        return get(self, device)

    _MultiDeviceReplicator.get = get_when_there  # type: ignore[method-assign]
    register_optimizer_step_pre_hook(_fetch_scales)


def _fetch_scales(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """torch's fused optimizers unscale for themselves, and make such copies too. From the CPU, a copy is safe."""
    for name in ("grad_scale", "found_inf"):
        value = getattr(optimizer, name, None)
        if isinstance(value, Tensor) and any(
            each.is_cpu for group in optimizer.param_groups for each in group["params"]
        ):
            setattr(optimizer, name, value.cpu())
