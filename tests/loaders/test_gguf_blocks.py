"""GGUF's blocks become weights with the values that the gguf package decodes."""

import gguf
import pytest
import torch

from qinfer.loaders.gguf.blocks import BLOCK_TYPES, layout_of, weight_from_blocks

pytestmark = pytest.mark.parametrize("number", BLOCK_TYPES, ids=[each.name for each in BLOCK_TYPES.values()])


def random_blocks(number, rows, columns):
    """Return random bytes that decode to finite values, and those values."""
    ggml_type = gguf.GGMLQuantizationType(number)
    assert ggml_type.name == BLOCK_TYPES[number].name
    block_columns, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    count = rows * columns // block_columns
    blocks = torch.randint(256, (2 * count + 9, block_bytes), generator=torch.Generator().manual_seed(number)).byte()
    with gguf.quants.np.errstate(all="ignore"):
        values = torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), ggml_type))
    kept = values.isfinite().all(dim=1).nonzero()[:count, 0]
    return blocks[kept].view(rows, -1), values[kept].view(rows, columns)


def test_the_values_are_exactly_those_of_the_file(number):
    data, values = random_blocks(number, 40, 768)
    assert torch.equal(weight_from_blocks(number, data).decode(), values)
    size, columns = BLOCK_TYPES[number].nbytes, BLOCK_TYPES[number].columns
    for rows in (slice(0, 0), slice(1, 2), slice(3, 9)):
        window = weight_from_blocks(number, data[rows, size : 2 * size])
        assert torch.equal(window.decode(), values[rows, columns : 2 * columns])
    assert torch.equal(data, random_blocks(number, 40, 768)[0])


@pytest.mark.parametrize("run", [128, 256])
def test_the_layout_is_the_weights_and_at_most_a_tenth_larger_than_the_file(number, run):
    data, _ = random_blocks(number, 3, 1024)
    weight = weight_from_blocks(number, data).reorder_runs(torch.arange(1024 // run), run)
    layout = layout_of(number, 3, 1024, run)
    blanks = layout.empty(torch.device("meta"))
    assert (weight.kind, weight.groups) == (layout.kind, layout.groups)
    assert {name: (each.shape, each.dtype) for name, each in weight.named_tensors.items()} == {
        name: (each.shape, each.dtype) for name, each in blanks.named_tensors.items()
    }
    assert layout.nbytes <= 1.1 * data.nbytes


def test_cutting_at_any_tile_commutes_with_decoding(number):
    data, values = random_blocks(number, 2, 768)
    weight = weight_from_blocks(number, data)
    for start in range(0, 768, 64):
        for stop in (start + 64, start + 100, start + 320):
            cut = weight.slice_columns(range(start, stop))
            assert torch.equal(cut.decode()[:, : 768 - start], values[:, start:stop])
            assert cut.decode().isfinite().all()
            again = cut.slice_columns(range(64, stop - start)).decode()
            assert torch.equal(again[:, : max(704 - start, 0)], values[:, start + 64 : stop])


@pytest.mark.parametrize("run", [32, 64, 128])
def test_runs_of_columns_can_be_reordered(number, run):
    data, values = random_blocks(number, 3, 768)
    order = torch.randperm(768 // run)
    weight = weight_from_blocks(number, data).reorder_runs(order, run)
    assert torch.equal(weight.decode(), values.view(3, -1, run)[:, order].flatten(1))
