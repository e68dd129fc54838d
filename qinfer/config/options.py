"""`Options`, the checked form of the options in declarations.py, and `parse_options`, which makes it."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch

from qkernels import CACHE_WIDTHS, GRID_SCALE_BITS, GRID_WIDTHS, BackendName, CacheKind

from ..loaders import QinferError, user_path
from .declarations import ALL_OPTIONS, PLAIN_OPTIONS, Declaration, PlainOptions, RawOptions
from .speculative import read_draft
from .validation import choice, number, refuse, whole_number

GIB = 1 << 30
_MOST_RANKS = 1024

# The range of --bits with --quant int, which counts the scales too.
FEWEST_BITS, MOST_BITS = GRID_WIDTHS[0] + GRID_SCALE_BITS, GRID_WIDTHS[-1] + GRID_SCALE_BITS
_WIDTHS = f"{GRID_WIDTHS[0]} to {GRID_WIDTHS[-1]}"
_INTEGERS = ("int", *(f"int{width}" for width in GRID_WIDTHS))
_QUANTIZATIONS = {
    name: name for name in ("auto", "none", *_INTEGERS, "fp8", "nf4", "gptq", "awq", "compressed-tensors")
} | {
    "bitsandbytes": "nf4",
    "gptq_marlin": "gptq",
    "awq_marlin": "awq",
    "fbgemm_fp8": "fp8",
    "modelopt": "fp8",
    "modelopt_fp4": "nvfp4",
    **{name: name for name in ("nvfp4", "mxfp4", "auto-round", "gguf")},
}
_CACHES: dict[str, CacheKind] = {"auto": "plain", "fp8": "fp8", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2"}
_CACHES |= {kind: kind for kind in CACHE_WIDTHS}
_CACHES |= {f"{kind},{kind}": kind for kind in CACHE_WIDTHS if "," not in kind}
_DTYPES = {
    "auto": None,
    "float16": torch.float16,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float": torch.float32,
}
_BACKENDS: dict[str, BackendName | None] = {"auto": None, "triton": "triton", "cpu": "cpu", "torch": "torch"}
_DEVICES: dict[str, Literal["cuda", "cpu"] | None] = {"auto": None, "cuda": "cuda", "cpu": "cpu"}
# The quantization that each load format implies in vLLM. qinfer picks its reader by the files that are present.
_LOAD_FORMATS = {"auto": None, "hf": None, "safetensors": None, "pt": None, "gguf": None, "bitsandbytes": "nf4"}


@dataclass(frozen=True, slots=True)
class GptqOptions:
    """The settings of GPTQ calibration. None stands for the default."""

    bits: int | None = None
    group_size: int | None = None  # -1 is a whole row
    calibration: Path | None = None
    calibration_tokens: int | None = None

    @property
    def flags(self) -> dict[str, object]:
        """The flags that were given, with their values."""
        return {ALL_OPTIONS[name].flags[0]: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, slots=True, kw_only=True)
class Options(PlainOptions):
    """The checked options: the fields of `PlainOptions`, and these, made from `RawOptions`. None stands for "auto"."""

    model: str
    download_dir: str | None
    quantization: str | None  # None is as stored, and "auto" the best that fits
    average_bits: float | None  # the budget of "int"
    head_bits: int | None
    gptq: GptqOptions
    tp_size: int  # ranks in a pipeline stage
    tp_size_given: bool  # if not, a converted folder, torchrun or `plan` may set it
    pp_size: int
    tensor_split: tuple[float, ...]  # each rank's share, if they are set by hand
    kv_cache: CacheKind
    dtype: torch.dtype | None
    backend: BackendName | None
    device: Literal["cuda", "cpu"] | None
    longest_draft: int | None = None

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    def quantized_as(self, quantization: str | None, average_bits: float | None = None) -> Self:
        """Return a copy with this format, and without the settings that do not apply to it."""
        head_bits = self.head_bits if quantization in ("auto", *_INTEGERS) else None
        return replace(
            self, quantization=quantization, average_bits=average_bits, head_bits=head_bits, gptq=GptqOptions()
        )

    def on_ranks(self, ranks: int) -> Self:
        """Return a copy with `tp_size=ranks`, no pipeline and no manual tensor split."""
        return replace(self, tp_size=ranks, tp_size_given=True, pp_size=1, tensor_split=())


def parse_options(model: object, **keywords: Any) -> Options:
    """Check the keywords that declarations.py declares, and reduce each value to one spelling."""
    raw = RawOptions(**{name: value for name, value in keywords.items() if name not in PLAIN_OPTIONS})
    if not isinstance(model, str | os.PathLike):
        refuse("The model", model, "a Hub name or a folder")
    pp_size = whole_number("The pipeline-parallel size", raw.pipeline_parallel_size, 1)
    tp_size, shares = _optional("The tensor-parallel size", raw.tensor_parallel_size, 1), _shares(raw.tensor_split)
    if shares:
        tp_size = tp_size or max(len(shares) // pp_size, 1)
        _check_shares(shares, tp_size, pp_size)
    if (tp_size or 1) * pp_size > _MOST_RANKS:
        refuse("--tp times --pp" if pp_size > 1 else "--tp", (tp_size or 1) * pp_size, f"at most {_MOST_RANKS}")
    backend, device = choice("The backend", raw.backend, _BACKENDS), choice("The device", raw.device, _DEVICES)
    if (backend, device) == ("cpu", "cuda"):
        raise QinferError("--backend cpu cannot run on --device cuda. Leave one of them out.")
    quantization = _quantization(raw)
    plain = {name: _checked(each, keywords.get(name, each.default)) for name, each in PLAIN_OPTIONS.items()}
    plain["draft"], longest_draft = read_draft(plain["draft"], raw.speculative_config)
    return Options(
        model=os.fspath(model),
        download_dir=None if raw.download_dir is None else os.fspath(raw.download_dir),
        quantization=quantization,
        average_bits=_average_bits(raw.bits) if quantization == "int" else None,
        head_bits=_head_bits(raw.head_bits, quantization),
        gptq=_gptq_options(raw, _gptq_bits(raw.bits, quantization)),
        tp_size=tp_size or 1,
        tp_size_given=tp_size is not None,
        pp_size=pp_size,
        tensor_split=shares,
        kv_cache=choice("The KV cache type", raw.kv_cache_dtype, _CACHES),
        dtype=choice("The dtype", raw.dtype, _DTYPES),
        backend=backend,
        device="cpu" if backend == "cpu" else device,
        longest_draft=longest_draft,
        **plain,
    )


def as_flags(**keywords: object) -> list[str]:
    """Return the command-line words for these keywords of `LLM`. Those that are None or at their default give none."""
    words = []
    for name, value in keywords.items():
        option = ALL_OPTIONS[name]
        if option.flags and value not in (None, option.default):
            words += [option.flags[0]] if option.type is bool else [option.flags[0], spelled(value)]
    return words


def spelled(value: object) -> str:
    """Return a value as a user types it on the command line."""
    if isinstance(value, tuple):
        return ",".join(map(spelled, value))
    if isinstance(value, Mapping):
        return json.dumps(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)


def _checked(option: Declaration, value: object) -> Any:
    if option.type is bool:
        return bool(value)
    if option.check is None or (value is None and option.default is None):
        return value
    return option.check(option.name, value)


def _optional(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def _quantization(raw: RawOptions) -> str | None:
    implied = choice("The load format", raw.load_format, _LOAD_FORMATS)
    name = str(raw.quantization).lower()
    if name not in _INTEGERS and re.fullmatch(r"int[0-9.]+", name):
        raise QinferError(
            f"There is no --quant {name:.20}. The widths are int{GRID_WIDTHS[0]} to int{GRID_WIDTHS[-1]}, and "
            f"--quant int --bits takes any average from {FEWEST_BITS} to {MOST_BITS}."
        )
    return choice("The quantization", raw.quantization, _QUANTIZATIONS) if raw.quantization else implied


def _average_bits(bits: object) -> float:
    if bits is None:
        raise QinferError(
            f"--quant int needs --bits, from {FEWEST_BITS} to {MOST_BITS}. --quant auto finds the most that fit."
        )
    return number("--bits, which counts the scales too,", bits, FEWEST_BITS, MOST_BITS)


def _head_bits(bits: int | None, quantization: str | None) -> int | None:
    if bits is None:
        return None
    if quantization not in ("auto", *_INTEGERS):
        raise QinferError("--head-bits is for --quant auto, int and int2 to int8. With others, use --quantize-head.")
    if bits not in (*GRID_WIDTHS, 16):
        refuse("--head-bits", bits, f"a whole number from {_WIDTHS}, or 16")
    return int(bits)


def _gptq_bits(bits: float | None, quantization: str | None) -> int | None:
    if bits is None or quantization == "int":
        return None
    if quantization != "gptq":
        raise QinferError("--bits is for --quant int or --quant gptq. Add one of those, or leave it out.")
    if bits not in GRID_WIDTHS:
        refuse("--bits", bits, f"a whole number from {_WIDTHS} for GPTQ")
    return int(bits)


def _gptq_options(raw: RawOptions, bits: int | None) -> GptqOptions:
    if not isinstance(raw.calibration, str | os.PathLike | None) or raw.calibration == "":
        refuse("--calibration", raw.calibration, "the name of a file")
    return GptqOptions(
        bits=bits,
        group_size=-1 if raw.group_size == -1 else _optional("--group-size (or -1 for whole rows)", raw.group_size, 1),
        calibration=None if raw.calibration is None else user_path(raw.calibration),
        calibration_tokens=_optional("--calibration-tokens", raw.calibration_tokens, 2),
    )


def _shares(given: object) -> tuple[float, ...]:
    """Parse --tensor-split. As in llama.cpp, commas or slashes may separate the numbers."""
    if given is None:
        return ()
    listed = re.split(r"\s*[,/:]\s*|\s+", given.strip()) if isinstance(given, str) else given
    try:
        shares = tuple(map(float, listed)) if isinstance(listed, Iterable) else ()
    except (TypeError, ValueError, OverflowError):
        shares = ()
    if not shares or not all(0 <= share < 1e18 for share in shares):
        refuse("--tensor-split", given, "a number for each rank, such as 2,1")
    return shares


def _check_shares(shares: tuple[float, ...], tp_size: int, pp_size: int) -> None:
    if len(shares) != tp_size * pp_size:
        ranks = f"--tp {tp_size}" + f" with --pp {pp_size}" * (pp_size > 1)
        raise QinferError(
            f"--tensor-split has {len(shares)} number(s), but {ranks} makes {tp_size * pp_size} ranks. "
            "Give one for each."
        )
    if not all(any(shares[first : first + tp_size]) for first in range(0, len(shares), tp_size)):
        raise QinferError("--tensor-split leaves a whole stage with nothing. Give each stage a number above 0.")
