import pickle
from functools import reduce
from operator import xor

import pytest
import torch
from torch.distributed import checkpoint as dcp

import nnkit
from nnkit import NgramHash


def hash_by_hand(hasher, ids, mask, documents, token_map):
    """One sequence's rows [layer][position][column], in Python's integers."""
    windows = []
    for position in range(len(ids)):
        window = []
        for earlier in range(position, max(position - hasher.max_ngram, -1), -1):
            if not mask[earlier] or documents[earlier] != documents[position]:
                break
            window.append(ids[earlier])
        window += [hasher.pad_id] * (hasher.max_ngram - len(window))
        windows.append([token_map[token] for token in window])

    def row(window, multipliers, primes, column):
        order = column // hasher.heads + 2
        mixed = reduce(xor, (window[back] * multipliers[back] for back in range(order)))
        return mixed % primes[column] + sum(primes[:column])

    layers = zip(hasher.multipliers.tolist(), hasher.vocab_sizes.flatten(1).tolist(), strict=True)
    return [[[row(w, a, primes, c) for c in range(len(primes))] for w in windows] for a, primes in layers]


def sequences(device):
    ids = torch.randint(50, (3, 24), device=device)
    mask = torch.rand(3, 24, device=device) < 0.85
    # Ids alternate, so documents with equal ids lie within one n-gram's reach.
    documents = (torch.rand(3, 24, device=device) < 0.3).cumsum(-1) % 2
    return ids, mask, documents


@pytest.mark.tilelang
def test_matches_deepseek_v41(backend, device):
    token_map = torch.arange(129280).clamp(max=99091)
    hasher = NgramHash(129280, 16_000_000, layers=(1, 14), max_ngram=4, token_map=token_map, device=device)
    assert hasher.num_rows == (384_006_168, 384_016_682)
    assert hasher.vocab_sizes.flatten(1)[:, [0, -1]].tolist() == [[16000057, 16000463], [16000477, 16000889]]
    assert hasher.multipliers.tolist() == [
        [76632096046245, 4839876093313, 35959672319349, 73987337458391],
        [67716810739261, 51510806800915, 30921347202721, 82619226485591],
    ]
    rows = hasher(torch.tensor([[400, 300, 200, 100]], device=device))
    assert (rows.shape, rows.dtype) == ((2, 1, 4, 24), torch.int32)
    assert rows[0, 0, -1, [0, 8, 16]].tolist() == [12013311, 139496094, 268309477]


@pytest.mark.parametrize(
    ("ids", "multipliers", "expected"),
    [([5, 2], [11, 13], 45), ([3, 0], [2**62, 1], (3 * 2**62 - 2**64) % 101)],
    ids=["the first multiplier is the current token's", "a product that wraps is still reduced upwards"],
)
@pytest.mark.tilelang
def test_worked_rows(backend, device, ids, multipliers, expected):
    arguments = (torch.tensor(values, device=device) for values in ([ids], [multipliers], [[[101]]], [[0]]))
    assert nnkit.ops.engram_hash(*arguments).item() == expected


@pytest.mark.parametrize("max_ngram", [2, 4])
@pytest.mark.tilelang
def test_padding_documents_and_the_token_map(backend, device, max_ngram):
    token_map = torch.randint(3, 30, (50,)).tolist()
    hasher = NgramHash(50, 1000, layers=(0, 5), max_ngram=max_ngram, heads=2, token_map=token_map, device=device)
    ids, mask, documents = sequences(device)
    rows = hasher(ids.where(mask, -100), mask=mask, document_ids=documents)
    for b in range(len(ids)):
        expected = hash_by_hand(hasher, ids[b].tolist(), mask[b].tolist(), documents[b].tolist(), token_map)
        assert rows[:, b].tolist() == expected


@pytest.mark.parametrize("pieces", [[1] * 6 + [18], [5, 0, 2, 1, 16]])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.tilelang
def test_pieces_equal_one_pass(backend, device, pieces, packed):
    hasher = NgramHash(50, 1000, max_ngram=4, heads=2, device=device)
    ids, mask, documents = sequences(device)
    cache = hasher.new_cache(3)
    parts = [
        hasher(i, mask=m, document_ids=d if packed else None, cache=cache)
        for i, m, d in zip(*(tensor.split(pieces, 1) for tensor in (ids, mask, documents)), strict=True)
    ]
    assert torch.equal(torch.cat(parts, 2), hasher(ids, mask=mask, document_ids=documents if packed else None))


def test_decoding_without_document_ids_continues_the_last_document(backend, device):
    hasher = NgramHash(50, 1000, max_ngram=4, device=device)
    ids, documents = torch.tensor([[7, 8, 9, 10], [3, 3, 4, 4]], device=device)
    cache = hasher.new_cache()
    hasher(ids[:3], document_ids=documents[:3], cache=cache)
    assert torch.equal(hasher(ids[3:], cache=cache), hasher(ids[2:])[:, 1:])


def test_a_token_map_survives_the_meta_device():
    token_map = torch.arange(50) // 2
    with torch.device("meta"):
        hasher = NgramHash(50, 100, token_map=token_map)
    hasher.to_empty(device="cpu").reset_parameters()
    torch.testing.assert_close(hasher.state_dict(), NgramHash(50, 100, token_map=token_map).state_dict())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("table_size", 2**28),
        ("layers", ()),
        ("layers", (1, 1)),
        ("layers", 1),
        ("max_ngram", 1),
        ("pad_id", 50),
        ("token_map", [0] * 49),
        ("token_map", [-1] * 50),
        ("token_map", torch.zeros(50)),
    ],
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises((ValueError, TypeError), match=f"^{name}: expected"):
        NgramHash(**{"vocab_size": 50, "table_size": 100, name: value})


@pytest.mark.tilelang
def test_bad_inputs_leave_the_cache_alone(cpu_backend):
    hasher = NgramHash(50, 100)
    cache = hasher.new_cache(1)
    with pytest.raises(ValueError, match="input_ids: expected ids from 0 to 49, got 50"):
        hasher(torch.tensor([[1, 50]]), cache=cache)
    with pytest.raises(ValueError, match=r"cache\.history: expected shape"):
        hasher(torch.tensor([[1], [2]]), cache=cache)
    torch.testing.assert_close(cache, hasher.new_cache(1))


@pytest.mark.parametrize(
    ("name", "size", "offset"), [("vocab_sizes", 0, 0), ("offsets", 7, -1), ("offsets", 7, 2**31 - 6)]
)
@pytest.mark.tilelang
def test_columns_that_no_table_can_hold_are_refused(cpu_backend, name, size, offset):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        nnkit.ops.engram_hash(*map(torch.tensor, ([[1, 2]], [[3, 5]], [[[size]]], [[offset]])))


@pytest.mark.tilelang
def test_the_last_row_of_the_largest_table(backend, device):
    arguments = ([[6, 0]], [[1, 1]], [[[7]]], [[2**31 - 7]])
    assert nnkit.ops.engram_hash(*(torch.tensor(values, device=device) for values in arguments)).item() == 2**31 - 1


@pytest.mark.tilelang
def test_any_int64_ids_and_multipliers(backend, device):
    def extremes(*shape):
        values = torch.randint(-(2**63), 2**63 - 1, shape, device=device)
        return values.where(torch.rand(shape, device=device) < 0.8, -(2**63))

    ids, multipliers = extremes(40, 2), extremes(1, 2) | 1
    sizes = torch.tensor([[[1, 2, 3, 16000057, 2**31]]], device=device)
    rows = nnkit.ops.engram_hash(ids, multipliers, sizes, torch.zeros_like(sizes[0]))
    a, b = multipliers[0].tolist()
    signed = [((t * a ^ u * b) + 2**63) % 2**64 - 2**63 for t, u in ids.tolist()]
    assert rows[0].tolist() == [[mixed % size for size in sizes.flatten().tolist()] for mixed in signed]


def test_offsets_lay_columns_end_to_end(device):
    sizes = torch.tensor([[[3, 5], [7, 11]], [[2**31 - 3, 1], [1, 1]]], device=device)
    offsets = nnkit.engram_offsets(sizes)
    assert offsets.dtype == torch.int32
    assert offsets.tolist() == [[0, 3, 8, 15], [0, 2**31 - 3, 2**31 - 2, 2**31 - 1]]


@pytest.mark.parametrize("sizes", [[[[2**31, 1]]], [[[2**62] * 4]], [[[3, 0]]], [[3, 5]], [[[3.0]]]])
def test_offsets_of_impossible_tables_are_refused(sizes):
    with pytest.raises((ValueError, TypeError), match=r"^vocab_sizes: expected"):
        nnkit.engram_offsets(torch.tensor(sizes))


def test_the_kernels_decline_very_long_ngrams(triton_backend, device):
    with pytest.raises(ValueError, match="n-grams of up to 32 tokens, got 33"):
        NgramHash(50, 10, max_ngram=33, heads=1, device=device)(torch.zeros(1, 2, dtype=torch.int64, device=device))


@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        ({"pad_id": 0}, {}, "pad_id=2, got pad_id=0"),
        ({}, {"pad_id": 0}, "pad_id=0, got pad_id=2"),
        ({"pad_id": 1}, {"pad_id": 0}, "pad_id=0, got pad_id=1"),
        ({"table_size": 100}, {}, "table_size=31, got columns from 101 rows up"),
    ],
)
def test_a_state_saved_under_other_settings_is_refused(saved, own, message):
    hasher, ids = NgramHash(16, 31, **own), torch.randint(16, (9,))
    state, before = NgramHash(**{"vocab_size": 16, "table_size": 31, "layers": (5,)} | saved).state_dict(), hasher(ids)
    # safetensors keeps the tensors alone.
    for form in (state, dict(state)) if saved else (state,):
        with pytest.raises(RuntimeError, match=f"expected a state saved with {message}"):
            hasher.load_state_dict(form, strict=False)
    assert torch.equal(hasher(ids), before)


def test_num_rows_follows_loaded_columns_of_the_users_own():
    saved, hasher = NgramHash(16, 31, heads=1), NgramHash(16, 31, heads=1)
    saved.vocab_sizes.fill_(64)
    saved.offsets.copy_(nnkit.engram_offsets(saved.vocab_sizes))
    hasher.load_state_dict(saved.state_dict())
    assert hasher.num_rows == (128,)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("pad_id", [2, 0])
def test_what_was_stored_without_its_pad_id_still_loads(pad_id, tmp_path):
    old, ids = NgramHash(16, 31, layers=(5,), pad_id=pad_id), torch.randint(16, (9,))
    del old.padding
    old._version = 1
    copied, assigned, restored = (NgramHash(16, 31, pad_id=pad_id, device=each) for each in ("cpu", "meta", "cpu"))
    copied.load_state_dict(old.state_dict())
    assigned.load_state_dict(old.state_dict(), assign=True)
    dcp.save(old.state_dict(), checkpoint_id=tmp_path)
    dcp.load(
        restored.state_dict(), checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=pad_id != 2)
    )
    for hasher in (copied, assigned, restored, pickle.loads(pickle.dumps(old))):
        assert torch.equal(hasher(ids), old(ids))
        torch.testing.assert_close(hasher.state_dict(), NgramHash(16, 31, layers=(5,), pad_id=pad_id).state_dict())
