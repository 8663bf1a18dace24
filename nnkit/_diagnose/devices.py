"""Finds, tries and describes a device of any type."""

import importlib
import importlib.util

import torch

from nnkit._diagnose.text import one_line


class Refusal(Exception):
    """A command cannot do what was asked, for a reason that needs no traceback."""


def fault_of(device: torch.device) -> str | None:
    """Why the device does not compute, or None."""
    try:
        return None if (torch.ones(1, device=device) + 1).item() == 2 else "1 + 1 is not 2 there"
    except Exception as error:
        return one_line(error)


def find_device(name: str | None) -> torch.device:
    """The device of that name, or else the accelerator, or else the CPU."""
    try:
        if name is None:
            device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        else:
            if name.partition(":")[0] == "npu" and not hasattr(torch, "npu"):
                if importlib.util.find_spec("torch_npu") is None:
                    raise ImportError("it needs torch_npu, from nnkit's `npu` extra")
                importlib.import_module("torch_npu")
            device = torch.device(name)
    except Exception as error:
        raise Refusal(f"--device: cannot use {name or 'the accelerator'}: {one_line(error)}") from None
    if fault := fault_of(device):
        raise Refusal(f"--device: cannot use {device}: {fault}")
    return torch.empty(0, device=device).device


def torch_build() -> str:
    if torch.version.hip:
        return f"{torch.__version__} with ROCm {torch.version.hip}"
    return f"{torch.__version__} with " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA or ROCm")


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    try:
        properties = torch.get_device_module(device).get_device_properties(device.index)
    except Exception as error:
        return f"{device}, with no properties ({one_line(error)})"
    facts = [str(device), getattr(properties, "name", "unnamed")]
    if device.type == "cuda":
        capability = f"compute capability {properties.major}.{properties.minor}"
        facts.append(properties.gcnArchName if torch.version.hip else capability)
        facts.append(f"{properties.multi_processor_count} multiprocessors")
    if cores := getattr(properties, "vector_core_num", None):
        facts.append(f"{cores} vector cores")
    if memory := getattr(properties, "total_memory", None):
        facts.append(f"{memory / 2**30:.1f} GiB")
    return ", ".join(facts)
