"""Warm a model up as a worker does, under the stand-in GPU, and print how many kernels later steps still compile."""

import json
import sys
from pathlib import Path

import torch

from qinfer.loaders import Checkpoint, load_weights, read_spec
from qinfer.options import parse_options
from qinfer.placement import Placement
from qinfer.plan import make_plan
from qinfer.worker.batch import Batch, Chunk, pack_batch
from qinfer.worker.decoder import Decoder
from qinfer.worker.group import Group
from qkernels import load_backend
from tests.qkernels.compiler import stand_in_for


def main(folder):
    launches, cpu = stand_in_for(86), torch.device("cpu")
    spec, backend = read_spec(folder), load_backend("triton")
    options = parse_options(folder, quantization="fp8", kv_cache_dtype="fp8")
    [plan] = make_plan(spec, Checkpoint(folder), options, torch.float16)
    weights = load_weights(plan.cuts, backend, cpu, lambda done: None)
    caches = [layout.empty(16, cpu) for layout in plan.caches]
    group = Group(0, Placement((cpu,), "triton", torch.float16, 1), folder)
    decoder = Decoder(spec, plan, [plan.shard.vocabulary], weights, caches, backend, group, cpu)

    def kernels_after(batches):
        for chunks in batches:
            decoder.forward(Batch.unpack(*pack_batch(chunks), cpu))
        return len({launch.kernel.hash for launch in launches})

    warm = kernels_after([Chunk.for_warm_up(tokens)] for tokens in backend.warm_up_tokens)
    mixes = [[1], [1, 1, 1], [1] * 16, [1] * 33, [2], [64], [1, 5, 37]]
    later = kernels_after([Chunk([0] * count, 100, range(16), 0, 1) for count in mix] for mix in mixes)
    print(json.dumps({"warm": warm, "later": later}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
