"""The loader against tensors that the safetensors package read whole and an oracle quantized whole."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from qinfer.loaders import Checkpoint, load_weights, read_spec, streaming
from qinfer.loaders.safetensors_file import StoredTensor
from qinfer.options import parse_options
from qinfer.plan import make_plan
from qkernels import load_backend
from tests.models import MODELS, ROUND_TRIPS

CPU = torch.device("cpu")


def loaded_ranks(folder, backend="torch", **options):
    plans = make_plan(read_spec(folder), Checkpoint(folder), parse_options(folder, **options), torch.float32)
    return [(plan, load_weights(plan.cuts, load_backend(backend), CPU, lambda done: None)) for plan in plans]


@pytest.mark.parametrize("quantization", list(ROUND_TRIPS))
@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=4)
@given(ranks=st.integers(1, 11), band_values=st.sampled_from([5000, 1 << 20]))
def test_the_weights_do_not_depend_on_the_rank_count(tiny, name, quantization, ranks, band_values):
    stored = {key: value for path in tiny(name).glob("*.safetensors") for key, value in load_file(path).items()}
    whole = {key: ROUND_TRIPS[quantization if "_proj.w" in key else None](value) for key, value in stored.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "BAND_VALUES", band_values)
        loaded = loaded_ranks(tiny(name), quantization=quantization, tensor_parallel_size=ranks)
    for plan, weights in loaded:
        for key, cut in plan.cuts.matrices.items():
            rows = torch.cat([whole[piece.tensor.name][piece.rows.start : piece.rows.stop] for piece in cut.pieces])
            expected = torch.nn.functional.pad(rows, (0, 64))[:, cut.columns.start : cut.columns.stop]
            assert torch.equal(weights.matrices[key].read_rows(torch.arange(len(rows))), expected), key


@pytest.mark.parametrize("backend", ["torch", "triton"])
@settings(max_examples=20)
@given(
    name=st.sampled_from(list(MODELS)),
    quantization=st.sampled_from(list(ROUND_TRIPS)),
    quantize_head=st.booleans(),
    tensor_parallel_size=st.integers(1, 7),
    kv_cache_dtype=st.sampled_from(["auto", "fp8", "fp8_e5m2"]),
)
def test_the_plans_bytes_are_those_allocated(tiny, backend, name, **options):
    if backend == "triton":
        pytest.importorskip("triton")
    for plan, weights in loaded_ranks(tiny(name), backend, **options):
        assert plan.weight_bytes == weights.nbytes
        assert plan.page_bytes * 3 == sum(layout.empty(3, CPU).nbytes for layout in plan.caches)


def test_a_rank_reads_only_its_rows_and_only_in_bands(tiny, monkeypatch):
    reads, read_rows = [], StoredTensor.read_rows
    monkeypatch.setattr(streaming, "BAND_VALUES", 4096)
    monkeypatch.setattr(
        StoredTensor, "read_rows", lambda self, rows: reads.append((self, rows)) or read_rows(self, rows)
    )
    loaded_ranks(tiny("phi3"), quantization="nf4", tensor_parallel_size=2)
    assert max(len(rows) * tensor.shape[1] for tensor, rows in reads if len(tensor.shape) == 2) <= 4096
    for name, height in [("0.self_attn.qkv_proj", 768), ("0.mlp.gate_up_proj", 640), ("lm_head", 301)]:
        assert sorted(row for tensor, rows in reads if name in tensor.name for row in rows) == list(range(height))
