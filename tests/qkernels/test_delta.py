import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from qkernels import NO_SLOT, DeltaRule, DeltaShape, Norm, RecurrentState, StateBatch, TorchBackend
from tests.models import relative_error
from tests.qkernels.conftest import TOLERANCES
from tests.qkernels.test_attention import WITHOUT_CARDS, indices
from tests.ranks import DEVICE

SMALL = DeltaShape(key_heads=3, group_size=3, key_dim=32, value_dim=64, taps=4)


def random_rule(shape, by_key_head=False):
    """Some heads remember hundreds of tokens, and others hardly one."""
    convolution, biases, norm = (
        torch.randn(size, device=DEVICE) for size in ((shape.channels, shape.taps), shape.value_heads, shape.value_dim)
    )
    log_decays = torch.linspace(-6, 3, shape.value_heads, device=DEVICE)
    return DeltaRule(shape, by_key_head, convolution / 2, log_decays, biases, Norm(norm, 1e-3))


def random_inputs(shape, tokens, dtype):
    projected = torch.randn(tokens, shape.channels + shape.value_heads * shape.value_dim, device=DEVICE)
    return projected.to(dtype), 2 * torch.randn(tokens, 2 * shape.value_heads, device=DEVICE)


def batch_of(sequences):
    """Each sequence is its source and the target of each of its tokens."""
    counts = [len(targets) for _, targets in sequences]
    starts, targets = itertools.accumulate(counts, initial=0), [each for _, own in sequences for each in own]
    decoding = len(list(itertools.takewhile(lambda count: count == 1, counts)))
    sources = indices([source for source, _ in sequences])
    return StateBatch(indices(list(starts)), sources, indices(targets), decoding, max(counts))


def ending_in(target, tokens):
    return [NO_SLOT] * (tokens - 1) + [target]


def assert_like_the_reference(backend, rule, dtype, sequences):
    """Slots that no sequence reads hold NaN, and those that none writes must stay as they are."""
    batch, sources = batch_of(sequences), {source for source, _ in sequences}
    inputs, state = random_inputs(rule.shape, len(batch.targets), dtype), rule.shape.empty(8, DEVICE)
    for tensor in state.tensors:
        tensor.normal_()[[slot for slot in range(8) if slot not in sources]] = torch.nan
    expected_state = RecurrentState(*(tensor.clone() for tensor in state.tensors))
    result = backend.delta_rule(*inputs, rule, state, batch)
    assert result.dtype == dtype
    assert relative_error(result, TorchBackend().delta_rule(*inputs, rule, expected_state, batch)) < TOLERANCES[dtype]
    torch.testing.assert_close(state.recent_inputs, expected_state.recent_inputs, rtol=0, atol=0, equal_nan=True)
    limit = 4 * TOLERANCES[dtype]
    torch.testing.assert_close(state.matrices, expected_state.matrices, rtol=limit, atol=limit, equal_nan=True)


def test_the_reference_is_the_rule_of_transformers_in_any_steps_and_either_order_of_heads():
    torch.manual_seed(0)
    rule, (projected, rates) = random_rule(SMALL), random_inputs(SMALL, 150, torch.float32)
    mixed, gates = projected.split([SMALL.channels, 9 * 64], dim=1)
    convolved = F.silu(F.conv1d(F.pad(mixed.T, (3, 0)), rule.convolution[:, None], groups=SMALL.channels)).T
    queries, keys, values = convolved[None].split([96, 96, 9 * 64], dim=2)
    queries, keys = (each.unflatten(2, (3, 32)).repeat_interleave(3, dim=2) for each in (queries, keys))
    strengths, decays = rates[None].chunk(2, dim=2)
    output, matrices = torch_recurrent_gated_delta_rule(
        *(queries, keys, values.unflatten(2, (9, 64))),
        g=-rule.log_decays.exp() * F.softplus(decays + rule.decay_biases),
        beta=strengths.sigmoid(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    expected = torch.rms_norm(output[0], [64], rule.norm.weight, 1e-3).flatten(1) * F.silu(gates)

    def by_key_head(x, widths):
        return torch.cat([each.unflatten(1, (3, -1)) for each in x.split(widths, dim=1)], dim=2).flatten(1)

    regrouped = by_key_head(projected, [96, 96, 576, 576]), by_key_head(rates, 9)
    for own_rule, inputs in ((rule, (projected, rates)), (replace(rule, by_key_head=True), regrouped)):
        state, results = SMALL.empty(1, DEVICE), []
        for start, stop in itertools.pairwise([0, 2, 3, 149, 150]):
            batch = batch_of([(0 if start else NO_SLOT, ending_in(0, stop - start))])
            results.append(TorchBackend().delta_rule(*(each[start:stop] for each in inputs), own_rule, state, batch))
        assert relative_error(torch.cat(results), expected) < 1e-5
        assert relative_error(state.matrices, matrices) < 1e-5


@pytest.mark.parametrize("by_key_head", [False, True])
@pytest.mark.sweep(18, of="triton")
def test_sequences_decode_and_prefill_from_and_to_any_slots(backend, dtype, by_key_head):
    """They decode in place, from zeros, as padding and into a new slot. Then come prompts, one from a shared slot."""
    torch.manual_seed(0)
    decoding = [(3, [3]), (NO_SLOT, [0]), (NO_SLOT, [NO_SLOT]), (1, [2])]
    prompts = [(4, ending_in(4, 70)), (1, ending_in(5, 2)), (NO_SLOT, ending_in(6, 2)), (1, ending_in(NO_SLOT, 3))]
    assert_like_the_reference(backend, random_rule(SMALL, by_key_head), dtype, decoding + prompts)


@WITHOUT_CARDS
@pytest.mark.parametrize("shape", [DeltaShape(1, 2, 32, 64, 4), DeltaShape(2, 1, 20, 12, 3)], ids=str)
def test_each_token_of_a_draft_may_save_its_state(backend, shape):
    torch.manual_seed(0)
    # The first overwrites its source while later tokens still need that slot's recent inputs.
    sequences = [(0, [0, 1, NO_SLOT, 2, 3]), (4, [NO_SLOT, 5, NO_SLOT]), (NO_SLOT, [6, 7])]
    assert_like_the_reference(backend, random_rule(shape), torch.float32, sequences)


@pytest.mark.parametrize("shape", [DeltaShape(1, 2, 128, 128, 4), DeltaShape(2, 1, 24, 40, 2)], ids=str)
@pytest.mark.sweep(3, of="triton")
def test_heads_may_have_real_and_odd_sizes(backend, shape):
    torch.manual_seed(0)
    assert_like_the_reference(backend, random_rule(shape), torch.float16, [(0, [0]), (1, ending_in(2, 35))])


@WITHOUT_CARDS
def test_a_rank_may_have_no_heads(backend):
    shape = SMALL._replace(key_heads=0)
    inputs, batch = random_inputs(shape, 4, torch.float32), batch_of([(0, [0]), (NO_SLOT, ending_in(1, 3))])
    for by_key_head in (False, True):
        assert backend.delta_rule(*inputs, random_rule(shape, by_key_head), shape.empty(2, DEVICE), batch).shape == (
            4,
            0,
        )
