"""Train a small language model with nnkit's mHC, Engram, MoE and Sinkhorn optimizer.

    python examples/train_tiny.py --help

The model is in tiny/model.py, and the manual in docs/training.md.
"""

import argparse
import contextlib
import math
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tiny import UserError, command_line, report
from tiny.model import Transformer
from tiny.run_folder import Row, RunFolder
from tiny.settings import Settings
from tiny.text import Corpus, load_text
from torch import Tensor
from tqdm import tqdm

import nnkit

ENGRAM_LR_SCALE = 5
PROMPT_BYTES = 64
EXIT_INTERRUPTED = 130


def build_optimizers(model: Transformer, settings: Settings, device: torch.device) -> list[torch.optim.Optimizer]:
    """SinkhornOptimizer for the tables and AdamW for the rest. A group's `lr_scale` multiplies the schedule."""
    tables, rest = nnkit.split_parameters(model)
    engram_tables = {module.embed.weight for module in model.modules() if isinstance(module, nnkit.Engram)}
    table_groups = [
        {"params": [table], "lr_scale": ENGRAM_LR_SCALE if table in engram_tables else 1, "weight_decay": 0.0}
        for table in tables
    ]
    groups = [
        {"params": [param for param in rest if param.ndim > 1], "lr_scale": 1, "weight_decay": 0.1},
        {"params": [param for param in rest if param.ndim <= 1], "lr_scale": 1, "weight_decay": 0.0},
    ]
    optimizers: list[torch.optim.Optimizer] = []
    if settings.sinkhorn:
        optimizers.append(nnkit.SinkhornOptimizer(table_groups, settings.lr))
    else:
        groups += table_groups
    optimizers.append(torch.optim.AdamW(groups, settings.lr, betas=(0.9, 0.95), fused=device.type in ("cpu", "cuda")))
    return optimizers


def _read(tensors: dict[str, Tensor]) -> Row:
    """The tensors as numbers and lists, for one wait for the device."""
    flat = torch.cat([tensor.float().flatten() for tensor in tensors.values()]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors.values()])
    return {
        name: part.view(tensor.shape).to(tensor.dtype).tolist()
        for (name, tensor), part in zip(tensors.items(), parts, strict=True)
    }


class Trainer:
    """The model, its optimizers and one row of metrics for each step so far."""

    def __init__(self, settings: Settings, corpus: Corpus, device: torch.device, recompute: bool = False) -> None:
        self.settings, self.corpus = settings, corpus
        torch.manual_seed(settings.seed)
        with device:
            self.model = Transformer(settings, recompute)
        self.optimizers = build_optimizers(self.model, settings, device)
        self.history: list[Row] = []

    def step(self) -> Row:
        step = len(self.history) + 1
        lr = self.settings.learning_rate(step)
        loss = self.loss(self.corpus.training_batch(self.settings.batch_size, self.settings.seed, step))
        loss.backward()
        norm = nnkit.clip_grad_norm_(self.model.parameters(), 1.0)
        balance = self.balance() if self.settings.moe else {}
        # The step's one wait for the device comes before the update, which must not see a NaN.
        measured = _read({"loss": loss.detach(), "norm": norm, **balance})
        value, size = measured.pop("loss"), measured.pop("norm")
        if not math.isfinite(value + size):
            raise UserError(f"at step {step} the loss is {value} and the gradient's norm {size}; try a lower --lr")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
            optimizer.step()
            optimizer.zero_grad()
        row = {"step": step, "loss": value, "lr": lr, **measured}
        self.history.append(row)
        return row

    def balance(self) -> dict[str, Tensor]:
        """Move the routers' biases towards the experts that were idle in this step, and measure its load."""
        loads = nnkit.balance_experts(self.model, self.settings.balance_rate).values()
        layers = nnkit.ExpertLoad(torch.stack([load.counts for load in loads]))
        return {"max_violation": layers.max_violation.max(), "expert_load": layers.counts}

    def loss(self, batch: Tensor) -> Tensor:
        return F.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def evaluate(self) -> Row:
        """The held-out loss and, with mHC, how much the residual path amplifies; near 1 is healthy."""
        with self._evaluating():
            batches = list(self.corpus.held_out_batches(self.settings.batch_size, self.settings.eval_batches))
            row = {"held_out_loss": torch.stack([self.loss(batch) for batch in batches]).mean().item()}
            if self.settings.mhc:
                row["forward_gain"], row["backward_gain"] = nnkit.amax_gain(self.model, batches[0][:, :-1])
        return row

    def sample(self, length: int) -> tuple[bytes, bytes]:
        """A piece of the held-out text, and the model's continuation of it."""
        context = min(PROMPT_BYTES, self.settings.seq_len)
        tokens = self.corpus.held_out[:context].long().unsqueeze(0)
        sampler = nnkit.TopKSampler(top_k=10, temperature=0.8)
        generator = torch.Generator(tokens.device).manual_seed(self.settings.seed)
        with self._evaluating():
            for _ in range(length):
                logits = self.model(tokens[:, -context:])[:, -1]
                tokens = torch.cat([tokens, sampler(logits, generator=generator).unsqueeze(1)], dim=1)
        text = bytes(tokens[0].tolist())
        return text[:context], text[context:]

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        # Compiling the model again would take longer than these few passes do.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {
            "model": self.model.state_dict(),
            "optimizers": optimizers,
            "history": self.history,
            "text_digest": self.corpus.digest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["text_digest"] != self.corpus.digest:
            raise UserError("--resume: the text is not the one that the run started with; give the same --data")
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.history = state["history"]


def train(trainer: Trainer, folder: RunFolder, flags: argparse.Namespace) -> list[float]:
    """Train until `flags.steps` or Ctrl-C, and save. Returns the seconds that each step took."""
    durations = []
    bar = tqdm(initial=len(trainer.history), total=flags.steps, unit="step", mininterval=0.5)
    with _deferred_signals() as stop, bar:
        finished = len(trainer.history) == flags.steps
        while not finished:
            start = time.perf_counter()
            row = trainer.step()
            durations.append(time.perf_counter() - start)
            if row["step"] == 1 or row["step"] % trainer.settings.eval_every == 0:
                row.update(trainer.evaluate())
            folder.append_metrics(row)
            bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
            bar.update()

            finished = row["step"] == flags.steps or stop.is_set()
            if finished or row["step"] % flags.checkpoint_every == 0:
                if flags.checkpoint:
                    folder.save_checkpoint(command_line.record(flags, trainer.settings) | trainer.state_dict())
                folder.write_plot(trainer.history)
    return durations


@contextlib.contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set a flag, because a step or a save cut short could not be resumed."""
    stop = threading.Event()
    previous = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def start(flags: argparse.Namespace) -> tuple[Trainer, RunFolder]:
    """Build or restore the run. Nothing is written until every check has passed."""
    saved = None
    if flags.resume:
        folder = RunFolder.find(flags.out)
        saved = folder.load_checkpoint()
    settings = command_line.complete(flags, saved)
    if saved is not None and flags.steps < len(saved["history"]):
        raise UserError(f"--steps {flags.steps}: the run is already at step {len(saved['history'])}")
    try:
        backend = nnkit.backend_for(flags.device)
    except ValueError as error:
        raise UserError(f"--backend: {error}") from None

    corpus = Corpus(load_text(flags.data, flags.encoding), settings.seq_len, flags.device)
    try:
        trainer = Trainer(settings, corpus, flags.device, flags.recompute)
    except (ValueError, MemoryError, RuntimeError) as error:
        # torch reports a CPU's lack of memory as a plain RuntimeError.
        if not settings.engram or not any(cause in str(error) for cause in ("table_size", "allocate")):
            raise
        reason = str(error).splitlines()[0]
        raise UserError(
            f"cannot build the model with --engram-table-size {settings.engram_table_size}: {reason}"
        ) from None
    if flags.compile:
        trainer.model.compile(fullgraph=True, dynamic=False)
    if saved is None:
        folder = RunFolder.create(flags.out)
    else:
        trainer.load_state_dict(saved)
        # A killed run has written rows beyond its checkpoint.
        folder.write_metrics(trainer.history)

    print(report.describe_model(trainer.model, settings, flags.device))
    print(f"Backend: {backend}")
    print(f"Text: {corpus.size:,} bytes; {settings.batch_size} x {settings.seq_len} a step")
    print(f"Folder: {folder.path}" + (f", resuming after step {len(trainer.history)}" if saved else ""), flush=True)
    return trainer, folder


def run(flags: argparse.Namespace) -> int:
    trainer, folder = start(flags)
    durations = train(trainer, folder, flags)
    first, last = trainer.history[0], trainer.history[-1]
    if last["step"] < flags.steps:
        outcome = f"Continue with --resume --out {shlex.quote(str(folder.path))}"
        print(f"Stopped after step {last['step']}. {outcome if flags.checkpoint else 'Nothing saved: --no-checkpoint'}")
        return EXIT_INTERRUPTED

    # This comes after the checkpoint, so that an extended run has no row that an unbroken one lacks.
    if "held_out_loss" not in last:
        last.update(trainer.evaluate())
        folder.write_metrics(trainer.history)
    folder.write_plot(trainer.history)
    print(f"Held-out loss: {first['held_out_loss']:.3f} -> {last['held_out_loss']:.3f} nats per byte")
    if trainer.settings.mhc:
        print(f"Amax gain: {last['forward_gain']:.3f} forward, {last['backward_gain']:.3f} backward")
    if "expert_load" in last:
        print(report.describe_load(trainer.history))
    print(report.describe_cost(durations, trainer.settings, flags.device))
    print("Wrote", ", ".join(map(str, folder.outputs())))
    if flags.sample_bytes:
        print(report.describe_sample(*trainer.sample(flags.sample_bytes)))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        flags = command_line.parse(argv)
        with nnkit.use_backend(flags.backend):
            return run(flags)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except torch.OutOfMemoryError:
        message = "the device is out of memory; lower --batch-size, --seq-len or --engram-table-size"
    except (UserError, OSError) as error:
        message = str(error)
    print(f"error: {message}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
