"""llama.cpp as a contender. It needs `gguf`, and llama-cpp-python built for this machine (see docs/benchmarks.md)."""

import ctypes
import functools
import importlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from qinfer.planning.hardware import this_machine

from .contenders import Loaded
from .ggml_types import as_blocks

_BATCH_TOKENS = 512


@functools.cache
def _library() -> Any:
    library: Any = importlib.import_module("llama_cpp")
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    library.llama_backend_init()
    return library


def describe_llama_cpp() -> str:
    """Return llama.cpp's version and vector instructions, which a prebuilt package may lack."""
    return f"llama-cpp-python {_library().__version__}: {_library().llama_print_system_info().decode()}"


@dataclass(frozen=True, slots=True)
class LlamaCpp:
    """It loads a GGUF file of this type, such as `as_gguf` makes."""

    quant: str
    flash_attention: bool = True

    @property
    def label(self) -> str:
        return f"llama.cpp, {self.quant}" + ("" if self.flash_attention else ", no flash attention")

    def import_libraries(self) -> None:
        _library()

    @contextmanager
    def load(self, path: Path, context: int) -> Iterator[Loaded]:
        llama, cached = _library(), list[int]()
        if not (model := llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())):
            raise RuntimeError(f"llama.cpp cannot load {path}")
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_threads = context, this_machine().cores
        settings.n_threads_batch, settings.flash_attn_type = settings.n_threads, int(self.flash_attention)
        session = llama.llama_init_from_model(model, settings)
        memory = llama.llama_get_memory(session)
        vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

        def feed(tokens: list[int]) -> int:
            for start in range(0, len(tokens), _BATCH_TOKENS):
                batch = tokens[start : start + _BATCH_TOKENS]
                ids = (llama.llama_token * len(batch))(*batch)
                if llama.llama_decode(session, llama.llama_batch_get_one(ids, len(batch))):
                    raise RuntimeError("llama_decode failed")
            return int(np.ctypeslib.as_array(llama.llama_get_logits_ith(session, -1), [vocabulary]).argmax())

        def generate(prompt: list[int], tokens: int) -> list[float]:
            """Generate greedily. A repeated prompt reuses its KV cache, as with qinfer's prefix cache."""
            kept = len(prompt) - 1 if prompt == cached else 0
            # A recurrent state cannot be wound back.
            if not llama.llama_memory_seq_rm(memory, 0, kept, -1):
                llama.llama_memory_clear(memory, False)
                kept = 0
            cached[:], fed, times = prompt, prompt[kept:], []
            for _ in range(tokens):
                fed = [feed(fed)]
                times.append(time.perf_counter())
            return times

        try:
            yield Loaded(generate, [llama.llama_model_size(model)])
        finally:
            llama.llama_free(session)
            llama.llama_model_free(model)


@contextmanager
def as_gguf(folder: Path, quant: str, write: Callable[[Path, Path, str], None] | None = None) -> Iterator[Path]:
    """Yield a file for timing only: it has no tokenizer, and its heads are not in llama.cpp's order.

    `write` writes the folder's model to a path, with matrices of the given type. By default it must be a Llama.
    """
    llama, write = _library(), write or _write_llama
    with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as scratch:
        plain, quantized = Path(scratch, "plain.gguf"), Path(scratch, f"{quant}.gguf")
        # llama.cpp's own recipe gives MXFP4 only to experts.
        if quant == "MXFP4":
            write(folder, quantized, quant)
        else:
            write(folder, plain, "F16")
            settings = llama.llama_model_quantize_default_params()
            settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
            if llama.llama_model_quantize(bytes(plain), bytes(quantized), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp cannot quantize {folder}")
            plain.unlink()
        yield quantized


def _write_llama(folder: Path, path: Path, matrix_type: str) -> None:
    gguf: Any = importlib.import_module("gguf")
    config, writer = json.loads((folder / "config.json").read_bytes()), gguf.GGUFWriter(path, "llama")
    for setting, key in {
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "block_count": "num_hidden_layers",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
        "vocab_size": "vocab_size",
    }.items():
        getattr(writer, f"add_{setting}")(config[key])
    writer.add_tokenizer_model("no_vocab")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            for name in stored.offset_keys():
                values, own = stored.get_tensor(name).float(), names.get_name(name, try_suffixes=[".weight"])
                if values.dim() == 2:
                    blocks = as_blocks(values, matrix_type).numpy()
                    writer.add_tensor(own, blocks, raw_dtype=gguf.GGMLQuantizationType[matrix_type])
                else:
                    writer.add_tensor(own, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
