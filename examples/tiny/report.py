"""The lines that a run prints about itself."""

import re
import sys

import torch
from torch import nn

import nnkit
from tiny.run_folder import Row
from tiny.settings import Settings

# The first steps compile kernels and allocate the optimizer's state.
_UNTIMED_STEPS = 5
_LOAD_STEPS = 20


def describe_model(model: nn.Module, settings: Settings, device: torch.device) -> str:
    parts = _enabled({"mHC": settings.mhc, "Engram": settings.engram, "MoE": settings.moe}) or "plain transformer"
    size = sum(param.numel() for param in model.parameters())
    rules = "Muon + " * settings.muon + "Sinkhorn + " * settings.sinkhorn + "AdamW"
    return f"Model: {parts}; {size:,} parameters; {rules}; {settings.dtype} on {device}"


def describe_load(history: list[Row]) -> str:
    # One batch is too few tokens to judge by.
    counts = [row["expert_load"] for row in history[-_LOAD_STEPS:] if "expert_load" in row]
    load = nnkit.ExpertLoad(torch.tensor(counts).sum(0))
    return (
        f"Expert load from step {len(history) - len(counts) + 1} on: the busiest is {load.max_violation.max():.1%} "
        f"above its layer's mean; {load.idle.sum()} of {load.counts.numel()} idle"
    )


def describe_cost(durations: list[float], settings: Settings, device: torch.device) -> str:
    if timed := durations[_UNTIMED_STEPS:]:
        step_time = sum(timed) / len(timed)
        rate = settings.batch_size * settings.seq_len / step_time
        speed = f"{rate:,.0f} tokens/s, {1000 * step_time:.1f} ms a step, after {_UNTIMED_STEPS} warm-up steps"
    else:
        speed = f"not measured, as the first {_UNTIMED_STEPS} steps are warm-up"
    return f"Speed: {speed}\nPeak memory: {_peak_memory(device)}"


def _peak_memory(device: torch.device) -> str:
    module = torch.get_device_module(device)
    # What a CUDA graph keeps between its replays counts only as reserved.
    peaks = {kind: getattr(module, f"max_memory_{kind}", None) for kind in ("allocated", "reserved")}
    if sizes := [f"{peak(device) / 2**30:.2f} GiB {kind}" for kind, peak in peaks.items() if peak]:
        return f"{' and '.join(sizes)} on {device}"
    if sys.platform == "win32":
        return "not measured"
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30:.2f} GiB resident"


def describe_sample(prompt: bytes, continuation: bytes) -> str:
    # A young model emits any byte, and a control character could upset the terminal.
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", (prompt + continuation).decode(errors="replace"))
    encoding = sys.stdout.encoding or "utf-8"
    printable = text.encode(encoding, errors="replace").decode(encoding)
    return f"\nSample (the first {len(prompt)} bytes are a held-out prompt):\n{printable}"


def _enabled(parts: dict[str, bool]) -> str:
    return ", ".join(name for name, on in parts.items() if on)
