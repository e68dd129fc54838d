"""The newer families as quantizers and trainers store them."""

import pytest
import torch

from qinfer import QinferError
from tests.models import edited_copy, oracle, oracle_logits, prompt_ids, relative_error
from tests.quantizers import awq, bitsandbytes, compressed_tensors, fp8, gptq, quantized_copy
from tests.ranks import logits_of, plans_of


def fp8_blocks(height=32, width=64):
    return {"quant_method": "fp8", "weight_block_size": [height, width]}, fp8(lambda name, weight: (height, width))


FORMATS = {
    "fp8": fp8_blocks,
    "fp8-whole": lambda: ({"quant_method": "fp8"}, fp8(lambda name, weight: (len(weight), weight.numel()))),
    "gptq": lambda: gptq(group_size=16, act_order=True, version=1),
    "awq": lambda: awq(16),
    "nf4": bitsandbytes,
    "packed": lambda: compressed_tensors("pack-quantized", 4, 16, symmetric=False),
}
RATES = ("in_proj_a", "in_proj_b", "shared_expert_gate")


def assert_runs_like(folder, original):
    prompt = prompt_ids(original, 18)
    expected = oracle_logits(oracle(original), prompt)
    assert relative_error(logits_of(folder, prompt, 3, "torch", decoded=1), expected) < 1e-4


@pytest.mark.sweep(6)
@pytest.mark.parametrize(
    ("name", "format_name", "left_alone"),
    [
        ("qwen3_5_moe", "gptq", ()),
        ("glm4_moe_lite", "gptq", ()),
        ("qwen3_5_moe", "awq", ("linear_attn", "shared_expert", "mlp.gate.")),
        ("qwen3_5", "fp8", RATES),
        ("qwen3_5", "nf4", ()),
        ("qwen3_5", "packed", ()),
        ("qwen3_next", "gptq", ()),
        ("qwen3_next", "fp8", RATES),
        ("gemma4_e2b", "gptq", ()),
        ("gemma4_e2b", "awq", ("per_layer",)),
        ("gemma4_moe", "gptq", ()),
        ("deepseek_v3", "fp8", ("mlp.gate.",)),
        ("glm4_moe", "packed", ("mlp.gate.", "shared_experts")),
        ("mistral3", "fp8-whole", ()),
        ("muse_glimmer", "gptq", ()),
        ("granite4", "gptq", ()),
    ],
)
def test_a_quantized_checkpoint_runs_and_converts(tiny, tmp_path, converted, name, format_name, left_alone):
    """Quantizers differ in what they leave in 16 bits. Some take even the routers and the delta rule's rates."""

    def is_chosen(tensor):
        is_linear = ".layers." in tensor and not any(word in tensor for word in ("norm", "conv1d", "vis", *left_alone))
        return is_linear or (not left_alone and "per_layer_model_projection" in tensor)

    quantized, decoded = quantized_copy(tiny(name), tmp_path, *FORMATS[format_name](), is_chosen)
    assert_runs_like(quantized, decoded)
    assert_runs_like(converted(quantized, tensor_parallel_size=2), decoded)


def stacked_copies(source, target, format_name, transposed=False):
    """Return a copy whose stacked experts are quantized where they lie, and one with the values that they stand for."""
    (settings, quantizer), decoded = FORMATS[format_name](), {}
    oracle(source).save_pretrained(target / "stacked", save_original_format=False)

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stored, values = zip(*(quantizer(name, expert) for expert in tensors.pop(name)), strict=True)
            decoded[name] = torch.stack(values)
            for suffix in stored[0]:
                stack = torch.stack([each[suffix] for each in stored])
                stack = stack.mT if transposed and stack.ndim == 3 else stack
                own = suffix.removeprefix("weight") if suffix.startswith("weight") else f"_{suffix}"
                tensors[name + own] = stack.contiguous()

    return (
        edited_copy(target / "stacked", target / "quantized", {"quantization_config": settings}, quantize),
        edited_copy(target / "stacked", target / "decoded", tensors=lambda tensors: tensors.update(decoded)),
    )


@pytest.mark.parametrize(
    ("name", "format_name", "transposed"),
    [("qwen3_vl_moe", "fp8", True), ("gemma4_moe", "packed", False), ("qwen3_5_moe", "fp8-whole", False)],
)
def test_experts_may_be_quantized_while_stacked(tiny, tmp_path, name, format_name, transposed):
    assert_runs_like(*stacked_copies(tiny(name), tmp_path, format_name, transposed))


@pytest.mark.parametrize("suffix", ["_scale_inv", "_weight_scale_2", "s.0.weight"])
def test_experts_in_another_layout_are_refused_by_name(tiny, tmp_path, suffix):
    """A block's scale cannot be divided between alternating rows. The other two are ModelOpt's and Unsloth's."""
    added = {(name := f"model.layers.0.mlp.experts.gate_up_proj{suffix}"): torch.ones(6, 2, 2)}
    with pytest.raises(QinferError, match=f"{name} .* layout that qinfer does not read"):
        plans_of(edited_copy(tiny("gpt_oss"), tmp_path / "model", tensors=lambda tensors: tensors.update(added)))


def test_the_prefix_of_the_text_part_may_be_repeated(tiny, tmp_path):
    """Some releases of transformers 5 saved Qwen3.5 with these names."""

    def repeat(tensors):
        for name in [name for name in tensors if name.startswith("model.language_model.")]:
            tensors[name.replace("language_model.", "language_model." * 3)] = tensors.pop(name)

    assert_runs_like(edited_copy(tiny("qwen3_5"), tmp_path / "model", tensors=repeat), tiny("qwen3_5"))
