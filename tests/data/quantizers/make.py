"""Writes the checkpoints in this folder with the real quantizers, each with the logits that its own tool gives.

    pip install auto-round==0.16.1 nvidia-modelopt==0.49.0
    python -m tests.data.quantizers.make [NAME...]

The model is a tiny random Llama. Activations are never quantized for the logits.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.models import byte_level_tokenizer, write_model

HERE = Path(__file__).parent
SHAPE = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
TOKENS = torch.arange(16) * 7 % 32

FINER = {"model.layers.0.self_attn.v_proj": {"bits": 8, "group_size": 64}, "model.layers.0.mlp.up_proj": {"bits": 16}}
AUTO_ROUND = {
    "auto-round-gptq": {"bits": 4, "sym": True, "layer_config": FINER},
    "auto-round-awq": {"bits": 4, "sym": False},
    "auto-round-3-bit": {"bits": 3, "sym": False},
    "auto-round-6-bit": {"bits": 6, "sym": False},
}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
MODELOPT = {
    "modelopt-nvfp4": {"*_proj": NVFP4},
    "modelopt-mixed": {"*self_attn*": {"num_bits": (4, 3), "axis": None}, "*mlp*": NVFP4, "*lm_head": NVFP4},
}


def auto_round(model, folder, settings):
    from auto_round import AutoRound

    tool = AutoRound(model, byte_level_tokenizer(), group_size=32, iters=0, disable_opt_rtn=True, **settings)
    with tempfile.TemporaryDirectory() as scratch:
        tool.quantize_and_save(scratch, format="auto_round")
        shutil.copytree(next(Path(scratch).rglob("config.json")).parent, folder)
    if settings == AUTO_ROUND["auto-round-awq"]:  # auto-round has no layer that runs this layout on a CPU
        return decoded(folder, unpack_awq)(TOKENS[None]).logits[0]
    backend = transformers.AutoRoundConfig(backend="torch")
    packed = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=backend, dtype=torch.float32)
    return torch.nn.Module.float(packed)(TOKENS[None]).logits[0]


def modelopt(model, folder, rules):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    quantizers = [{"quantizer_name": f"{name}.weight_quantizer", "cfg": each} for name, each in rules.items()]
    config = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *quantizers], "algorithm": "max"}
    mtq.quantize(model, config, lambda each: each(TOKENS[None]))
    export_hf_checkpoint(model, export_dir=folder)
    return decoded(folder, unpack_modelopt)(TOKENS[None]).logits[0]


def unpack_awq(tensors, module):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    codes, zeros, scales = (tensors[f"{module}.{suffix}"] for suffix in ("qweight", "qzeros", "scales"))
    return dequantize_gemm(codes, zeros, scales.float(), 4, 32).T


def unpack_modelopt(tensors, module):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scales = tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"]
    if codes.dtype != torch.uint8:
        return codes.float() * scales
    factors = {"scale": scales, "double_scale": tensors[f"{module}.weight_scale_2"], "block_sizes": {-1: 16}}
    shape = torch.Size([len(codes), 2 * codes.shape[1]])
    return NVFP4QTensor(shape, torch.float32, codes).dequantize(torch.float32, **factors)


def decoded(folder, unpack):
    config, tensors = transformers.AutoConfig.from_pretrained(folder), load_file(folder / "model.safetensors")
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        is_plain = name in tensors and tensors[name].itemsize > 1
        weight.copy_(tensors[name] if is_plain else unpack(tensors, name.removesuffix(".weight")))
    return model


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for case in sys.argv[1:] or [*AUTO_ROUND, *MODELOPT]:
        shutil.rmtree(HERE / case, ignore_errors=True)
        with tempfile.TemporaryDirectory() as source:
            write_model(("llama", torch.float16, SHAPE | {"num_hidden_layers": 1, "vocab_size": 32}), Path(source))
            plain = transformers.AutoModelForCausalLM.from_pretrained(source)
            plain.config.name_or_path = ""
            write = auto_round if case in AUTO_ROUND else modelopt
            logits = write(plain, HERE / case, (AUTO_ROUND | MODELOPT)[case])
        for path in (HERE / case).iterdir():
            if path.name not in ("config.json", "hf_quant_config.json", "model.safetensors"):
                path.unlink()
        save_file({"input_ids": TOKENS, "logits": logits.float().contiguous()}, HERE / case / "expected.safetensors")
