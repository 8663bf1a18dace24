"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch

from nnkit import backend
from nnkit._diagnose.case import TOKENS, Case
from nnkit._diagnose.cases import CASES
from nnkit._diagnose.check import check, default_backend
from nnkit._diagnose.devices import Refusal, describe, find_device, torch_build
from nnkit._diagnose.report import show_choices
from nnkit._diagnose.text import field, say, show_installation


def _matching(pattern: str) -> list[Case]:
    found = [case for case in CASES.values() if fnmatchcase(case.label, pattern) or case.name == pattern]
    if not found:
        labels = ", ".join(case.label for case in CASES.values())
        raise argparse.ArgumentTypeError(f"expected a name or pattern for some of {labels}; got {pattern!r}")
    return found


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    # Without defaults, so that the subcommand does not undo what stands before it.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    shared.add_argument("--device", help="such as cuda:1, npu or cpu (default: the accelerator, else cpu)")
    shared.add_argument("--backend", choices=backend.BACKENDS, help="in place of NNKIT_BACKEND")
    about = "Print the versions, the device and the backend that each op would get."
    parser = argparse.ArgumentParser("python -m nnkit", description=about, parents=[shared], allow_abbrev=False)
    about = "Run a backend's ops against their definitions: by default, the device's kernels."
    statuses = "Exit status: 0 if all that ran passed, 1 if any failed, 2 if nothing ran."
    checker = parser.add_subparsers(dest="command").add_parser(
        "check", help=about, description=about, epilog=statuses, parents=[shared], allow_abbrev=False
    )
    for flag, settings in {
        "--dtype": {"choices": ("bfloat16", "float16", "float32"), "help": "default: bfloat16; on a CPU, float32"},
        "--size": {"choices": tuple(TOKENS), "help": "default: both; in Triton's interpreter, odd"},
        "--ops": {"type": _matching, "metavar": "OP", "help": "names, or patterns such as 'mhc_*' (default: all)"},
    }.items():
        checker.add_argument(flag, nargs="+", action="extend", **settings)  # type: ignore[arg-type]
    return parser.parse_args(argv, argparse.Namespace(device=None, backend=None))


def _check(options: argparse.Namespace, device: torch.device) -> bool:
    name = default_backend(device) if options.backend in (None, "auto") else options.backend
    on_cpu = device.type == "cpu"
    dtypes = options.dtype or ["float32" if on_cpu else "bfloat16"]
    sizes = options.size or (["odd"] if on_cpu and name == "triton" else list(TOKENS))
    cases = {case.label: case for found in options.ops for case in found} if options.ops else CASES
    return check(list(cases.values()), name, device, list(dict.fromkeys(dtypes)), list(dict.fromkeys(sizes)))


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    try:
        show_installation()
        field("torch", torch_build())
        device = find_device(options.device)
        field("device", describe(device))
        with backend.use_backend(options.backend or backend.get_backend()):
            field("setting", backend.get_backend())
            if options.command == "check":
                return 0 if _check(options, device) else 1
            show_choices(device)
            return 0
    except Refusal as refusal:
        say(f"python -m nnkit: {refusal}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        say("interrupted")
        return 130
