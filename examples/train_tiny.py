"""Train a small language model with nnkit. The model is in tiny/model.py, and the manual in docs/training.md."""

import os

# By default idle threads spin, which stalls every step while another program wants a core. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import argparse
import contextlib
import dataclasses
import json
import math
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from tiny import UserError, one_line_errors, report
from tiny.flags import parse, settings_from
from tiny.model import Transformer, generate, optimizer_for
from tiny.run_folder import Row, RunFolder
from tiny.settings import Settings
from torch import Tensor
from tqdm import tqdm

import nnkit
from nnkit.data import Corpus, Tokenizer, python_sources

RANK, RANKS = (
    (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "TORCHELASTIC_RUN_ID" in os.environ else (0, 1)
)


def summed(tensor: Tensor) -> Tensor:
    """Over torchrun's ranks, in place. It returns once all of them have got here."""
    if RANKS > 1:
        dist.all_reduce(tensor)
    return tensor


class Trainer:
    """The model, its optimizer and one row of metrics for each step so far. Every rank holds the same."""

    def __init__(
        self, settings: Settings, corpus: Corpus, device: torch.device, recompute: bool = False, graph: bool = False
    ) -> None:
        self.settings, self.corpus, self.device, self.history = settings, corpus, device, list[Row]()
        torch.manual_seed(settings.seed)
        with device:
            self.model = Transformer(settings, corpus.tokenizer, recompute)
        self.replica: Any = torch.nn.parallel.DistributedDataParallel(self.model) if RANKS > 1 else self.model
        self.optimizer = optimizer_for(self.model, settings)
        if graph and (reason := nnkit.why_not_graphed(self.model, self.model.dtype)):
            raise UserError(f"--graph: {reason}")
        self.run_update = nnkit.Graphed(self.update, device) if graph else self.update

    def step(self) -> Row:
        s, step = self.settings, len(self.history) + 1
        for group in self.optimizer.param_groups:
            group["lr"] = s.learning_rate(step)
        batch = self.corpus.training_batch(s.batch_size * s.accumulate, s.seed, step).to(self.device)
        measured: Row = {name: tensor.tolist() for name, tensor in self.run_update(batch).items()}
        if not math.isfinite((loss := measured["loss"]) + (norm := measured.pop("norm"))):
            raise UserError(f"at step {step} the loss is {loss} and the gradient's norm {norm}; try a lower --lr")
        self.history.append({"step": step, "lr": s.learning_rate(step), **measured})
        return self.history[-1]

    def update(self, batch: Tensor) -> dict[str, Any]:
        """Forward, backward and the optimizer, none of which waits for the device. Returns what they measure."""
        total, passes = torch.zeros((), device=self.device), self.passes(batch)
        for part in passes:
            with self.replica.no_sync() if RANKS > 1 and part is not passes[-1] else contextlib.nullcontext():
                loss = self.loss(part) * (len(part) / len(batch))
                # The ranks' gradients are averaged. The optimizer skips those that are NaN, so an infinite loss is too.
                (loss * torch.where(loss.isfinite(), RANKS, math.nan)).backward()
            total += loss.detach()
        self.optimizer.step()  # It also clips the gradients and balances the experts.
        self.optimizer.zero_grad()

        measured = {"loss": summed(total), "norm": self.optimizer.grad_norm}
        if loads := self.optimizer.expert_load.values():
            layers = nnkit.ExpertLoad(torch.stack([load.counts for load in loads]))
            measured |= {"max_violation": layers.max_violation.max(), "expert_load": layers.counts}
        return measured

    def passes(self, batch: Tensor) -> Sequence[Tensor]:
        """This rank's sequences, in parts that fit in memory."""
        return batch[RANK::RANKS].split(math.ceil(self.settings.batch_size / RANKS))

    def loss(self, batch: Tensor) -> Tensor:
        return (self.replica if torch.is_grad_enabled() else self.model)(batch[:, :-1], batch[:, 1:])

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")  # Compiling again would take longer than these few passes do.
    def evaluate(self) -> Row:
        """The held-out loss and, with mHC, how much the residual path amplifies; near 1 is healthy."""
        s = self.settings
        batch = self.corpus.held_out_batch(s.batch_size * s.accumulate * s.eval_batches)
        losses = [self.loss(part) * (len(part) / len(batch)) for part in self.passes(batch.to(self.device))]
        row = {"held_out_loss": summed(torch.stack(losses).sum()).item()}
        text = "".join(map(self.corpus.tokenizer.decode, batch[:, 1:].tolist()))
        size = len(text.replace("\ufffd", "?").encode())  # A character that a window cuts counts as one byte.
        row["bits_per_byte"] = row["held_out_loss"] / math.log(2) * batch[:, 1:].numel() / max(size, 1)
        if s.mhc:
            first = batch[:1].to(self.device)
            row["forward_gain"], row["backward_gain"] = nnkit.amax_gain(self.model, first[:, :-1], first[:, 1:])
        return row

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"settings": dataclasses.asdict(self.settings), "history": self.history}
        state |= {"text_digest": self.corpus.digest, "tokenizer": self.corpus.tokenizer.definition}
        weights = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()} if self.history else {}
        return state | weights


def join_ranks(device: torch.device, run: object, held: contextlib.ExitStack) -> torch.device:
    """Returns this rank's own device. Host values travel by gloo, so that they wait for no accelerator."""
    backend = "gloo"
    if device.type != "cpu":
        if (count := torch.accelerator.device_count()) < int(os.environ["LOCAL_WORLD_SIZE"]):
            raise UserError(f"there are more ranks than {count} devices; lower --nproc-per-node, or add --device cpu")
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if not dist.is_initialized():
        dist.init_process_group(backend)
        held.callback(dist.destroy_process_group)
    torch._dynamo.config.optimize_ddp = False  # Or a compiled model is cut into a graph for each bucket of gradients.
    runs = [run] * RANKS
    dist.all_gather_object(runs, run)
    if runs != [run] * RANKS:
        raise UserError("expected every rank to find the same text, flags and checkpoint, but they differ")
    return device


def run(flags: argparse.Namespace, held: contextlib.ExitStack) -> int:
    # Read the flags and the checkpoint. Nothing is written to the folder until every check has passed.
    folder, device = RunFolder(flags.out, flags.resume), flags.device
    if flags.resume and RANK == 0:
        folder.claim(held, resume=True)
    saved = folder.load() if flags.resume else {}
    history = saved.get("history", [])
    s = settings_from(flags, Settings(**saved["settings"]) if saved else None, len(history))

    # Read the text.
    tokenizer = Tokenizer(saved["tokenizer"]) if saved else Tokenizer.load(s.tokenizer)
    reading = {name: getattr(s, name) for name in ("encoding", "text_field", "documents", "follow_links")}
    corpus = Corpus(s.data or python_sources(), tokenizer, s.seq_len, **reading)
    if saved and saved["text_digest"] != corpus.digest:
        raise UserError("--resume: the text is not the one that the run started with; check --data and --encoding")

    if RANKS > 1:
        if s.host_tables or flags.graph or device.index is not None:
            raise UserError("--host-tables, --graph and a --device with a number are for one rank")
        device = join_ranks(device, (corpus.digest, s, len(history)), held)

    # Build the model.
    description = report.describe_model(s, tokenizer, device)
    trainer = Trainer(s, corpus, device, flags.recompute, flags.graph)
    if flags.backend == "tilelang":
        trainer.evaluate()  # It declines some models, such as 16-bit ones on a CPU, and this finds out.
    if flags.compile:
        trainer.model.compile(fullgraph=True, dynamic=False)
    if history:
        trainer.model.load_state_dict(saved.pop("model"))
        trainer.optimizer.load_state_dict(saved.pop("optimizer"))
    trainer.history = history
    if RANK == 0:
        if not flags.resume:
            folder = RunFolder(flags.out, resume=False)  # Another run may have taken the number meanwhile.
            folder.claim(held, resume=False)
            folder.save(trainer.state_dict())
        folder.write_metrics(history)  # A killed run has written rows beyond its checkpoint.
        print(f"{description}\nRanks: {RANKS}, which share each batch" if RANKS > 1 else description)
        print(f"Text: {corpus.size:,} tokens; {s.batch_size * s.accumulate} x {s.seq_len} a step")
        print(f"Folder: {folder.path}, from step {len(history) + 1}", flush=True)

    # Train. Ctrl-C and SIGTERM only take note, because a step or a save cut short could not be resumed.
    signals, durations, stopped = list[int](), list[float](), False
    with contextlib.ExitStack() as loop:
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.callback(signal.signal, number, signal.signal(number, lambda number, _: signals.append(number)))
        bar = loop.enter_context(tqdm(initial=len(history), total=s.steps, unit="step", disable=RANK > 0))
        while len(history) < s.steps and not stopped:
            start, row = time.perf_counter(), trainer.step()
            durations.append(time.perf_counter() - start)
            if row["step"] == 1 or row["step"] % s.eval_every == 0:
                row.update(trainer.evaluate())
            bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
            bar.update()
            stopped = bool(summed(torch.tensor(len(signals))))
            if RANK == 0:
                with folder.metrics.open("a") as file:
                    print(json.dumps(row), file=file)
                if stopped or row["step"] == s.steps or row["step"] % s.checkpoint_every == 0:
                    if flags.checkpoint:
                        folder.save(trainer.state_dict())
                    folder.write_plot(history)
        bar.close()
        if len(history) < s.steps and RANK == 0:
            outcome = f"Continue with --resume --out {shlex.quote(str(folder.path))}"
            print(f"Stopped after step {len(history)}.", outcome if flags.checkpoint else "Nothing saved.", flush=True)
        summed(torch.zeros(()))  # A rank that ended now would make torchrun cut the save short.
    if len(history) < s.steps:
        return 130

    # Sum up. This evaluation follows the checkpoint, so that an extended run has no row that an unbroken one lacks.
    history[-1].update(trainer.evaluate())
    if RANK == 0:
        folder.write_metrics(history)
        folder.write_plot(history)
        folder.start.unlink(missing_ok=True)
        print(*report.summary(trainer.model, s, history, durations, RANKS), f"Wrote {folder.path}", sep="\n")
    if RANK == 0 and s.sample_bytes:
        prompt = corpus.held_out_batch(1)[0, : min(s.seq_len, 64)].tolist()
        length = math.ceil(s.sample_bytes * len(prompt) / max(len(tokenizer.decode(prompt).encode()), len(prompt)))
        with torch.compiler.set_stance("force_eager"):
            tokens = islice(generate(trainer.model, prompt, nnkit.TopKSampler(10, temperature=0.8), s.seed), length)
            text = report.printable(tokenizer.decode([*prompt, *tokens]))
        print(f"\nSample (the first {len(prompt)} tokens are a held-out prompt):\n{text}")
    return 0


@one_line_errors
def main(argv: Sequence[str] | None = None) -> int:
    flags = parse(argv)
    with nnkit.use_backend(flags.backend), contextlib.ExitStack() as held:
        try:
            return run(flags, held)
        except (torch.OutOfMemoryError, MemoryError):
            remedy = "halve --batch-size and double --accumulate, shrink the model, or drop any --graph"
            raise UserError(f"{flags.device} is out of memory; {remedy}") from None


if __name__ == "__main__":
    sys.exit(main())
