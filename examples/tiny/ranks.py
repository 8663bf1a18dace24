"""The processes that torchrun starts: how they share a batch, and how they end together."""

import contextlib
import os
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tiny import UserError

_WATCH_EVERY_S = 0.2
_HEAD_START_S = 1


class Ranks:
    """This process's place among the others. `Ranks()` is a process alone, for which nothing here has any effect."""

    def __init__(self, store: dist.Store | None = None, rank: int = 0, size: int = 1) -> None:
        self._store, self.rank, self.size, self.is_first = store, rank, size, rank == 0

    @property
    def launched(self) -> bool:
        """Whether torchrun started this process."""
        return self._store is not None

    def connect(self, device: torch.device) -> torch.device:
        """Form the process group, and return this rank's device of `device`'s kind."""
        if self._store is None:
            return device
        # Flags and other host values travel by gloo, so that reading them does not wait for an accelerator.
        backend = "gloo"
        if device.type != "cpu":
            device = own_device(device, int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
            if device.type not in dist.Backend.default_device_backend_map:
                raise UserError(f"--device: torch.distributed has no backend for {device.type}; use --device cpu")
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
            torch.accelerator.set_device_index(device)
        dist.init_process_group(backend, store=self._store, rank=self.rank, world_size=self.size)
        return device

    def replicate(self, model: nn.Module) -> nn.Module:
        """The model to call in training: its backward averages the gradients over the ranks."""
        if self._store is None:
            return model
        # Otherwise a compiled model is cut into a graph for each bucket of gradients.
        torch._dynamo.config.optimize_ddp = False
        with warnings.catch_warnings():
            # Newer releases rename the argument. Every rank works out the same buffers, so none need be sent.
            warnings.filterwarnings("ignore", ".*broadcast_buffers")
            return DistributedDataParallel(model, broadcast_buffers=False)

    def share(self, batch: Tensor) -> tuple[Tensor, float]:
        """This rank's sequences, and their fraction of the batch.

        A rank that is left without any must still join in backward, so it repeats the first at a fraction of 0.
        """
        own = batch[self.rank :: self.size]
        return own if len(own) else batch[:1], len(own) / len(batch)

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self._store is not None:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        return bool(self.sum(torch.tensor(int(flag))))

    def wait(self) -> None:
        """Return once every rank has got here."""
        self.any(False)

    def agree(self, value: object) -> bool:
        """Whether every rank has this value."""
        values = [value] * self.size
        if self._store is not None:
            dist.all_gather_object(values, value)
        return all(other == value for other in values)

    def fail(self, message: str, status: int) -> int:
        """Print `message` and return `status`. Under torchrun, print only the first failure and end every rank."""
        if self._store is None:
            sys.stderr.write(message)
            return status
        # Most failures strike every rank, and the first prints them below its progress bar.
        time.sleep(0 if self.is_first else _HEAD_START_S)
        # One rank's failure makes the collectives of the others fail too.
        if self._store.add("failures", 1) == 1:
            os.write(2, message.encode(errors="backslashreplace"))
            self._store.set("status", str(status))
        self._exit_as_told()

    def _watch(self, finished: threading.Event) -> None:
        """An accelerator's collective does not notice that a peer has gone, and would wait for its time-out."""
        assert self._store is not None
        try:
            while not finished.wait(_WATCH_EVERY_S):
                if self._store.check(["status"]):
                    self._exit_as_told()
        except dist.DistError:
            # torchrun was killed, and its store went with it.
            os._exit(1)

    def _exit_as_told(self) -> NoReturn:
        assert self._store is not None
        status = int(self._store.get("status"))
        sys.stdout.flush()
        # An orderly exit would wait for the collectives that are under way.
        os._exit(status)


def own_device(device: torch.device, local_rank: int, local_size: int) -> torch.device:
    if device.index is not None:
        if local_size > 1:
            raise UserError(f"--device: each rank takes its own device, so expected {device.type}, got {device}")
        return device
    if (count := torch.accelerator.device_count()) < local_size:
        raise UserError(
            f"expected a {device.type} device for each of this machine's {local_size} ranks, got {count}; "
            "lower --nproc-per-node, or add --device cpu"
        )
    return torch.device(device.type, local_rank)


@contextlib.contextmanager
def launched() -> Iterator[Ranks]:
    """The ranks that torchrun has started, if it has. All but the first fall silent."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Ranks()
        return
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun's store outlives a restart of its workers.
    ranks = Ranks(dist.PrefixStore(f"train_tiny/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store), rank, size)
    if not ranks.is_first:
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (for the rest of the process)
    finished = threading.Event()
    watcher = threading.Thread(target=ranks._watch, args=[finished])
    watcher.start()
    try:
        yield ranks
    except Exception:
        ranks.fail(f"On rank {rank}: {traceback.format_exc()}", 1)
    finally:
        finished.set()
        watcher.join()
    if dist.is_initialized():
        dist.destroy_process_group()
