"""The formats of quantized checkpoints, by the `quant_method` of their settings."""

from collections.abc import Callable

from ..errors import QinferError
from ..settings import Settings
from .awq import Awq
from .bnb import Bitsandbytes
from .compressed_tensors import CompressedTensors
from .format import Format, Module, StoredMatrix
from .fp8 import Fp8
from .gptq import Gptq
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
    "compressed-tensors": CompressedTensors.read,
}
# Older checkpoints keep their settings only here.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_SHOWN_AS = {"exl2": "EXL2", "exl3": "EXL3", "mlx": "MLX"}


def read_format(config: Settings) -> Format | None:
    """Return None for a checkpoint that is not quantized."""
    settings = Settings(config.path, config.section("quantization_config") or config.section("compression_config"))
    method = "mlx" if isinstance(config.get("quantization"), dict) else settings.get("quant_method")
    for name, implied in SETTINGS_FILES.items():
        if (path := config.path.with_name(name)).exists() and method in (None, implied):
            own = Settings.read(path)
            settings = settings.with_defaults(own.values) if settings.values else own
            method = settings.get("quant_method", implied)
    if not (method or settings.values):
        return None

    method = str(method or _implied_method(settings)).lower()
    if method not in _READERS:
        raise QinferError(
            f"{config.path.parent} is quantized as {_SHOWN_AS.get(method, method)}, which qinfer does not read. Use "
            "the model's 16-bit checkpoint with --quant, or a GPTQ, AWQ, NF4, FP8 or compressed-tensors one."
        )
    return _READERS[method](settings)


def _implied_method(settings: Settings) -> str:
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "gptq" if "desc_act" in settings else settings.text("quant_method")
