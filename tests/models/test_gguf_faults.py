"""GGUF files that must be refused, and a cache that must never mislead."""

import os
import re
import struct
import sys

import numpy as np
import pytest
from models.gguf_files import (
    USUAL,
    byte_level,
    converted,
    gguf,
    random_weights,
    sentencepiece,
    write_gguf,
)

import tensorweld as tw
from tensorweld.models import CheckpointError, LanguageModel

pytest.importorskip("tokenizers", reason="it is in the models extra")


def refused(path, message):
    with pytest.raises(CheckpointError, match=re.escape(message)) as caught:
        LanguageModel(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"kind": "Q4_1"}, "the type Q4_1 of token_embd.weight is not supported; supported: F32"),
        ({"architecture": "mamba"}, "the architecture 'mamba' is not supported; supported: llama"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian GGUF is not supported"),
        ({"tensors": {}}, "has no token_embd.weight"),
        ({"other": {"general.type": "adapter"}}, "general.type = 'adapter'"),
        ({"other": {"llama.expert_count": 8}}, "llama.expert_count = 8"),
        ({"other": {"llama.attention.causal": False}}, "llama.attention.causal = False"),
        ({"other": {"llama.logit_scale": 0.5}}, "llama.logit_scale = 0.5"),
        ({"other": {"llama.rope.dimension_count": 4}}, "llama.rope.dimension_count = 4"),
        ({"other": {"llama.rope.scaling.type": "yarn"}}, "the rotary scaling 'yarn'"),
        ({"other": {"llama.block_count": None}}, "llama.block_count is missing"),
        ({"other": {"llama.block_count": 3}}, "missing"),
        ({"other": {"llama.block_count": 1 << 20}}, "llama.block_count is 1,048,576"),
        ({"other": {"llama.attention.head_count": [4, 2]}}, "head_count must be a whole number"),
        ({"other": {"llama.attention.head_count": 0}}, "head_count must be positive"),
        ({"other": {"llama.attention.head_count_kv": 4}}, "attn_k.weight has 16 rows, not 32"),
        ({"other": {"tokenizer.ggml.model": "t5"}}, "the tokeniser 't5' is not supported"),
        ({"other": byte_level(pre="novel")}, "the pre-tokeniser 'novel' is not supported"),
        ({"other": byte_level(merges=None)}, "tokenizer.ggml.merges is missing"),
        ({"other": byte_level(add_bos_token=True, bos_token_id=999)}, "bos_token_id names no"),
        ({"other": sentencepiece(scores=[0.0])}, "scores has 1 entries, not 270"),
        ({"other": sentencepiece(remove_extra_whitespaces=True)}, "remove_extra_whitespaces"),
    ],
)
def test_what_is_not_supported_is_named(how, message, tmp_path):
    refused(write_gguf(tmp_path / "a.gguf", **how), message)


def test_an_unknown_tensor_is_named(tmp_path):
    tensors = converted(random_weights()) | {"cls.output.weight": np.ones(2, np.float32)}
    refused(write_gguf(tmp_path / "a.gguf", tensors), "the tensor 'cls.output.weight'")


def test_other_files_are_refused(tmp_path):
    refused(tmp_path / "absent.gguf", "is not a file")
    (tmp_path / "empty.gguf").touch()
    refused(tmp_path / "empty.gguf", "is not a GGUF file")
    (tmp_path / "old.gguf").write_bytes(b"GGUF\x01\0\0\0" + bytes(100))
    refused(tmp_path / "old.gguf", "GGUF version 1 is not supported")
    with pytest.raises(tw.InputError, match="GGUF"):
        LanguageModel(write_gguf(tmp_path / "a.gguf"), quantise="int8")


def test_a_file_is_refused_wherever_it_is_cut(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", other=sentencepiece())
    LanguageModel(path)  # what this leaves in the cache must not hide the cut
    whole = path.read_bytes()
    for length in (len(whole) - 1, len(whole) // 2, *range(9000, 4, -499), 7, 4):
        path.write_bytes(whole[:length])
        refused(path, "is cut short")


@pytest.mark.parametrize(
    ("after", "skipped", "value", "message"),
    [
        (b"tokenizer.ggml.scores", 8, 1 << 60, "a list in its header claims"),
        (b"tokenizer.ggml.model", 4, 1 << 60, "it ends in its header"),
        (b"tokenizer.ggml.model", 0, 77, "is damaged"),
        (b"blk.0.attn_q.weight", 4, 0, "blk.0.attn_q.weight is F32 of shape [32, 0]"),
        (b"blk.0.attn_q.weight", 20, 999, "the type number 999 of blk.0.attn_q.weight"),
        (b"blk.0.attn_q.weight", 24, 64, "overlap"),
        (b"blk.0.attn_q.weight", 24, 1 << 63, "is cut short in blk.0.attn_q.weight"),
    ],
)
def test_a_damaged_header_is_refused(after, skipped, value, message, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", other=sentencepiece())
    contents = bytearray(path.read_bytes())
    struct.pack_into("<Q", contents, contents.index(after) + len(after) + skipped, value)
    path.write_bytes(contents)
    refused(path, message)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


def test_a_second_run_needs_no_gguf_package(cache, tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "a.gguf", other=sentencepiece())
    other = write_gguf(tmp_path / "b.gguf")
    expected = LanguageModel(path).encode("abc")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert LanguageModel(path).encode("abc") == expected
    with pytest.raises(tw.TensorweldError, match="this needs gguf"):
        LanguageModel(other)


def test_a_change_that_keeps_size_and_date_is_seen(cache, tmp_path):
    path = write_gguf(tmp_path / "a.gguf")
    before = path.stat()
    assert LanguageModel(path).max_length == 64
    write_gguf(path, own=USUAL | {"context_length": 65})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, LanguageModel(path).max_length) == (before.st_size, 65)


def test_a_damaged_cache_is_made_again(cache, tmp_path):
    path = write_gguf(tmp_path / "a.gguf", other=sentencepiece())
    expected = LanguageModel(path).encode("abc")
    entries = {entry: entry.read_bytes() for entry in cache.iterdir()}
    assert len(entries) == 2
    for entry, contents in entries.items():
        for damaged in (contents[: len(contents) // 2], contents.replace(b"26", b"25")):
            entry.write_bytes(damaged)
            assert LanguageModel(path).encode("abc") == expected
            assert entry.read_bytes() == contents


def test_a_cache_that_cannot_be_written_stops_nothing(cache, tmp_path):
    cache.parent.touch()
    model = LanguageModel(write_gguf(tmp_path / "a.gguf", other=sentencepiece()))
    assert model.encode("abc") == [1, 265, 264]
