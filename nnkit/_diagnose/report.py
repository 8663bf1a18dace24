"""The backend that each op would get, and why."""

from collections import defaultdict

import torch

from nnkit import backend
from nnkit._diagnose.cases import CASES
from nnkit._diagnose.text import field, one_line, say
from nnkit.backend import BY_DEFINITION, IMPLEMENTED


def _choice(op: str, device: torch.device) -> tuple[str, str]:
    setting, candidate = backend.get_backend(), backend.candidate(device.type)
    if candidate == "eager":
        return "eager", "it is the setting" if setting == "eager" else "auto is eager on a CPU"
    if op not in IMPLEMENTED:
        return "eager", "no backend has a kernel"
    try:
        reason = backend.why_not(candidate, IMPLEMENTED[op] + BY_DEFINITION[op], device, None)
    except Exception as error:
        return "an error", f"{candidate} is broken: {one_line(error)}"
    if reason is None and candidate in BY_DEFINITION[op]:
        return "definition", f"{candidate} leaves these to torch by design, and has no kernel for them"
    if reason is None:
        return candidate, "for inputs within the kernels' limits"
    return "eager" if setting == "auto" else "an error", f"{candidate} declines: {reason}"


def show_choices(device: torch.device) -> None:
    groups = defaultdict(list)
    for case in CASES.values():
        groups[_choice(case.name, device)].append(case.label)
    for (choice, reason), labels in groups.items():
        say()
        field(choice, reason)
        field("  ops", " ".join(labels))
