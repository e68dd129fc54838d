"""llama.cpp's quantizer, from llama-cpp-python, which is no dependency of the tests."""

import ctypes

import pytest


def quantize(source, out, quantization):
    llama_cpp = pytest.importorskip("llama_cpp")
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quantization}"), 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(settings)) == 0
