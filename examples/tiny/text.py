"""Reads text files into bytes, which are the tokens, and cuts batches from them."""

import codecs
import hashlib
import os
import re
import sys
import sysconfig
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tiny import UserError
from tiny.run_folder import RunFolder

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_HELD_OUT_SHARE = 0.05


class _NotTextError(UserError):
    pass


def load_text(sources: Sequence[Path | str], encoding: str | None = None, follow_links: bool = True) -> bytes:
    """The files and folders in `sources` as UTF-8. With none, the standard library's top-level modules."""
    if not sources:
        library = Path(sysconfig.get_path("stdlib"))
        sources = sorted(library.glob("[a-z]*.py"))
        if not sources:
            raise UserError(f"this Python has no library sources in {library}; name some text with --data")
    texts = []
    for source in map(Path, sources):
        if not source.exists():
            raise UserError(f"--data: {source} does not exist")
        text = _read_folder(source, encoding, follow_links) if source.is_dir() else _read_file(source, encoding)
        if not text:
            raise UserError(f"--data: {source} holds no text")
        texts.append(text)
    return "".join(texts).encode()


def _read_folder(folder: Path, encoding: str | None, follow_links: bool) -> str:
    texts, skipped = [], []
    for path in _visible_files(folder, follow_links):
        try:
            texts.append(_read_file(path, encoding))
        except _NotTextError as error:
            skipped.append(error)
    if skipped and not any(texts):
        raise skipped[0]
    if skipped:
        print(f"Skipped {len(skipped)} file(s) in {folder}. The first: {skipped[0]}", file=sys.stderr)
    return "".join(texts)


def _visible_files(folder: Path, follow_links: bool) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=follow_links):
        # A link may lead to a folder that has been read already, or round in a circle.
        if (place := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(place)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        # A run's own output would change the text between a start and its resume.
        outputs = RunFolder(Path(parent)).outputs()
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from (path for path in paths if (path.is_file() or not path.exists()) and path not in outputs)


def _read_file(path: Path, encoding: str | None) -> str:
    """The file's text, the same however it was saved. It ends in one newline unless it is blank."""
    if not path.exists():
        raise _NotTextError(f"{path} is a link to nothing")
    raw = path.read_bytes()
    codec = _choose_codec(raw, encoding)
    if "\0" in raw.decode(codec, errors="replace"):
        raise _NotTextError(f"{path} is binary, or UTF-16 without a byte order mark (which needs --encoding utf-16-le)")
    try:
        text = raw.decode(codec)
    except UnicodeDecodeError as error:
        line = _unix_newlines(raw[: error.start].decode(codec, errors="replace")).count("\n") + 1
        raise UserError(
            f"{path}, line {line}: byte 0x{raw[error.start]:02x} is not valid {codec}; "
            "save the file as UTF-8 or name its encoding, such as --encoding cp1252"
        ) from None
    # Files that were joined keep byte order marks inside, and DOS tools end a file with Ctrl-Z.
    text = _unix_newlines(text).replace("\ufeff", "").removesuffix("\x1a")
    return unicodedata.normalize("NFC", text).strip("\n") + "\n" if text.strip() else ""


def _choose_codec(raw: bytes, encoding: str | None) -> str:
    """`encoding` is only for files that do not show their own, so that one folder can hold both kinds."""
    for mark, codec in _BYTE_ORDER_MARKS.items():
        if raw.startswith(mark):
            return codec
    if encoding is None:
        return "utf-8"
    # Other encodings almost never form valid multi-byte UTF-8 by chance.
    shows_utf8 = not raw.isascii() and b"\0" not in raw and raw.decode(errors="ignore").encode() == raw
    return "utf-8" if shows_utf8 else encoding


def _unix_newlines(text: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", text)


class Corpus:
    """Text on the device, with its end held out. A batch is [batch_size, seq_len + 1]: inputs and their successors."""

    def __init__(self, text: bytes, seq_len: int, device: torch.device) -> None:
        window = seq_len + 1
        if len(text) < 2 * window:
            raise UserError(
                f"--data: the text has {len(text)} bytes, and training and held-out sequences of {seq_len} "
                f"need at least {2 * window}; add text or lower --seq-len"
            )
        self.size, self.digest = len(text), hashlib.sha256(text).hexdigest()
        tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(device)
        held_out_size = max(window, int(len(text) * _HELD_OUT_SHARE))
        self.training, self.held_out = tokens[:-held_out_size], tokens[-held_out_size:]
        self._offsets = torch.arange(window, device=device)

    def training_batch(self, batch_size: int, seed: int, step: int) -> Tensor:
        """It depends on the arguments alone, so a checkpoint needs no random state."""
        last_start = len(self.training) - len(self._offsets)
        starts = np.random.default_rng([seed, step]).integers(last_start, size=batch_size, endpoint=True)
        return self._windows(self.training, starts)

    def held_out_batches(self, batch_size: int, count: int) -> tuple[Tensor, ...]:
        """The same evenly spaced windows on every call."""
        starts = np.linspace(0, len(self.held_out) - len(self._offsets), batch_size * count, dtype=np.int64)
        return self._windows(self.held_out, starts).split(batch_size)

    def _windows(self, tokens: Tensor, starts: np.ndarray) -> Tensor:
        first = torch.from_numpy(starts).to(tokens.device, non_blocking=True)
        return tokens[first.unsqueeze(1) + self._offsets].long()
