"""The example's text loading: files as people save them, and the batches cut from them."""

import codecs
import sys
import unicodedata
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

from tiny import UserError
from tiny.text import Corpus, load_text

TEXT = "Dear Zoë,\n\n\tthe “café” costs 3 €.\n"
CPU = torch.device("cpu")
SAVED_FORMS = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "crlf converted twice": TEXT.replace("\n", "\r\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32-le": codecs.BOM_UTF32_LE + TEXT.encode("utf-32-le"),
    "utf-32-be": codecs.BOM_UTF32_BE + TEXT.encode("utf-32-be"),
    "decomposed accents": unicodedata.normalize("NFD", TEXT).encode(),
    "no last newline": TEXT.rstrip().encode(),
    "blank lines around": f"\n{TEXT}\n\n".encode(),
    "ctrl-z": TEXT.encode() + b"\x1a",
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    return write


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_reads_as_the_clean_text(write, form):
    assert load_text([write("a.txt", SAVED_FORMS[form])]) == TEXT.encode()


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("cp1252", r"a\.txt, line 3: byte 0xeb .* --encoding"),
        ("utf-16-le", r"a\.txt is binary, or UTF-16 .*--encoding"),
    ],
)
def test_an_unmarked_encoding_is_refused_until_it_is_named(write, encoding, message):
    path = write("a.txt", f"To\r\nher\r\n{TEXT}".encode(encoding))
    with pytest.raises(UserError, match=message):
        load_text([path])
    assert load_text([path], encoding) == f"To\nher\n{TEXT}".encode()


def test_a_named_encoding_spares_files_that_show_their_own(write, tmp_path):
    for encoding in ("cp1252", "utf-8", "utf-16"):
        write(f"{encoding}.txt", TEXT.encode(encoding))
    assert load_text([tmp_path], "cp1252") == 3 * TEXT.encode()


def test_a_folder_gives_its_visible_text_files_in_name_order(write, tmp_path, capsys):
    files = {
        "b.md": b"second",
        "a.txt": b"first",
        "sub/README": b"third",
        "empty.txt": b"",
        "photo.png": b"\x89PNG\r\n\x1a\n\0\0",
        ".hidden": b"no",
        ".git/config": b"no",
        "runs/1/metrics.jsonl": b"no",
    }
    for name, content in files.items():
        write(name, content)
    assert load_text([tmp_path]) == b"first\nsecond\nthird\n"
    assert "photo.png is binary" in capsys.readouterr().err


def test_text_in_a_folder_is_never_skipped_for_its_encoding(write, tmp_path):
    write("a.txt", TEXT.encode())
    write("b.txt", TEXT.encode("cp1252"))
    with pytest.raises(UserError, match=r"b\.txt, line 1"):
        load_text([tmp_path])


def test_the_default_text_is_the_standard_library():
    assert b"class ArgumentParser(" in load_text([])


def test_training_batches_cover_all_but_the_held_out_text():
    corpus = Corpus(bytes(range(200)), 4, CPU)
    batch = corpus.training_batch(4000, seed=0, step=1)
    assert torch.equal(batch, batch[:, :1] + torch.arange(5))
    assert batch.unique().tolist() == list(range(190))
    assert torch.cat(corpus.held_out_batches(2, 3)).unique().tolist() == list(range(190, 200))


def test_a_batch_is_decided_by_its_seed_and_step():
    corpus = Corpus(bytes(range(200)), 4, CPU)
    batches = [corpus.training_batch(8, seed, step) for seed, step in [(1, 2), (1, 3), (2, 2), (2, 1), (1, 2)]]
    assert [torch.equal(batch, batches[0]) for batch in batches[1:]] == [False, False, False, True]


def test_the_shortest_text_is_two_windows():
    assert Corpus(bytes(range(10)), 4, CPU).training_batch(1, 0, 1).tolist() == [[0, 1, 2, 3, 4]]
    with pytest.raises(UserError, match=r"9 bytes.* at least 10"):
        Corpus(bytes(range(9)), 4, CPU)


def test_linked_subfolders_are_read_once(write, tmp_path, capsys):
    write("data/a.txt", b"a")
    write("elsewhere/b.txt", b"b")
    links = {"data/first": "elsewhere", "data/second": "elsewhere", "elsewhere/back": "data", "data/gone": "nowhere"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert load_text([tmp_path / "data"]) == b"a\nb\n"
    assert "gone is a link to nothing" in capsys.readouterr().err
