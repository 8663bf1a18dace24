"""Ascend 950's limits. TileLang lowers a kernel that exceeds them without a word."""

from collections.abc import Iterable

BUFFER_BYTES = 248 * 1024
# SIMT code takes 32 KiB of the buffer as its data cache.
SIMT_BUFFER_BYTES = 216 * 1024
SIMT_THREADS = 1024
COPY_ALIGNMENT = 32


def check(kernel: str, buffer_bytes: int, threads: int, copied_rows: Iterable[tuple[str, int]]) -> None:
    """Refuse a kernel that a vector core cannot run. `copied_rows` names the copied operands, with a row's bytes."""
    refusal = f"the kernel {kernel} does not fit an Ascend vector core: expected"
    if buffer_bytes > BUFFER_BYTES:
        raise ValueError(f"{refusal} at most {BUFFER_BYTES} bytes of on-chip buffer, got {buffer_bytes}")
    if threads and buffer_bytes > SIMT_BUFFER_BYTES:
        raise ValueError(f"{refusal} at most {SIMT_BUFFER_BYTES} bytes of buffer in SIMT code, got {buffer_bytes}")
    if threads > SIMT_THREADS:
        raise ValueError(f"{refusal} at most {SIMT_THREADS} SIMT threads, got {threads}")
    for name, size in copied_rows:
        if size % COPY_ALIGNMENT:
            raise ValueError(f"{refusal} copies in multiples of {COPY_ALIGNMENT} bytes, got rows of {size} for {name}")
