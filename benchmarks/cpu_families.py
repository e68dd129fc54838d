"""Does the cpu backend run Qwen3.5, Gemma 4 and gpt-oss as fast as llama.cpp? Each is a small shape, at 4 bits.

Both get random weights of the same shapes. They are loaded at once and take turns, and figures are medians.
"""

import importlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import torch

from .contenders import Qinfer, describe_machine
from .llama_cpp_peer import LlamaCpp, as_gguf, describe_llama_cpp
from .turns import Workload, print_pairs

_HIDDEN, _VOCABULARY, _CONTEXT = 1024, 16384, 4096
_COMMON = {"hidden_size": _HIDDEN, "vocab_size": _VOCABULARY, "max_position_embeddings": _CONTEXT, "pad_token_id": 0}
# The settings of transformers. The first is a third of Qwen3.5-0.8B's layers. The heads are those of the real models.
_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {"num_hidden_layers": 8, "intermediate_size": 3584, "tie_word_embeddings": True}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "gemma4_text": {"num_hidden_layers": 6, "intermediate_size": 768, "hidden_size_per_layer_input": 0}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 1024}
    | {"global_head_dim": 512, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 8, "moe_intermediate_size": 256}
    | {"final_logit_softcapping": 30.0},
    "gpt_oss": {"num_hidden_layers": 6, "intermediate_size": 1024, "num_local_experts": 8, "num_experts_per_tok": 4}
    | {"num_attention_heads": 24, "num_key_value_heads": 3, "head_dim": 64, "sliding_window": 128},
}
# The same for llama.cpp: the architecture, and its settings.
_PEER_SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_5_text": (
        "qwen35",
        {"block_count": 8, "feed_forward_length": 3584, "attention.head_count": 8, "attention.head_count_kv": 2}
        | {"attention.key_length": 256, "attention.value_length": 256}
        | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
        | {"ssm.conv_kernel": 4, "ssm.inner_size": 2048, "ssm.state_size": 128}
        | {"ssm.time_step_rank": 16, "ssm.group_count": 16},
    ),
    "gemma4_text": (
        "gemma4",
        {"block_count": 6, "feed_forward_length": 768, "embedding_length_per_layer_input": 0}
        | {"attention.head_count": 8, "attention.head_count_kv": [4] * 5 + [1]}
        | {"attention.sliding_window": 1024, "attention.sliding_window_pattern": [True] * 5 + [False]}
        | {"attention.key_length": 512, "attention.value_length": 512, "rope.dimension_count": 512}
        | {"attention.key_length_swa": 256, "attention.value_length_swa": 256, "rope.dimension_count_swa": 256}
        | {"expert_count": 16, "expert_used_count": 8, "expert_feed_forward_length": 256}
        | {"final_logit_softcapping": 30.0},
    ),
    "gpt_oss": (
        "gpt-oss",
        {"block_count": 6, "feed_forward_length": 1024, "attention.head_count": 24, "attention.head_count_kv": 3}
        | {"attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 128}
        | {"expert_count": 8, "expert_used_count": 4, "expert_feed_forward_length": 1024},
    ),
}

Shapes = dict[str, tuple[int, ...]]


def _attention(queries: int, keys: int, gates: int = 0) -> Shapes:
    rows = {"attn_q": queries + gates, "attn_k": keys, "attn_v": keys}
    return {name: (count, _HIDDEN) for name, count in rows.items()} | {"attn_output": (_HIDDEN, queries)}


def _mlp(width: int, suffix: str = "", experts: tuple[int, ...] = ()) -> Shapes:
    shapes = {"gate": (width, _HIDDEN), "up": (width, _HIDDEN), "down": (_HIDDEN, width)}
    return {f"ffn_{name}{suffix}": (*experts, *shape) for name, shape in shapes.items()}


def _peer_layer(model_type: str, layer: int) -> Shapes:
    """Return one layer's tensors, by llama.cpp's names. One without a dot is a weight."""
    shapes: Shapes = dict.fromkeys(("attn_norm", "post_attention_norm"), (_HIDDEN,))
    if model_type == "gpt_oss":
        own = _attention(24 * 64, 3 * 64) | _mlp(1024, "_exps", (8,)) | {"ffn_gate_inp": (8, _HIDDEN)}
        return shapes | own | {f"{name}.bias": shape[:-1] for name, shape in own.items()} | {"attn_sinks": (24,)}
    if model_type == "gemma4_text":
        head_dim, kv_heads = (512, 1) if layer == 5 else (256, 4)
        shapes |= _attention(8 * head_dim, kv_heads * head_dim) | _mlp(768)
        shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (head_dim,)) | {"layer_output_scale": (1,)}
        norms = (
            "ffn_norm",
            "post_ffw_norm",
            "post_ffw_norm_1",
            "post_ffw_norm_2",
            "pre_ffw_norm_2",
            "ffn_gate_inp.scale",
        )
        shapes |= dict.fromkeys(norms, (_HIDDEN,)) | {"ffn_gate_inp": (16, _HIDDEN), "ffn_down_exps.scale": (16,)}
        shapes |= {"ffn_gate_up_exps": (16, 512, _HIDDEN), "ffn_down_exps": (16, _HIDDEN, 256)}
        return {name: shape for name, shape in shapes.items() if (name, layer) != ("attn_v", 5)}
    if layer % 4 == 3:
        return shapes | _mlp(3584) | _attention(2048, 512, 2048) | {"attn_q_norm": (256,), "attn_k_norm": (256,)}
    shapes |= {"attn_qkv": (6144, _HIDDEN), "attn_gate": (2048, _HIDDEN), "ssm_out": (_HIDDEN, 2048)}
    shapes |= {"ssm_conv1d": (6144, 4), "ssm_alpha": (16, _HIDDEN), "ssm_beta": (16, _HIDDEN)}
    return shapes | _mlp(3584) | {"ssm_dt.bias": (16,), "ssm_a.": (16,), "ssm_norm": (128,)}


def _peer_tensors(model_type: str, layers: int) -> Iterator[tuple[str, torch.Tensor]]:
    shapes: Shapes = {"token_embd.weight": (_VOCABULARY, _HIDDEN), "output_norm.weight": (_HIDDEN,)}
    extras: dict[str, Shapes] = {
        "gpt_oss": {"output.weight": (_VOCABULARY, _HIDDEN)},
        "gemma4_text": {"rope_freqs.weight": (256,)},
    }
    for layer in range(layers):
        for name, shape in _peer_layer(model_type, layer).items():
            shapes[f"blk.{layer}.{name.rstrip('.') if '.' in name else name + '.weight'}"] = shape
    for name, shape in (shapes | extras.get(model_type, {})).items():
        mean = -1 if name.endswith("ssm_a") else 1 if len(shape) == 1 and "bias" not in name else 0
        is_float32 = len(shape) == 1 or any(part in name for part in ("bias", "conv1d", "gate_inp"))
        yield name, torch.empty(shape).normal_(mean, 0.02).to(torch.float32 if is_float32 else torch.float16)


def _write_gguf(folder: Path, path: Path, matrix_type: str) -> None:
    assert matrix_type == "F16"
    gguf: Any = importlib.import_module("gguf")
    architecture, settings = _PEER_SETTINGS[folder.name]
    common = {"context_length": _CONTEXT, "embedding_length": _HIDDEN, "vocab_size": _VOCABULARY}
    writer = gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (common | settings | {"attention.layer_norm_rms_epsilon": 1e-6}).items():
        adders[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("no_vocab")
    for name, tensor in _peer_tensors(folder.name, settings["block_count"]):
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(folder: Path) -> None:
    """The folder's name is the model's type."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(folder.name, **_COMMON, **_SHAPES[folder.name])
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)


@click.command(help=__doc__)
@click.argument("model_types", nargs=-1, type=click.Choice(list(_SHAPES)))
@click.option("--prefill", default=256, show_default=True, help="The tokens of the prompt that is timed.")
@click.option("--context", "contexts", default=(128,), multiple=True, show_default=True, help="Decode after this.")
@click.option("--rounds", default=7, show_default=True, help="Turns for each contender.")
def main(model_types: tuple[str, ...], prefill: int, contexts: tuple[int, ...], rounds: int) -> None:
    print(describe_machine(), describe_llama_cpp(), sep="\n")
    for model_type in model_types or _SHAPES:
        print(f"\n{model_type}", flush=True)
        with tempfile.TemporaryDirectory(prefix="qinfer-benchmark-") as scratch:
            write_model(folder := Path(scratch, model_type))
            ours, peer = Qinfer("int4", quantize_head=True), LlamaCpp("Q4_0")
            with as_gguf(folder, peer.quant, _write_gguf) as file:
                print_pairs([(ours, peer)], {ours: folder, peer: file}, Workload(prefill, contexts, rounds))


if __name__ == "__main__":
    main()
