"""Warm a model up as a worker does, under the stand-in GPU, and print how many kernels later steps still compile."""

import json
import sys
from pathlib import Path

import torch

from qinfer.loaders import load_weights
from qinfer.messages import Load
from qinfer.placement import Placement
from qinfer.worker.batch import Chunk, pack_batch
from qinfer.worker.decoder import Decoder
from qinfer.worker.group import Group
from qkernels import load_backend
from tests.qkernels.compiler import stand_in_for
from tests.ranks import plans_of


def main(folder):
    launches, cpu = stand_in_for(86), torch.device("cpu")
    spec, [plan] = plans_of(folder, torch.float16, quantization="fp8", kv_cache_dtype="fp8")
    backend, placement = load_backend("triton"), Placement((cpu,), "triton", torch.float16, 1)
    weights = load_weights(plan.cuts, backend, cpu, lambda done: None)
    caches = [layout.empty(16, cpu) for layout in plan.caches]
    load = Load(0, spec, placement, plan, (plan.shard.vocabulary,))
    decoder = Decoder(load, weights, caches, backend, Group(0, placement, folder))

    def kernels_after(batches):
        for chunks in batches:
            decoder.forward(*pack_batch(chunks, spec.windows))
        return len({launch.kernel.hash for launch in launches})

    warm = kernels_after([Chunk.for_warm_up(tokens, spec.windows)] for tokens in backend.warm_up_tokens)
    pages = dict.fromkeys(spec.windows, range(16))
    mixes = [[1], [1, 1, 1], [1] * 16, [1] * 33, [2], [64], [1, 5, 37]]
    later = kernels_after([Chunk([0] * count, 100, pages, 0, 1) for count in mix] for mix in mixes)
    print(json.dumps({"warm": warm, "later": later}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
