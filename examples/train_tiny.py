"""Train a small language model with nnkit's mHC, Engram, MoE and Sinkhorn optimizer.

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
from tiny import UserError, command_line, graphs, report
from tiny.decoding import Decoder
from tiny.model import Transformer
from tiny.ranks import Ranks, launched
from tiny.readback import start_reading
from tiny.run_folder import Row, RunFolder
from tiny.settings import Settings
from tiny.text import Corpus, load_text
from torch import Tensor, nn
from tqdm import tqdm

import nnkit

ENGRAM_LR_SCALE = 5
PROMPT_BYTES = 64
EXIT_ERROR, EXIT_INTERRUPTED = 2, 130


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


class Trainer:
    """The model, its optimizers and one row of metrics for each step so far. Every rank holds the same."""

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
        # Listed once, because a step is bound by the host, and walking the model takes its time.
        self.parameters = list(self.model.parameters())
        self.routers: Any = nn.ModuleList(module for module in self.model.modules() if isinstance(module, nnkit.Router))
        self.optimizers = build_optimizers(self.model, settings, device)
        self.history: list[Row] = []
        self.replayed = graphs.ReplayedGradients(self.gradients, self.parameters) if graph else None

    def step(self) -> Row:
        step = len(self.history) + 1
        lr = self.settings.learning_rate(step)
        batch = self.corpus.training_batch(self.settings.batch_size, self.settings.seed, step)
        measured = self.update(lr, (self.replayed or self.gradients)(batch))
        value, size = measured.pop("loss"), measured.pop("norm")
        if not math.isfinite(value + size):
            raise UserError(f"at step {step} the loss is {value} and the gradient's norm {size}; try a lower --lr")
        row = {"step": step, "loss": value, "lr": lr, **measured}
        self.history.append(row)
        return row

    def gradients(self, whole_batch: Tensor) -> dict[str, Tensor]:
        """Forward, backward, clipping and balancing, none of which waits for the device. Returns what they measure."""
        batch, share = self.ranks.share(whole_batch)
        loss = self.loss(batch) * share
        # DistributedDataParallel averages the ranks' gradients, and the batch's is their sum.
        (loss * self.ranks.size).backward()
        norm = nnkit.clip_grad_norm_(self.parameters, 1.0)
        balance = self.balance(is_idle=share == 0) if self.settings.moe else {}
        return {"loss": self.ranks.sum(loss.detach()), "norm": norm, **balance}

    def update(self, lr: float, measurements: dict[str, Tensor]) -> Row:
        """Step the optimizers if the loss and the norm are finite, and read the measurements in the step's one wait."""
        read = start_reading(measurements)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"]
        # A fused AdamW can skip its own update, as it does for GradScaler. So it keeps the device busy during the wait.
        guarded = [optimizer for optimizer in self.optimizers if optimizer.defaults.get("fused")]
        for optimizer in guarded:
            vars(optimizer)["found_inf"] = (~(measurements["loss"] + measurements["norm"]).isfinite()).float()
            optimizer.step()
        measured = read()
        for optimizer in self.optimizers:
            if optimizer not in guarded and math.isfinite(measured["loss"] + measured["norm"]):
                optimizer.step()
            optimizer.zero_grad()
        return measured

    def balance(self, is_idle: bool) -> dict[str, Tensor]:
        """Move the routers' biases towards the experts that were idle in this step, and measure its load."""
        if is_idle:
            for router in self.routers:
                router.expert_counts.zero_()
        loads = nnkit.balance_experts(self.routers, self.settings.balance_rate, group=self.ranks.group).values()
        layers = nnkit.ExpertLoad(torch.stack([load.counts for load in loads]))
        return {"max_violation": layers.max_violation.max(), "expert_load": layers.counts}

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
        if not state["history"]:
            return
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            # The run may have started on a kind of device that has a fused AdamW, or lacks one.
            own = {"fused": optimizer.defaults["fused"]} if "fused" in optimizer.defaults else {}
            optimizer.load_state_dict(saved | {"param_groups": [group | own for group in saved["param_groups"]]})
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
