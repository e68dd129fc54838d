"""The settings that `LLM` and the commands share, checked once and reduced to one spelling."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch

from qkernels import BackendName, CacheKind

from .checks import choice, number, refuse, whole_number

_QUANTIZATIONS = {name: name for name in ("auto", "none", "fp8", "nf4", "gptq", "awq", "compressed-tensors")} | {
    "bitsandbytes": "nf4",
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "fbgemm_fp8": "fp8",
}
_CACHES: dict[str, CacheKind] = {"auto": "plain", "fp8": "fp8", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2"}
_DTYPES = {
    "auto": None,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float": torch.float32,
}
_BACKENDS: dict[str, BackendName | None] = {"auto": None, "triton": "triton", "torch": "torch"}
_DEVICES: dict[str, Literal["cuda", "cpu"] | None] = {"auto": None, "cuda": "cuda", "cpu": "cpu"}
# Each with the quantization that it implies in vLLM. The files that are present decide how they are read.
_LOAD_FORMATS = {"auto": "auto", "hf": "auto", "safetensors": "auto", "pt": "auto", "bitsandbytes": "nf4"}


@dataclass(frozen=True, slots=True)
class GptqOptions:
    """None stands for the default."""

    bits: int | None = None
    group_size: int | None = None  # -1 is a whole row
    calibration: Path | None = None
    calibration_tokens: int | None = None

    @property
    def flags(self) -> dict[str, object]:
        """Those that were given."""
        return {f"--{name.replace('_', '-')}": value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, slots=True)
class Options:
    """None stands for "auto"."""

    model: str
    revision: str | None
    download_dir: str | None
    quantization: str
    quantize_head: bool
    gptq: GptqOptions
    ranks: int
    chose_ranks: bool  # if not, a converted folder's own count takes the place of `ranks`
    kv_cache: CacheKind
    dtype: torch.dtype | None
    backend: BackendName | None
    device: Literal["cuda", "cpu"] | None
    max_model_len: int | None
    gpu_memory_utilization: float
    max_num_seqs: int
    max_num_batched_tokens: int | None
    seed: int | None


def parse_options(
    model: object,
    *,
    revision: str | None = None,
    download_dir: str | os.PathLike[str] | None = None,
    load_format: object = "auto",
    quantization: object = None,
    quantize_head: bool = False,
    bits: object = None,
    group_size: object = None,
    calibration: object = None,
    calibration_tokens: object = None,
    tensor_parallel_size: object = None,
    pipeline_parallel_size: object = 1,
    kv_cache_dtype: object = "auto",
    dtype: object = "auto",
    backend: object = "auto",
    device: object = "auto",
    max_model_len: object = None,
    gpu_memory_utilization: object = 0.9,
    max_num_seqs: object = 256,
    max_num_batched_tokens: object = None,
    seed: object = None,
) -> Options:
    def optional(name: str, value: object, least: int | None) -> int | None:
        return None if value is None else whole_number(name, value, least)

    if not isinstance(model, str | os.PathLike):
        refuse("The model", model, "a Hub name or a folder")
    if pipeline_parallel_size != 1:
        refuse("The pipeline-parallel size", pipeline_parallel_size, "1 (--tp takes any number of GPUs)")
    if bits not in (None, 4, 8):
        refuse("--bits", bits, "4 or 8")
    if not isinstance(calibration, str | os.PathLike | None) or calibration == "":
        refuse("--calibration", calibration, "the name of a file")
    gptq = GptqOptions(
        bits=optional("--bits", bits, 4),
        group_size=-1 if group_size == -1 else optional("--group-size (or -1 for whole rows)", group_size, 1),
        calibration=None if calibration is None else Path(calibration).expanduser(),
        calibration_tokens=optional("--calibration-tokens", calibration_tokens, 2),
    )
    implied_quantization = choice("The load format", load_format, _LOAD_FORMATS)
    return Options(
        model=os.fspath(model),
        revision=revision,
        download_dir=None if download_dir is None else os.fspath(download_dir),
        quantization=choice("The quantization", quantization or implied_quantization, _QUANTIZATIONS),
        quantize_head=quantize_head,
        gptq=gptq,
        ranks=optional("The tensor-parallel size", tensor_parallel_size, 1) or 1,
        chose_ranks=tensor_parallel_size is not None,
        kv_cache=choice("The KV cache type", kv_cache_dtype, _CACHES),
        dtype=choice("The dtype", dtype, _DTYPES),
        backend=choice("The backend", backend, _BACKENDS),
        device=choice("The device", device, _DEVICES),
        max_model_len=optional("max_model_len", max_model_len, 1),
        gpu_memory_utilization=number("gpu_memory_utilization", gpu_memory_utilization, 0, 1, above_low=True),
        max_num_seqs=whole_number("max_num_seqs", max_num_seqs, 1),
        max_num_batched_tokens=optional("max_num_batched_tokens", max_num_batched_tokens, 1),
        seed=optional("seed", seed, None),
    )
