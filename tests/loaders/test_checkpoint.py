import json
import os
import shutil

import pytest
import torch

from qinfer import LLM, QinferError
from qinfer.loaders.checkpoint import open_checkpoint
from tests.models import edited_copy

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.pop(DOWN), f"{DOWN} is missing"),
        (lambda tensors: tensors.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda tensors: tensors.update({DOWN: torch.zeros(384, 7)}), rf"{DOWN}.*\[384, 7\], not \[384, 320\]"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].to(torch.int8)}), f"{DOWN}.*type I8"),
        (lambda tensors: tensors[DOWN][5].fill_(torch.inf), f"{DOWN}.*NaN or infinity"),
    ],
)
def test_a_bad_tensor_is_named(tiny, tmp_path, edit, words):
    with pytest.raises(QinferError, match=words):
        LLM(edited_copy(tiny("phi3"), tmp_path / "model", tensors=edit))


@pytest.mark.parametrize(
    ("key", "size", "words"),
    [
        ("num_hidden_layers", 10**12, "num_hidden_layers"),
        ("num_hidden_layers", 1000, r"model\.layers\.2\..* is missing"),
        ("num_local_experts", 10**9, "num_local_experts"),
        ("num_experts_per_tok", 6, "num_experts_per_tok"),
        ("max_position_embeddings", 10**30, "max_position_embeddings"),
        ("vocab_size", 2 * 10**9, "embed_tokens.*has shape"),
        ("intermediate_size", 2 * 10**9, "has shape"),
        ("hidden_size", 2 * 10**9, "head_dim"),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_sized_by_them(tiny, tmp_path, key, size, words):
    with pytest.raises(QinferError, match=words):
        LLM(edited_copy(tiny("mixtral"), tmp_path / "model", {key: size}))


@pytest.mark.parametrize(
    ("kept_bytes", "words"), [(-1, r"truncated.*tensor model\.norm\.weight"), (100, "truncated"), (0, "truncated")]
)
def test_a_short_file_is_named(tiny, tmp_path, kept_bytes, words):
    path = edited_copy(tiny("phi3"), tmp_path / "model") / "model.safetensors"
    os.truncate(path, kept_bytes % path.stat().st_size)
    with pytest.raises(QinferError, match=rf"model\.safetensors.*{words}"):
        open_checkpoint(path.parent)


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ("{]", "damaged"),
        ("[]", "damaged"),
        ('{"a": {"dtype": "F16", "shape": [2], "data_offsets": [4, 0]}}', "damaged"),
        ('{"a": {"dtype": "F16", "shape": [3], "data_offsets": [0, 4]}}', "Tensor a.*does not match its shape"),
        ('{"a": {"dtype": "I32", "shape": [1e9], "data_offsets": [0, 4]}}', "damaged"),
        ('{"a": {"dtype": "F16", "shape": [1], "data_offsets": [0, 2]}}', "2 bytes more than its header"),
        (json.dumps({n: {"dtype": "F32", "shape": [], "data_offsets": [0, 4]} for n in "ab"}), "does not begin"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, header, words):
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(4))
    with pytest.raises(QinferError, match=words):
        open_checkpoint(tmp_path)


def test_a_git_lfs_pointer_is_recognized(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(QinferError, match="git lfs pull"):
        open_checkpoint(tmp_path)


def test_a_missing_shard_is_named(tiny, tmp_path):
    folder = edited_copy(tiny("llama-ragged"), tmp_path / "model")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(QinferError, match=shard.name):
        open_checkpoint(folder)


def test_only_indexed_files_are_read_and_without_an_index_all(tiny, tmp_path):
    folder = edited_copy(tiny("llama-ragged"), tmp_path / "model")
    stray = shutil.copy(next(folder.glob("*.safetensors")), folder / "copy.safetensors")
    (folder / "._model.safetensors").write_bytes(b"resource fork")
    assert DOWN in open_checkpoint(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(QinferError, match="is in both"):
        open_checkpoint(folder)
    stray.unlink()
    assert DOWN in open_checkpoint(folder)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    with pytest.raises(QinferError, match="weight_map"):
        open_checkpoint(tmp_path)
