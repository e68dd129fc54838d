"""Quantized, tensor-parallel LLM inference on any number of GPUs.

`__version__` and the names in `__all__` are the whole Python interface. Every submodule is private.
"""

import importlib as _importlib
import typing as _typing
from pathlib import Path as _Path

if _typing.TYPE_CHECKING:
    from .config.structured_outputs import GuidedDecodingParams, StructuredOutputsParams
    from .llm import LLM, TextPrompt, TokensPrompt
    from .loaders import QinferError
    from .outputs import CompletionOutput, Logprob, RequestOutput
    from .sampling_params import SamplingParams

    __version__: str

__all__ = [
    "LLM",
    "CompletionOutput",
    "GuidedDecodingParams",
    "Logprob",
    "QinferError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Imported on first use, so that `qinfer --help` does not wait for PyTorch.
_HOMES = {
    "LLM": ".llm",
    "CompletionOutput": ".outputs",
    "GuidedDecodingParams": ".config.structured_outputs",
    "Logprob": ".outputs",
    "QinferError": ".loaders",
    "RequestOutput": ".outputs",
    "SamplingParams": ".sampling_params",
    "StructuredOutputsParams": ".config.structured_outputs",
    "TextPrompt": ".llm",
    "TokensPrompt": ".llm",
}

# In a checkout, `qinfer.loaders` lies beside this package rather than inside it.
if not _Path(__file__).with_name("loaders").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))


def __getattr__(name: str) -> _typing.Any:
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version("qinfer")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return list(__all__)
