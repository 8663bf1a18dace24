"""Train a small language model with nnkit's mHC, Engram, MoE and HybridOptimizer.

    python examples/train_tiny.py --help
    torchrun --nproc-per-node 2 examples/train_tiny.py

The model is in tiny/model.py, and the manual in docs/training.md.
"""

import argparse
import contextlib
import math
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tiny import UserError, command_line, graphs, recipe, report
from tiny.decoding import Decoder
from tiny.model import Transformer
from tiny.ranks import Ranks, launched
from tiny.run_folder import Row, RunFolder
from tiny.settings import Settings
from tiny.text import Corpus, load_text
from torch import Tensor
from tqdm import tqdm

import nnkit

PROMPT_BYTES = 64
EXIT_ERROR, EXIT_INTERRUPTED = 2, 130


class Trainer:
    """The model, its optimizer and one row of metrics for each step so far. Every rank holds the same."""

    def __init__(
        self,
        settings: Settings,
        corpus: Corpus,
        device: torch.device,
        recompute: bool = False,
        ranks: Ranks | None = None,
        graph: bool = False,
    ) -> None:
        self.settings, self.corpus, self.device, self.ranks = settings, corpus, device, ranks or Ranks()
        torch.manual_seed(settings.seed)
        with device:
            self.model = Transformer(settings, recompute)
        self.replica = self.model if settings.host_tables else self.ranks.replicate(self.model)
        self.optimizer = self.new_optimizer()
        self.history: list[Row] = []
        self.replayed = graphs.ReplayedStep(self.update, device) if graph else None

    def new_optimizer(self) -> nnkit.HybridOptimizer:
        """It also clips the gradients and balances the experts, and finds DistributedDataParallel by itself."""
        model, settings = self.model, self.settings
        overrides = recipe.overrides(model, settings)
        return nnkit.HybridOptimizer(model, settings.lr, balance_rate=settings.balance_rate, overrides=overrides)

    def step(self) -> Row:
        step = len(self.history) + 1
        lr = self.settings.learning_rate(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        batch = self.corpus.training_batch(self.settings.batch_size, self.settings.seed, step)
        measured: Row = {name: tensor.tolist() for name, tensor in (self.replayed or self.update)(batch).items()}
        value, size = measured.pop("loss"), measured.pop("norm")
        if not math.isfinite(value + size):
            raise UserError(f"at step {step} the loss is {value} and the gradient's norm {size}; try a lower --lr")
        row = {"step": step, "loss": value, "lr": lr, **measured}
        self.history.append(row)
        return row

    def update(self, whole_batch: Tensor) -> dict[str, Any]:
        """Forward, backward and the optimizer, none of which waits for the device. Returns what they measure."""
        batch, share = self.ranks.share(whole_batch)
        loss = self.loss(batch) * share
        # DistributedDataParallel averages the ranks' gradients, and the batch's is their sum.
        # The optimizer skips gradients that are not finite, which those of an infinite loss need not be.
        (loss * torch.where(loss.isfinite(), self.ranks.size, math.nan)).backward()
        if share == 0:
            # This rank has repeated another's tokens.
            for module in self.model.modules():
                if isinstance(module, nnkit.Router):
                    module.expert_counts.zero_()
        self.optimizer.step()
        self.optimizer.zero_grad()

        measured = {"loss": self.ranks.sum(loss.detach()), "norm": self.optimizer.grad_norm}
        if loads := self.optimizer.expert_load.values():
            layers = nnkit.ExpertLoad(torch.stack([load.counts for load in loads]))
            measured |= {"max_violation": layers.max_violation.max(), "expert_load": layers.counts}
        return measured

    def loss(self, batch: Tensor) -> Tensor:
        model = self.replica if self.model.training else self.model
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    def evaluate(self) -> Row:
        """The held-out loss and, with mHC, how much the residual path amplifies; near 1 is healthy."""
        with self._evaluating():
            whole = self.corpus.held_out_batches(self.settings.batch_size, self.settings.eval_batches)
            batches, shares = zip(*map(self.ranks.share, whole), strict=True)
            row = {"held_out_loss": torch.stack([self.loss(batch) for batch in batches]).mean().item()}
            if self.settings.mhc:
                row["forward_gain"], row["backward_gain"] = nnkit.amax_gain(self.model, batches[0][:, :-1])
        means = self.ranks.sum(torch.tensor(list(row.values()), dtype=torch.float64) * shares[0])
        return dict(zip(row, means.tolist(), strict=True))

    def sample(self, length: int) -> tuple[bytes, bytes]:
        """A piece of the held-out text, and the model's continuation of it."""
        prompt = self.corpus.held_out[: min(PROMPT_BYTES, self.settings.seq_len)].long()
        sampler = nnkit.TopKSampler(top_k=10, temperature=0.8)
        graph = graphs.why_not(self.settings, self.device) is None
        with self._evaluating():
            decoder = Decoder(self.model, sampler, seed=self.settings.seed, graph=graph)
            continuation = decoder.generate(prompt.unsqueeze(0), length)[0]
        return bytes(prompt.tolist()), bytes(continuation.tolist())

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.model.eval()
        # Compiling the model again would take longer than these few passes do.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": self.history,
            "text_digest": self.corpus.digest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["text_digest"] != self.corpus.digest:
            raise UserError("--resume: the text is not the one that the run started with; give the same --data")
        if not state["history"]:
            return
        self.model.load_state_dict(state["model"])
        saved = state.get("optimizer") or recipe.merged_state(state["optimizers"], self.model, self.optimizer)
        self.optimizer.load_state_dict(saved)
        self.history = state["history"]


def train(trainer: Trainer, folder: RunFolder, flags: argparse.Namespace) -> list[float]:
    """Train until `flags.steps` or Ctrl-C, and save. Returns the seconds that each step took."""
    durations, ranks = [], trainer.ranks
    bar = tqdm(initial=len(trainer.history), total=flags.steps, unit="step", mininterval=0.5)
    with _deferred_signals() as stop, bar:
        finished = len(trainer.history) == flags.steps
        while not finished:
            start = time.perf_counter()
            row = trainer.step()
            durations.append(time.perf_counter() - start)
            if row["step"] == 1 or row["step"] % trainer.settings.eval_every == 0:
                row.update(trainer.evaluate())
            if ranks.is_first:
                folder.append_metrics(row)
            bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
            bar.update()

            finished = row["step"] == flags.steps or ranks.any(stop.is_set())
            if finished or row["step"] % flags.checkpoint_every == 0:
                if ranks.is_first:
                    if flags.checkpoint:
                        folder.save_checkpoint(command_line.record(flags, trainer.settings) | trainer.state_dict())
                    folder.write_plot(trainer.history)
                # A rank that went ahead and failed would cut the save short.
                ranks.wait()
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


def start(flags: argparse.Namespace, ranks: Ranks, held: contextlib.ExitStack) -> tuple[Trainer, RunFolder]:
    """Build or restore the run. Nothing is written until every check has passed."""
    saved = None
    if flags.resume:
        folder = RunFolder.find(flags.out)
        if ranks.is_first:
            folder.lock(held)
        saved = folder.load_checkpoint()
    settings = command_line.complete(flags, saved)
    if saved is not None and flags.steps < len(saved["history"]):
        raise UserError(f"--steps {flags.steps}: the run is already at step {len(saved['history'])}")
    if settings.host_tables and ranks.size > 1:
        raise UserError("--host-tables: DistributedDataParallel cannot average their sparse gradients; use one rank")
    if flags.graph and ranks.launched:
        raise UserError("--graph: the ranks' exchanges are not captured; start without torchrun")
    if flags.graph and (reason := graphs.why_not(settings, flags.device)):
        raise UserError(f"--graph: {reason}")
    flags.device = ranks.connect(flags.device)
    backend = nnkit.backend_for(flags.device)

    flags.follow_links = saved is None or saved["follow_links"]
    corpus = Corpus(load_text(flags.data, flags.encoding, flags.follow_links), settings.seq_len, flags.device)
    first_step = len(saved["history"]) if saved else 0
    if not ranks.agree((corpus.digest, settings, first_step, flags.steps, flags.checkpoint_every)):
        raise UserError("expected every rank to find the same text, flags and checkpoint, but they differ")
    try:
        trainer = Trainer(settings, corpus, flags.device, flags.recompute, ranks, flags.graph)
    except (ValueError, MemoryError, RuntimeError) as error:
        # torch reports a CPU's lack of memory as a plain RuntimeError.
        if not settings.engram or not any(cause in str(error) for cause in ("table_size", "allocate")):
            raise
        reason = str(error).splitlines()[0]
        raise UserError(
            f"cannot build the model with --engram-table-size {settings.engram_table_size}: {reason}"
        ) from None
    if flags.backend == "tilelang":
        # It has kernels for only some ops. One token finds any that it lacks.
        with torch.no_grad():
            trainer.model(corpus.held_out[None, :1].long())
    if flags.compile:
        trainer.model.compile(fullgraph=True, dynamic=False)
    if saved is not None:
        trainer.load_state_dict(saved)

    ranks.wait()
    if saved is None:
        # Only the first rank writes.
        folder = RunFolder.create(flags.out, held) if ranks.is_first else RunFolder(Path(os.devnull))
        if ranks.is_first:
            folder.save_checkpoint(command_line.record(flags, settings) | {"history": [], "text_digest": corpus.digest})
    elif ranks.is_first and not trainer.history:
        folder.begin()
    elif ranks.is_first:
        # A killed run has written rows beyond its checkpoint.
        folder.write_metrics(trainer.history)

    print(report.describe_model(trainer.model, settings, flags.device))
    print(f"Backend: {backend}")
    if ranks.size > 1:
        print(f"Ranks: {ranks.size}, which share each batch")
    print(f"Text: {corpus.size:,} bytes; {settings.batch_size} x {settings.seq_len} a step")
    print(f"Folder: {folder.path}" + (f", resuming after step {len(trainer.history)}" if saved else ""), flush=True)
    return trainer, folder


def run(flags: argparse.Namespace, ranks: Ranks, held: contextlib.ExitStack) -> int:
    trainer, folder = start(flags, ranks, held)
    durations = train(trainer, folder, flags)
    first, last = trainer.history[0], trainer.history[-1]
    if last["step"] < flags.steps:
        outcome = f"Continue with --resume --out {shlex.quote(str(folder.path))}"
        print(f"Stopped after step {last['step']}. {outcome if flags.checkpoint else 'Nothing saved: --no-checkpoint'}")
        # torchrun ends the other ranks as soon as one exits with this status.
        sys.stdout.flush()
        ranks.wait()
        return EXIT_INTERRUPTED

    # This comes after the checkpoint, so that an extended run has no row that an unbroken one lacks.
    if "held_out_loss" not in last:
        last.update(trainer.evaluate())
    if not ranks.is_first:
        return 0
    folder.write_metrics(trainer.history)
    folder.write_plot(trainer.history)
    folder.start.unlink(missing_ok=True)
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
    with launched() as ranks:
        try:
            flags = command_line.parse(argv)
            with nnkit.use_backend(flags.backend), contextlib.ExitStack() as held:
                return run(flags, ranks, held)
        except KeyboardInterrupt:
            return ranks.fail("", EXIT_INTERRUPTED)
        except torch.OutOfMemoryError:
            remedy = "drop --graph, or lower" if flags.graph else "lower"
            message = f"the device is out of memory; {remedy} --batch-size, --seq-len or --engram-table-size"
        except (UserError, OSError) as error:
            message = str(error)
        except ValueError as error:
            if not str(error).startswith(f"backend {flags.backend!r} cannot run"):
                raise
            message = f"--backend: {error}"
        return ranks.fail(f"error: {message}\n", EXIT_ERROR)


if __name__ == "__main__":
    sys.exit(main())
