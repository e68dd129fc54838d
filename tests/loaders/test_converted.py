"""Folders that `convert` writes: their logits at any rank count, their bytes, and their damage."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from qinfer import QinferError
from qinfer.loaders import load_weights
from qinfer.loaders.formats import NativeMatrix, StoredMatrix
from qinfer.loaders.formats.integers import IntegerMatrix
from qinfer.loaders.writers import sharded
from qkernels import CODECS, NF4_LEVELS, load_backend
from tests.loaders.test_formats import CHECKPOINTS, FORMATS, TOLERANCE, assert_matches
from tests.models import (
    MODELS,
    edited_copy,
    nf4_round_trip,
    oracle,
    oracle_logits,
    prompt_ids,
    relative_error,
    stored_tensors,
)
from tests.quantizers import gptq, quantized_copy
from tests.ranks import logits_of, plans_of

MANIFEST = "qinfer-manifest.json"
VERSION_1 = Path(__file__).parents[1] / "data" / "format-1"


@pytest.fixture(autouse=True)
def small_bands_and_files(monkeypatch):
    for owner in (StoredMatrix, IntegerMatrix, NativeMatrix):
        monkeypatch.setattr(owner, "band_values", 30_000)
    monkeypatch.setattr(sharded, "FILE_BYTES", 200_000)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_ranks_need_only_their_own_files(folder, ranks):
    plans, aside = plans_of(folder, tensor_parallel_size=ranks)[1], folder.with_name("aside")
    folder.rename(aside)
    for rank, plan in enumerate(plans):
        shutil.copytree(aside, folder, ignore=lambda _, names, own=f"rank-{rank}-": [n for n in names if own not in n])
        weights = load_weights(plan.slices, load_backend("torch"), torch.device("cpu"), lambda done: None)
        assert weights.nbytes == plan.weight_bytes
        shutil.rmtree(folder)
    aside.rename(folder)


@pytest.mark.parametrize(("name", "quantization"), list(zip(MODELS, ["nf4", "nf4", "fp8", None] * 3, strict=False)))
@pytest.mark.sweep(2)
def test_a_converted_model_has_the_logits_of_its_source_at_any_rank_count(
    tiny, converted, name, quantization, monkeypatch
):
    options = {"quantization": quantization, "quantize_head": name in ("llama", "mistral")}
    folder, prompt = converted(tiny(name), tensor_parallel_size=3, **options), prompt_ids(tiny(name), 20)
    on_the_fly = {ranks: logits_of(tiny(name), prompt, ranks, **options) for ranks in (1, 3, 4)}
    assert relative_error(on_the_fly[3], oracle_logits(oracle(tiny(name), **options), prompt)) < TOLERANCE
    for kind in ("nf4", "fp8"):
        monkeypatch.delattr(type(CODECS[kind]), "quantize")
    for ranks, expected in on_the_fly.items():
        assert torch.equal(logits_of(folder, prompt, ranks), expected)
    assert_ranks_need_only_their_own_files(folder, 3)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.sweep(3)
def test_checkpoints_of_the_real_tools_convert_without_loss(shared, converted, name):
    source = shared / "checkpoints" / name
    folder, expected = converted(source, tensor_parallel_size=3), load_file(source / "expected.safetensors")
    for ranks in (2, 3):
        logits = logits_of(folder, expected["input_ids"].tolist(), ranks)
        assert torch.equal(logits, logits_of(source, expected["input_ids"].tolist(), ranks))
        assert relative_error(logits, expected["logits"]) < TOLERANCE


@pytest.mark.parametrize("case", list(FORMATS))
@pytest.mark.sweep(5)
def test_every_format_converts_and_converts_again_to_the_same_bytes(tiny, tmp_path, converted, case):
    name, make = FORMATS[case]
    source, decoded = quantized_copy(tiny(name), tmp_path, *make())
    folder = converted(source, tensor_parallel_size=5)
    assert_matches(folder, decoded, counts=(1, 5))
    assert_ranks_need_only_their_own_files(folder, 5)
    assert contents(converted(folder, tensor_parallel_size=2)) == contents(converted(source, tensor_parallel_size=2))


def test_act_order_in_the_embedding_the_head_and_the_router(tiny, tmp_path, converted):
    source, decoded = quantized_copy(
        tiny("mixtral"), tmp_path, *gptq(act_order=True, version=2), chosen=lambda name: "norm" not in name
    )
    assert_matches(converted(source, tensor_parallel_size=2), decoded, counts=(2, 3))


@settings(max_examples=6)
@given(counts=st.lists(st.integers(1, 9), min_size=2, max_size=3), quantization=st.sampled_from(["nf4", "fp8"]))
def test_the_bytes_do_not_depend_on_the_way_there(tiny, converted, counts, quantization):
    folder = converted(tiny("llama-ragged"), tensor_parallel_size=counts[0])
    for ranks in counts[1:]:
        folder = converted(folder, tensor_parallel_size=ranks, quantization=quantization)
    direct = converted(tiny("llama-ragged"), tensor_parallel_size=counts[-1], quantization=quantization)
    assert contents(folder) == contents(direct)


def test_the_manuals_own_reader_finds_bitsandbytes_values(tiny, converted):
    manual = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], namespace := {})
    whole = namespace["read_tensors"](converted(tiny("phi3"), quantization="nf4", tensor_parallel_size=3))
    for name, source in stored_tensors(tiny("phi3")).items():
        if "_proj" in name:
            codes, scales = (whole[name.replace("weight", suffix)] for suffix in ("codes", "scales"))
            levels = torch.tensor(NF4_LEVELS)[torch.stack([codes >> 4, codes & 15], 2).flatten(1).long()]
            assert torch.equal(levels * scales.float().repeat_interleave(64, 1), nf4_round_trip(source))
        else:
            assert whole[name].dtype == source.dtype
            assert torch.equal(whole[name], source)


@pytest.mark.parametrize("name", ["nf4", "gptq", "fp8"])
def test_version_1_opens(name, caplog):
    """These folders were written by the first release. They must never be written again."""
    expected = load_file(VERSION_1 / f"{name}-expected.safetensors")
    for ranks in (1, 2, 3):
        logits = logits_of(VERSION_1 / name, expected["input_ids"].tolist(), ranks)
        assert relative_error(logits, expected["logits"]) < TOLERANCE
    assert not caplog.records


def test_a_head_that_differs_from_the_embedding_stays_apart(tiny, tmp_path, converted):
    source = edited_copy(tiny("mistral"), tmp_path / "model", {"tie_word_embeddings": True})
    assert_matches(converted(source), tiny("mistral"), counts=(2,))


class TestDamage:
    @pytest.fixture
    def folder(self, tiny, converted):
        return converted(tiny("mistral"), quantization="nf4", tensor_parallel_size=2)

    @settings(max_examples=40)
    @given(data=st.data(), ranks=st.integers(1, 3), bit=st.integers(0, 7), near_start=st.booleans())
    def test_a_flipped_bit_is_reported_by_its_files_name(self, folder, data, ranks, bit, near_start):
        path = data.draw(st.sampled_from([*sorted(folder.glob("*.safetensors")), folder / MANIFEST]))
        intact = path.read_bytes()
        damaged = bytearray(intact)
        damaged[data.draw(st.integers(0, 2000 if near_start else len(intact) - 1))] ^= 1 << bit
        path.write_bytes(damaged)
        try:
            with pytest.raises(QinferError, match=path.name):
                logits_of(folder, [1], ranks)
        finally:
            path.write_bytes(intact)

    @pytest.mark.parametrize("name", ["rank-1-part-0.safetensors", MANIFEST, "generation_config.json"])
    def test_a_missing_file_is_named(self, folder, name):
        (folder / name).unlink()
        with pytest.raises(QinferError, match=f"{name} is missing"):
            plans_of(folder)

    def test_a_short_file_is_named_before_anything_loads(self, folder):
        path = folder / "rank-1-part-0.safetensors"
        path.write_bytes(path.read_bytes()[:-1])
        with pytest.raises(QinferError, match=f"{path.name} is truncated"):
            plans_of(folder)

    def test_damage_is_not_converted_into_a_folder_with_good_checksums(self, folder, converted):
        path = folder / "rank-0-part-0.safetensors"
        path.write_bytes(path.read_bytes()[:-2] + b"no")
        with pytest.raises(QinferError, match=f"{path.name} is damaged"):
            converted(folder)

    def test_a_newer_version_asks_for_an_upgrade(self, folder):
        (folder / MANIFEST).write_text('{"format_version": 99}')
        with pytest.raises(QinferError, match=r"format version 99.*Upgrade"):
            plans_of(folder)

    def test_the_manifest_may_be_saved_otherwise_and_the_config_edited(self, folder, caplog):
        manifest, config = (json.loads((folder / name).read_bytes()) for name in (MANIFEST, "config.json"))
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=4, sort_keys=True), "utf-16", newline="\r\n")
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
        with caplog.at_level(logging.WARNING, "qinfer"):
            assert logits_of(folder, [1], 2).isfinite().all()
        assert "config.json has changed" in caplog.text
