"""The command line, and how it combines with a preset or with a saved run."""

import argparse
import dataclasses
import importlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

import nnkit
from tiny import UserError
from tiny.settings import PRESETS, Settings

_SWITCHES = {
    "mhc": "use a plain residual instead of mHC",
    "engram": "leave Engram out",
    "moe": "use a dense SwiGLU instead of MoE",
    "sinkhorn": "train the tables with AdamW",
    "muon": "train the other matrices with AdamW",
}
_BACKENDS = ("auto", "eager", "triton", "tilelang")
_SETTING_NAMES = {field.name for field in dataclasses.fields(Settings)}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """A flag that was left out is None, and `complete` fills it in."""
    parser = _Parser(description="Train a small mHC + Engram + MoE language model on text.", allow_abbrev=False)

    add = parser.add_argument_group("what to train (a resumed run remembers these)").add_argument
    add("--preset", choices=PRESETS, help="tiny (default) suits a CPU; gpu has 1B parameters and runs in bfloat16")
    add("--data", nargs="+", action="extend", type=_path, metavar="FILE_OR_DIR", help="default: Python's own library")
    add("--encoding", type=_encoding, metavar="NAME", help="of files that are not UTF-8 and have no byte order mark")
    add("--seed", type=_integer(0), metavar="N", help="default: 0")
    add("--batch-size", type=_integer(1), metavar="N", help="sequences per step")
    add("--seq-len", type=_integer(1), metavar="N", help="bytes per sequence")
    add("--lr", type=_learning_rate, help="peak learning rate")
    add("--eval-every", type=_integer(1), metavar="N", help="steps between measurements of the held-out loss")
    add("--engram-table-size", type=_integer(1), metavar="N", help="the fewest rows of each of a table's columns")
    add("--host-tables", action="store_true", default=None, help="keep Engram's tables in CPU memory, and sparse")
    for name, effect in _SWITCHES.items():
        add(f"--no-{name}", dest=name, action="store_false", default=None, help=effect)

    add = parser.add_argument_group("how to run it").add_argument
    add("--steps", type=_integer(1), metavar="N", help="the step to stop at, counted from the run's first start")
    add("--out", type=_path, metavar="DIR", help="default: the next of runs/1, runs/2, ...; with --resume, the latest")
    add("--resume", action="store_true", help="continue from the checkpoint in --out")
    add("--device", type=_device, help="such as cpu, cuda:1 or npu; default: the accelerator, if there is one")
    add("--backend", choices=_BACKENDS, default=nnkit.get_backend(), help="default: %(default)s")
    add("--compile", action="store_true", help="run the model through torch.compile")
    add("--graph", action="store_true", help="replay each step as one CUDA graph")
    add("--recompute", action="store_true", help="save memory by rebuilding mHC's streams in backward")
    add("--checkpoint-every", type=_integer(1), metavar="N", help="steps between checkpoints")
    add("--no-checkpoint", dest="checkpoint", action="store_false", help="never save, not even on Ctrl-C")
    add("--sample-bytes", type=_integer(0), metavar="N", help="length of the closing sample; 0 skips it")
    return parser.parse_args(argv)


def complete(flags: argparse.Namespace, saved: dict[str, Any] | None) -> Settings:
    """Fill in the flags that were left out, from the `saved` record or else the preset, and return the settings."""
    given = {name: value for name, value in vars(flags).items() if value is not None}
    if saved is None:
        preset = given.get("preset", "tiny")
        defaults = {"preset": preset, "data": [], "steps": PRESETS[preset].steps}
        settings = PRESETS[preset].changed(**{name: given[name] for name in given.keys() & _SETTING_NAMES})
    else:
        defaults, settings = saved["flags"], Settings(**saved["settings"])
        for name, before in {"preset": defaults["preset"], **dataclasses.asdict(settings)}.items():
            if given.get(name, before) != before:
                flag = ("--no-" if name in _SWITCHES else "--") + name.replace("_", "-")
                started = f"without {flag}" if isinstance(before, bool) else f"with {flag} {before}"
                raise UserError(f"--resume: the run started {started}, which cannot change")

    chosen = PRESETS[defaults["preset"]]
    defaults = {
        "checkpoint_every": chosen.checkpoint_every,
        "sample_bytes": chosen.sample_bytes,
        "device": torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"),
        **defaults,
    }
    vars(flags).update(defaults | given)
    if settings.host_tables:
        _check_host_tables(flags, settings)
    return settings


def _check_host_tables(flags: argparse.Namespace, settings: Settings) -> None:
    if not settings.engram:
        raise UserError("--host-tables: there are no tables with --no-engram")
    if not settings.sinkhorn:
        raise UserError("--host-tables: with --no-sinkhorn AdamW would train them, with dense moments for every row")
    if flags.compile:
        raise UserError("--host-tables: their lookups break the one graph that --compile asks for")
    if flags.backend == "triton" and flags.device.type != "cpu":
        raise UserError("--host-tables: their optimizer runs on the CPU, which --backend triton refuses; use auto")


def record(flags: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    """What `complete` needs in order to resume, from any working directory."""
    remembered = {name: getattr(flags, name) for name in ("preset", "encoding", "steps")}
    data = [str(path.absolute()) for path in map(Path, flags.data)]
    return {
        "flags": {**remembered, "data": data},
        "follow_links": flags.follow_links,
        "settings": dataclasses.asdict(settings),
    }


def _integer(low: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"expected at least {low} and less than 2**63, got {text}")
        return int(text)

    return integer


def _learning_rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate <= 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, got {text!r}")
    return rate


def _path(text: str) -> Path:
    # An unset shell variable would otherwise mean the working directory.
    if not text:
        raise argparse.ArgumentTypeError("expected a path, got an empty string")
    return Path(text).expanduser()


def _encoding(name: str) -> str:
    try:
        b"text".decode(name, errors="replace")
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"expected a text encoding such as cp1252, got {name!r}") from None
    return name


def _device(name: str) -> torch.device:
    # torch learns of Ascend's devices when their package is imported.
    if name.partition(":")[0] == "npu" and not hasattr(torch, "npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise argparse.ArgumentTypeError(f"{name} needs torch_npu, from nnkit's `npu` extra: {reason}") from None
    available = ["cpu"]
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is not None:
        available += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in available:
        raise argparse.ArgumentTypeError(f"expected a device of this machine ({', '.join(available)}), got {name!r}")
    return torch.device(name)
