"""Trained models and real vocabularies. They need llama-cpp-python, and llama.cpp's sources in $LLAMA_CPP."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from qinfer.loaders import find_model
from qinfer.text.tokenizer import Tokenizer
from tests.llama_cpp_tools import quantize
from tests.models import oracle_logits, relative_error
from tests.processes import qinfer_command
from tests.ranks import logits_of, plans_of

SOURCES = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = [pytest.mark.slow, pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="needs $LLAMA_CPP")]

QUESTION = "What is the capital of France?"
# Qwen3.5's is left out: its expected ids are of text that was not composed, which the original does first.
VOCABULARIES = "command-r deepseek-coder gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 refact starcoder"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def unquantized(real_model, tmp_path_factory):
    path, converter = tmp_path_factory.mktemp("gguf") / "BF16.gguf", SOURCES / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, find_model(real_model).folder, "--outfile", path], check=True)
    return path


@pytest.mark.parametrize("quantization", ["Q2_K", "Q3_K_M", "IQ4_XS", "Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"])
def test_a_trained_model_takes_little_more_than_its_file(unquantized, tmp_path, quantization):
    quantize(unquantized, path := tmp_path / "model.gguf", quantization)
    for ranks in (1, 3):
        plans = plans_of(path, torch.bfloat16, tensor_parallel_size=ranks)[1]
        ratio = sum(plan.weight_bytes for plan in plans) / path.stat().st_size
        print(f"{quantization} on {ranks} rank(s) takes {ratio:.3f} times its file.")
        assert ratio < 1.1


def test_a_trained_model_has_the_logits_of_transformers_and_answers(unquantized, tmp_path):
    quantize(unquantized, path := tmp_path / "model.gguf", "Q4_K_M")
    prompt = Tokenizer(find_model(str(path)).download_tokenizer()).encode_chat([{"role": "user", "content": QUESTION}])
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    for ranks in (1, 3):
        error = relative_error(logits_of(path, prompt, ranks, "cpu", decoded=2), oracle_logits(oracle, prompt))
        print(f"On {ranks} rank(s), the logits are off by {error:.1e}.")
        assert error < 2e-3
    done = qinfer_command("run", path, "--tp", 2, "--temperature", 0, "-p", QUESTION)
    assert "Paris" in done.stdout, done.stderr


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_a_real_vocabulary_gives_the_ids_that_llama_cpp_recorded_from_the_original(name):
    path = SOURCES / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(find_model(str(path)).download_tokenizer())
    end = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(end).split(end)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
