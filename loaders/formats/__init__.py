"""The formats of quantized checkpoints, by the `quant_method` of their settings."""

from collections.abc import Callable

from ..errors import QinferError
from ..settings import Settings
from .auto_round import AutoRound
from .awq import Awq
from .bnb import Bitsandbytes
from .compressed_tensors import CompressedTensors
from .format import Format, Module, StoredMatrix
from .fp8 import Fp8
from .gptq import Gptq
from .modelopt import Modelopt
from .mxfp4 import Mxfp4
from .native import Native, NativeMatrix, Scheme
from .plain import DecodedMatrix, PlainMatrix

__all__ = [
    "SETTINGS_FILES",
    "DecodedMatrix",
    "Format",
    "Module",
    "Native",
    "NativeMatrix",
    "PlainMatrix",
    "Scheme",
    "StoredMatrix",
    "read_format",
]

_READERS: dict[str, Callable[[Settings], Format]] = {
    "gptq": Gptq.read,
    "awq": Awq.read,
    "bitsandbytes": Bitsandbytes.read,
    "fp8": Fp8.read,
    "fbgemm_fp8": Fp8.read,
    "modelopt": Modelopt.read,
    "auto-round": AutoRound.read,
    "intel/auto-round": AutoRound.read,
    "mxfp4": Mxfp4.read,
    "compressed-tensors": CompressedTensors.read,
}
# The quantizers' own files, and the method of each if it names none. Some checkpoints have their settings only there.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
_SHOWN_AS = {"exl2": "EXL2", "exl3": "EXL3", "mlx": "MLX"}


def read_format(config: Settings) -> Format | None:
    """Return None for a checkpoint that is not quantized."""
    settings = Settings(config.path, config.section("quantization_config") or config.section("compression_config"))
    method = "mlx" if isinstance(config.get("quantization"), dict) else _named_method(settings)
    for name, implied in SETTINGS_FILES.items():
        path = config.path.with_name(name)
        # GPTQModel writes the first file for each of its methods.
        if path.exists() and (method in (None, implied) or (implied == "gptq" and method in ("awq", "fp8"))):
            own = Settings.read(path)
            if method in (None, own_method := _named_method(own) or implied):
                settings, method = settings.with_defaults(own.values) if settings.values else own, own_method
    if not (method or settings.values):
        return None

    method = method or _implied_method(settings)
    if method not in _READERS:
        raise QinferError(
            f"{config.path.parent} is quantized as {_SHOWN_AS.get(method, method)}, which qinfer does not read. Use "
            "the model's 16-bit checkpoint with --quant, or a GPTQ, AWQ, GGUF, NVFP4, NF4 or FP8 one."
        )
    return _READERS[method](settings)


def _named_method(settings: Settings) -> str | None:
    key = settings.first_of("quant_method", "method")
    method = str(settings.get(key) or "").lower()
    # Some checkpoints have vLLM's and SGLang's names for ModelOpt's formats, such as modelopt_fp4.
    return "modelopt" if method.startswith("modelopt_") else method or None


def _implied_method(settings: Settings) -> str:
    if "quant_algo" in settings.values or "quant_algo" in settings.section("quantization"):
        return "modelopt"
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "gptq" if "desc_act" in settings else settings.text("quant_method")
