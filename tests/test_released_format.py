"""A folder that a release wrote gives the logits that it gave then. Only the public interface is used."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from qinfer import LLM
from tests.models import relative_error

FOLDERS = Path(__file__).with_name("data") / "format-1-44ff0e1"
VERSION_2, VERSION_3 = FOLDERS.with_name("format-2"), FOLDERS.with_name("format-3")
NAMES = ["act-order-fused", "awq", "fp8-experts", "gptq-biases", "nf4-experts", "unquantized"]
# In float32, only the order of the sums may differ.
TOLERANCE = 1e-5


@pytest.mark.parametrize("options", [{}, {"tensor_split": [1, 2], "backend": "torch"}], ids=["own cuts", "other cuts"])
@pytest.mark.parametrize("name", NAMES)
def test_a_released_folder_gives_the_same_logits(name, options, caplog):
    expected = load_file(FOLDERS / f"{name}-expected.safetensors")
    with LLM(FOLDERS / name, dtype="float32", device="cpu", **options) as llm:
        assert relative_error(llm.logits(expected["input_ids"].tolist()), expected["logits"]) < TOLERANCE
    # A notice would name a file that no longer matches its checksum.
    assert not [message for message in caplog.messages if ".json" in message]


@pytest.mark.parametrize("name", ["fused", "experts"])
def test_a_folder_of_version_2_gives_the_same_logits(name):
    expected = load_file(VERSION_2 / f"{name}-expected.safetensors")
    with LLM(VERSION_2 / name, dtype="float32", device="cpu", tensor_parallel_size=1) as llm:
        assert relative_error(llm.logits(expected["input_ids"].tolist()), expected["logits"]) < TOLERANCE


@pytest.mark.parametrize("name", ["delta-rule", "shared-caches", "mxfp4", "latents", "q2-k", "q3-k", "rotated"])
def test_a_folder_of_version_3_gives_the_same_logits(name):
    expected = load_file(VERSION_3 / "expected.safetensors")
    with LLM(VERSION_3 / name, dtype="float32", device="cpu", tensor_parallel_size=1, max_model_len=64) as llm:
        logits = llm.logits(expected["input_ids"].tolist())
    assert relative_error(logits[expected["positions"]], expected[name]) < 1e-4
