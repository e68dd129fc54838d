"""Run models as a worker does, under the stand-in GPU, and print what a CUDA graph and the warm-up rely on."""

import json
import sys
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.stand_in import stand_in_for
from qinfer import SamplingParams
from qinfer.model.batch import Chunk, page_table
from qinfer.planning.hardware import Gpu
from qinfer.planning.placement import Placement, RankDevice
from qinfer.worker.communicator import Communicator
from qinfer.worker.messages import Limits, Load
from qinfer.worker.model_runner import ModelRunner
from qinfer.worker.offload import load_rank_weights
from qinfer.worker.sampler import Sampler, sample
from qinfer.worker.warm_up import warm_up
from qkernels import Handover, load_backend
from tests.ranks import plans_of

# They read values on the host, or bring the host's to the device.
HOST_CALLS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__", "tensor", "new_tensor"}
HOST_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "lift_fresh", "_unique2"}


class Calls(TorchFunctionMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.names.add(function.__name__)
        return function(*arguments, **options or {})


class Trace(TorchDispatchMode):
    """Every operation and launch with its arguments. The step's own memory is kept alive, and named in order."""

    def __init__(self, events):
        super().__init__()
        self.events, self.names, self.own = events, set(), {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.names.add(operation.overloadpacket.__name__)
        self.events.append((str(operation), arguments, options))
        given = {each.untyped_storage().data_ptr() for each in tree_leaves(arguments) if torch.is_tensor(each)}
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (address := tensor.untyped_storage().data_ptr()) not in given:
                self.own[address] = len(self.own), tensor
        return result

    def described(self):
        def describe(value):
            if not torch.is_tensor(value):
                return value
            address = value.untyped_storage().data_ptr()
            return self.own.get(address, [address])[0], value.storage_offset(), value.shape, value.stride()

        events = [
            each if isinstance(each, tuple) else (each.name, each.grid, each.arguments, each.options)
            for each in self.events
        ]
        return repr(tree_map(describe, events))


@torch.inference_mode()
def examine(folder, quantization, launches):
    cpu, backend, traces, host_work = torch.device("cpu"), load_backend("triton"), [], set()

    def capture(step):
        def traced():
            start, calls = len(launches), set()
            with Calls(calls), Trace(launches) as trace:
                step()
            trace.events = launches[start:]
            traces.append(trace.described())
            host_work.update(calls & HOST_CALLS, trace.names & HOST_OPERATIONS)

        step()
        traced()
        return traced

    backend.capture = capture
    others = {"bits": 4.6, "kv_cache_dtype": "int8,int4"} if quantization == "int" else {"kv_cache_dtype": "fp8"}
    if quantization == "in-ram":
        quantization, others = "int4", {"cpu_experts": "all"}
    spec, [plan] = plans_of(folder, torch.float16, quantization=quantization, **others)
    placement = Placement((RankDevice(0, cpu, Gpu("a card", 1 << 34, (8, 6)), 1),), 1, "triton", torch.float16)
    loaded_weights, caches = (
        load_rank_weights(plan, backend, cpu, lambda _: None),
        plan.empty_caches(dict.fromkeys(spec.pools, 16), cpu),
    )
    [load], group = Load.for_each(placement, [plan]), Communicator(0, placement, None, backend)
    runner = ModelRunner(load, loaded_weights, caches, backend, group)

    def variants_after(steps):
        for chunks in steps:
            logits = runner.forward(*runner.pack(chunks))
            for params in (SamplingParams(temperature=0), SamplingParams(top_p=0.9, logit_bias={1: 1})):
                sample(logits, [Sampler(params, "seed", [0])] * len(logits), backend)
        return len({each.variant for each in launches if not isinstance(each, tuple)})

    warm_up(load, runner, group, Limits({}, 2048, 256))
    warm = variants_after([])
    pages = dict.fromkeys(spec.windows, page_table(range(16)))
    mixes = [[1], [1] * 5, [1] * 33, [1] * 200, [2], [20], [64], [1, 5, 37], [100, 140]]
    later = variants_after([Chunk([0] * count, 100, pages, 0, 1) for count in mix] for mix in mixes)
    traces.clear()
    # Three sequences and then four, of other lengths, take the same graph.
    variants_after([Chunk([at % 9], at, pages, 0, 1) for at in starts] for starts in ([3, 15, 40], [4, 16, 250, 7]))
    first, second = traces
    # The head is recorded if the step's last matmul has the shape of its logits.
    has_head = f"torch.Size([4, {spec.vocab_size}])" in first
    return {
        "has_head": has_head,
        "warm": warm,
        "later": later,
        "host_work": sorted(host_work),
        "same": first == second,
        "trace": len(first),
    }


if __name__ == "__main__":
    launches = stand_in_for(int(sys.argv[1]))
    Handover.compute = lambda handover, job: None  # no kernel has written the routes
    for folder, quantization in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        launches.clear()
        print(json.dumps(examine(Path(folder), quantization, launches)))
