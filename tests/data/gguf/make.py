"""Writes this folder's files, of small random models, with llama.cpp's converter and quantizer.

Install llama-cpp-python 0.3.38, and let LLAMA_CPP be the folder vendor/llama.cpp of its source distribution:

    PYTHONPATH=$LLAMA_CPP/gguf-py:$LLAMA_CPP python -m tests.data.gguf.make [NAME...]
"""

import copy
import ctypes
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from conversion import ModelBase, ModelType, get_model_architecture, get_model_class
from safetensors.torch import load_file, save_file

from tests.llama_cpp_tools import quantize
from tests.models import LLAMA3_ROPE, byte_level_tokenizer, oracle, oracle_logits, write_model
from tests.newer_models import EYE, ONE_GLOBAL_HEAD, QWEN_EYE, SHARPENED_YARN, WINDOWS, YARN
from tests.prediction_heads import with_head

HERE = Path(__file__).parent
PROMPT = torch.randint(280, (40,), generator=torch.Generator().manual_seed(0))
KEPT_POSITIONS = torch.tensor([9, 38, 39])

BASE = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 280}
BASE |= {"num_key_value_heads": 2, "tie_word_embeddings": True}
HEADS = BASE | {"head_dim": 16}
# Only rows of 256 get the K types. The others fall back to Q5_0, Q8_0 and IQ4_NL.
WIDE_MLP = {"intermediate_size": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = HEADS | {"query_pre_attn_scalar": 16, "sliding_window": 12}
GEMMA4 = HEADS | WINDOWS | {"global_head_dim": 32, "final_logit_softcapping": 4.0, "hidden_size_per_layer_input": 0}
DELTA = HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16}
DELTA |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_value_head_dim": 32}
DELTA_MOE = DELTA | EXPERTS | {"shared_expert_intermediate_size": 32}
SIGMOID = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
SIGMOID |= {"routed_scaling_factor": 1.7, "n_group": 1, "topk_group": 1}
LATENT = BASE | SIGMOID | {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
HEAD = {"num_nextn_predict_layers": 1}
GRANITE = BASE | {"embedding_multiplier": 6.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
GRANITE |= {"logits_scaling": 3.0}
QWEN_VL = HEADS | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "mrope_section": [4, 2, 2]}}
QWEN_VISION = {"vision_config": QWEN_EYE | {"out_hidden_size": 32, "deepstack_visual_indexes": [], "patch_size": 2}}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.0, 3.0, 6.0]}

# name: (model type, settings, quantization, the converter's options)
MODELS = {
    "llama": (
        "llama",
        HEADS | {"hidden_size": 256, "num_hidden_layers": 1, "rope_parameters": LLAMA3_ROPE},
        "Q4_K_M",
        {},
    ),
    "llama-biases": ("llama", BASE | {"attention_bias": True, "mlp_bias": True}, "Q4_1", {"fuse_qkv": True}),
    "mistral": ("mistral", BASE | WIDE_MLP | {"sliding_window": None, "tie_word_embeddings": False}, "IQ3_S", {}),
    "mixtral": ("mixtral", BASE | {"num_local_experts": 3, "intermediate_size": 32}, "Q4_0", {}),
    "phi3": (
        "phi3",
        BASE | {"original_max_position_embeddings": 32, "sliding_window": 20, "rope_parameters": LONGROPE},
        "Q5_1",
        {},
    ),
    "qwen2": ("qwen2", BASE | WIDE_MLP | {"rope_parameters": YARN}, "Q2_K", {}),
    "qwen3": ("qwen3", BASE | WIDE_MLP | {"head_dim": 24}, "Q3_K_M", {}),
    "qwen3_moe": ("qwen3_moe", HEADS | EXPERTS | {"norm_topk_prob": True}, "Q4_K_M", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, "Q8_0", {}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {"num_hidden_layers": 6, "intermediate_size": 32}
        | {
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
            }
        },
        "Q4_0",
        {},
    ),
    "gemma4": ("gemma4_text", GEMMA4 | ONE_GLOBAL_HEAD | WIDE_MLP, "IQ4_XS", {}),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4 | ONE_GLOBAL_HEAD | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2},
        "Q4_0",
        {},
    ),
    "gemma4_e2b": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"intermediate_size": 32, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 280},
        "Q4_0",
        {},
    ),
    "qwen3_5": (
        "qwen3_5",
        {"text_config": DELTA | {"linear_value_head_dim": 128}, "tie_word_embeddings": True} | QWEN_VISION,
        "Q4_K_M",
        {},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_MOE, "Q4_0", {"fuse_gate_up_exps": True}),
    "qwen3_next": ("qwen3_next", DELTA_MOE, "Q4_0", {}),
    "qwen3_vl": ("qwen3_vl", {"text_config": QWEN_VL} | QWEN_VISION, "Q4_0", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {"text_config": QWEN_VL | EXPERTS} | QWEN_VISION, "Q4_0", {}),
    "gpt_oss": (
        "gpt_oss",
        HEADS
        | WINDOWS
        | {"num_local_experts": 3, "num_experts_per_tok": 2, "rope_parameters": YARN | {"truncate": False}},
        "MXFP4_MOE",
        {},
    ),
    "mistral3": (
        "mistral3",
        {
            "text_config": HEADS
            | {"model_type": "ministral3", "rope_parameters": SHARPENED_YARN | {"llama_4_scaling_beta": 0.4}},
            "vision_config": EYE | {"model_type": "pixtral", "head_dim": 16},
        },
        "Q4_0",
        {},
    ),
    "muse_glimmer": (
        "muse_glimmer",
        {"text_config": HEADS | {"sliding_window": 12, "final_logit_softcapping": 1.0, "qk_scale_factor": 2.5}}
        | {"vision_config": EYE, "out_hidden_size": 32, "projector_hidden_size": 16},
        "Q4_0",
        {},
    ),
    "smollm3": ("smollm3", BASE | WIDE_MLP | {"no_rope_layers": [0, 1]}, "Q5_K_M", {}),
    "granite": ("granite", GRANITE, "Q4_0", {}),
    "glm4_moe": ("glm4_moe", HEADS | SIGMOID | {"attention_bias": True, "use_qk_norm": True} | HEAD, "Q4_0", {}),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"q_lora_rank": 32, "v_head_dim": 48} | HEAD, "Q4_0", {}),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": 32, "v_head_dim": 16, "n_group": 2, "n_shared_experts": 2, "scoring_func": "sigmoid"}
        | {"rope_parameters": SHARPENED_YARN | {"mscale": 0.8}},
        "Q4_0",
        {},
    ),
}
LATTICES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0")


def convert(folder, out, **options):
    model_class = get_model_class(get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT))
    converter = model_class(folder, gguf.LlamaFileType.ALL_F32, out, eager=True, model_name=out.stem, **options)
    # The converter knows tokenizers by a list of hashes.
    inner = getattr(converter, "impl", converter)
    inner.get_vocab_base_pre, inner.set_vocab = lambda tokenizer: "gpt-2", inner._set_vocab_gpt2
    converter.write()


def make_distinct(tensors):
    """Nudge the weights until no two are equal. Each can then be found in a file, wherever the converter puts it."""
    bits, order = torch.cat([each.flatten() for each in tensors]).view(torch.int32).long().sort()
    steps = torch.arange(len(bits))
    values = ((bits - steps).cummax(0).values + steps).int()[order.argsort()].view(torch.float32)
    for tensor, own in zip(tensors, values.split([each.numel() for each in tensors]), strict=True):
        tensor.copy_(own.view(tensor.shape))


def round_like(model, exact, quantized):
    """Give a model the values that `gguf` decodes from a file, with no knowledge of the file's names or orders."""
    before, after = ({each.name: each for each in gguf.GGUFReader(path).tensors} for path in (exact, quantized))
    changed = [name for name, each in after.items() if each.tensor_type != before[name].tensor_type]
    if any(".nextn." in name for name in after):
        changed = [name for name in changed if not name.startswith("blk.2.")]  # transformers has no prediction head
    old = torch.from_numpy(np.concatenate([before[name].data.ravel() for name in changed]))
    decoded = (gguf.dequantize(after[name].data, after[name].tensor_type).ravel() for name in changed)
    (old, order), new = old.sort(), torch.from_numpy(np.concatenate(list(decoded)))
    for parameter in model.parameters():
        places = torch.searchsorted(old, parameter).clamp(max=len(old) - 1)
        parameter.copy_(torch.where(old[places] == parameter, new[order[places]], parameter))


def make(name, scratch):
    model_type, settings, quantization, options = MODELS[name]
    folder, exact, out = scratch / name, scratch / f"{name}.gguf", HERE / f"{name}.gguf"
    write_model((model_type, torch.float32, settings), folder)
    tokenizer = byte_level_tokenizer()
    if model_type.startswith(("qwen2", "qwen3_5")):  # or its class would add a token
        tokenizer.pad_token = tokenizer.unk_token = "<pad>"
    tokenizer.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    make_distinct(list(tensors.values()))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = copy.deepcopy(oracle(folder))
    if name == "qwen3_vl_moe":  # the converter expects the experts as the released checkpoints have them
        tensors |= {key: each.mT.contiguous() for key, each in tensors.items() if ".experts." in key}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if name.startswith(("qwen3_5", "qwen3_next", "glm")):
        folder, _ = with_head(folder, scratch / f"{name}-with-head")
    convert(folder, exact, **options)
    quantize(exact, out, quantization)
    round_like(model, exact, out)
    return oracle_logits(model, PROMPT.tolist())[KEPT_POSITIONS]


def make_lattices():
    """Most of these types need importances, so each is made by ggml's function for one matrix."""
    quantize_rows, pointer, size = llama_cpp.llama_cpp._lib.ggml_quantize_chunk, ctypes.c_void_p, ctypes.c_int64
    quantize_rows.argtypes = ctypes.c_int, pointer, pointer, size, size, size, pointer
    values, importances = np.random.default_rng(0).normal(0, 0.02, (16, 256)).astype("f"), np.ones(256, "f")
    writer = gguf.GGUFWriter(HERE / "lattices.gguf", "none")
    writer.add_tensor("F32", values)
    for kind in (gguf.GGMLQuantizationType[name] for name in LATTICES):
        blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
        quantize_rows(kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, importances.ctypes.data)
        writer.add_tensor(kind.name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    path = HERE / "expected.safetensors"
    expected = (load_file(path) if path.exists() else {}) | {"input_ids": PROMPT, "positions": KEPT_POSITIONS}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or [*MODELS, "lattices"]:
            if name == "lattices":
                make_lattices()
            else:
                expected[name] = make(name, Path(scratch))
                save_file(expected, path)
