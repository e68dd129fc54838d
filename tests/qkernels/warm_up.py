"""Warm a model up as a worker does, under the stand-in GPU, and print how many kernels later steps still compile."""

import json
import sys
from pathlib import Path

import torch

from qinfer.messages import Load
from qinfer.worker.batch import Chunk, pack_batch
from qinfer.worker.decoder import Decoder
from qinfer.worker.group import Group
from qinfer.worker.offload import load_holding
from qkernels import load_backend
from tests.qkernels.compiler import stand_in_for
from tests.ranks import placement_on, plans_of


def main(folder):
    launches, cpu = stand_in_for(86), torch.device("cpu")
    spec, [plan] = plans_of(folder, torch.float16, quantization="fp8", kv_cache_dtype="fp8")
    backend, placement = load_backend("triton"), placement_on(cpu, 1, "triton", torch.float16)
    holding = load_holding(plan, backend, cpu, lambda done: None)
    caches = plan.empty_caches(dict.fromkeys(spec.windows, 16), cpu)
    [load] = Load.for_each(placement, [plan])
    decoder = Decoder(load, holding, caches, backend, Group(0, placement, None))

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
