"""The folder of one run: its metrics, loss plot and checkpoint."""

import contextlib
import itertools
import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tiny import UserError

Row = dict[str, Any]

_FORMAT_VERSION = 4
_DEFAULT_PARENT = Path("runs")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "loss.png"
        self.checkpoint = path / "checkpoint.pt"
        # A checkpoint of step 0, without the weights that its seed gives. It stays until there is a real one.
        self.start = path / ".start.pt"

    @classmethod
    def create(cls, path: Path | None, held: contextlib.ExitStack) -> Self:
        """Claim `path`, or else the next of runs/1, runs/2, …. Only an unfinished run with no checkpoint gives way."""
        if path is None:
            _DEFAULT_PARENT.mkdir(exist_ok=True)
            for number in itertools.count(max(_default_runs(), default=0) + 1):
                path = _DEFAULT_PARENT / str(number)
                with contextlib.suppress(FileExistsError):
                    path.mkdir()
                    break
        assert path is not None
        if path.exists() and not path.is_dir():
            raise UserError(f"--out: {path} is a file, not a folder")
        run = cls(path)
        path.mkdir(parents=True, exist_ok=True)
        run.lock(held)
        if run.checkpoint.exists() or (run.plot.exists() and not run.start.exists()):
            advice = "add --resume to continue it, or choose" if run.checkpoint.exists() else "choose"
            raise UserError(f"--out: {path} already holds a run; {advice} another folder")
        run.begin()
        return run

    @classmethod
    def find(cls, path: Path | None) -> Self:
        """The run at `path`, or else the latest of runs/1, runs/2, …."""
        if path is None:
            if not (numbers := _default_runs()):
                raise UserError(f"--resume: there is no numbered run in {_DEFAULT_PARENT}/; name a folder with --out")
            path = _DEFAULT_PARENT / str(max(numbers))
        run = cls(path)
        if not (run.checkpoint.is_file() or run.start.is_file()):
            raise UserError(f"--resume: there is no checkpoint at {run.checkpoint}")
        return run

    def begin(self) -> None:
        """Make room for step 1. An earlier attempt's metrics are kept under a hidden name."""
        if self.metrics.exists() and self.metrics.stat().st_size:
            names = (self.path / f".metrics.{number}.jsonl" for number in itertools.count(1))
            self.metrics.rename(next(name for name in names if not name.exists()))
        self.plot.unlink(missing_ok=True)
        self.metrics.touch()

    def lock(self, held: contextlib.ExitStack) -> None:
        """Keep other runs out until `held` closes. The system lets go for a process that dies."""
        try:
            held.enter_context(FileLock(self.path / ".lock", blocking=False))
        except Timeout:
            raise UserError(f"--out: another run is using {self.path}; stop it, or choose another folder") from None

    def outputs(self) -> list[Path]:
        return [path for path in (self.metrics, self.plot, self.checkpoint) if path.exists()]

    def append_metrics(self, row: Row) -> None:
        with self.metrics.open("ab") as file:
            file.write(_json_line(row))

    def write_metrics(self, history: list[Row]) -> None:
        with _replacing(self.metrics) as file:
            file.writelines(map(_json_line, history))

    def write_plot(self, history: list[Row]) -> None:
        routed = [row for row in history if "max_violation" in row]
        heights = [4, 1.6] if routed else [4]
        figure = Figure(figsize=(7, sum(heights)), layout="constrained")
        panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        axes = panels[0]
        for key, label, style in (("loss", "training", "-"), ("held_out_loss", "held out", "o-")):
            rows = [row for row in history if key in row]
            axes.plot([row["step"] for row in rows], [row[key] for row in rows], style, label=label, linewidth=1)
        axes.set(ylabel="loss (nats per byte)")
        axes.legend()
        if routed:
            panels[1].plot([row["step"] for row in routed], [100 * row["max_violation"] for row in routed], linewidth=1)
            panels[1].set(ylabel="busiest expert\n(% above mean)", ylim=(0, None))
        for panel in panels:
            panel.grid(alpha=0.3)
        panels[-1].set(xlabel="step")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        with _replacing(self.plot) as file:
            figure.savefig(file, format="png", dpi=130)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        path = self.checkpoint if state["history"] else self.start
        try:
            with _replacing(path) as file:
                torch.save({"format_version": _FORMAT_VERSION, **state}, file)
        except RuntimeError as error:
            # torch reports a full disk as a fault of its archive writer.
            if isinstance(error.__context__, OSError):
                raise UserError(f"cannot write {path}: {error.__context__.strerror}") from None
            raise
        if path != self.start:
            self.start.unlink(missing_ok=True)

    def load_checkpoint(self) -> dict[str, Any]:
        path = self.checkpoint if self.checkpoint.is_file() else self.start
        try:
            # torch.load skips the checksums, so it would take damaged weights without a word.
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, RuntimeError, ValueError):
            raise UserError(f"--resume: {path} is damaged, or is not a checkpoint of this script") from None
        version = state.get("format_version") if isinstance(state, dict) else None
        if not isinstance(version, int) or not 1 <= version <= _FORMAT_VERSION:
            raise UserError(f"--resume: {path} has format version {version}, expected up to {_FORMAT_VERSION}")
        if version == 1:
            # It had each MoE in a wrapper.
            state["model"] = {name.replace(".moe.", "."): tensor for name, tensor in state["model"].items()}
        if version < 4:
            state["settings"]["muon"] = False
        # The text of a run that began before format 3 is without its linked subfolders.
        state.setdefault("follow_links", False)
        return state


def _default_runs() -> list[int]:
    return [int(path.name) for path in _DEFAULT_PARENT.glob("*") if path.name.isdecimal()]


def _json_line(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place once it is whole, so that a crash leaves the old one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
