"""A block that the product has never seen is cut, planned, loaded and written from its declarations alone."""

from dataclasses import dataclass, replace

import pytest
import torch

from qinfer.config.options import parse_options
from qinfer.loaders import BlockSpec, LinearSpec, ShardedWriter, Sizer, StoredModel, load_weights, read_spec
from qinfer.loaders.blocks import Axis, Dimension
from qinfer.loaders.converted import read_manifest
from qinfer.model.rank import Rank
from qinfer.model.transformer import Transformer
from qinfer.planning.ranks import plan_ranks
from qkernels import TorchBackend
from tests.models import stored_tensors
from tests.ranks import plans_of

CPU = torch.device("cpu")


@dataclass(frozen=True)
class UngatedMlp(BlockSpec):
    """It reads two of a Mistral MLP's three matrices, in bundles of 32 neurons."""

    norm_before, norm_after = "before_mlp", "after_mlp"
    axes = (Axis("bundles", 5),)

    @property
    def linears(self):
        hidden, neurons = Dimension(self.hidden_size), Dimension(32, *self.axes)
        return LinearSpec("widen", (("up", neurons),), hidden), LinearSpec("narrow", (("down", hidden),), neurons)

    def activation_bytes(self, shard, itemsize):
        return 32 * len(shard["bundles"]) * itemsize


def plans_with_the_new_block(folder, ranks):
    spec = read_spec(folder)
    spec = replace(spec, layers=tuple(replace(layer, ffn=UngatedMlp(spec.hidden_size)) for layer in spec.layers))
    options = parse_options(folder, tensor_parallel_size=ranks)
    return plan_ranks(Sizer(StoredModel.open(spec, folder)), options, torch.float32)


def joined(plans, name, axis):
    loaded = [load_weights(plan.slices, TorchBackend(), CPU, lambda done: None) for plan in plans]
    assert [weights.nbytes for weights in loaded] == [plan.weight_bytes for plan in plans]
    matrices = [weights.matrices[name] for weights in loaded]
    return torch.cat([matrix.read_rows(torch.arange(matrix.rows)) for matrix in matrices], axis)


def test_a_new_block_is_split_on_its_own_axis_and_survives_converting(tiny, tmp_path):
    plans, stored = plans_with_the_new_block(tiny("mistral"), 3), stored_tensors(tiny("mistral"))
    assert sorted(len(plan.shard.layers[0]["bundles"]) for plan in plans) == [1, 2, 2]
    shards = [plan.shard for plan in plans]
    ShardedWriter(plans[0].model, "none", shards, [plan.slices for plan in plans], tmp_path).write(lambda done: None)
    assert list(read_manifest(tmp_path).shards) == shards
    for own in (plans, plans_with_the_new_block(tmp_path, 2)):
        assert torch.equal(joined(own, "1.widen", 0), stored["model.layers.1.mlp.up_proj.weight"].float())
        assert torch.equal(joined(own, "1.narrow", 1), stored["model.layers.1.mlp.down_proj.weight"].float())


def test_a_weight_that_no_block_uses_is_an_error(tiny):
    spec, [plan] = plans_of(tiny("mistral"))
    weights = load_weights(plan.slices, TorchBackend(), CPU, lambda done: None)
    weights.vectors["1.spare"] = torch.zeros(4)
    with pytest.raises(NotImplementedError, match=r"1\.spare was loaded"):
        Transformer(
            plan, weights, plan.empty_caches(dict.fromkeys(spec.pools, 1), CPU), None, Rank(TorchBackend(), CPU)
        )
