"""Measures quality, for `qinfer eval`. One model is loaded at a time, and the reference's logits are kept on disk."""

import logging
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ..config.options import GIB, Options
from ..engine.engine import OVERFLOWED, Engine, check_token_ids
from ..loaders import OutOfMemoryError, QinferError, StoredModel
from ..planning.formats import layer_kind
from ..planning.hardware import this_machine
from ..planning.load_plan import LoadPlan, find_source, open_model, plan_load
from ..text.dataset import Corpus
from ..text.tokenizer import Tokenizer
from ..utils.progress import progress_bar
from ..utils.scratch import ELSEWHERE, scratch_root
from .load import prepare_model

_log = logging.getLogger("qinfer")

DEFAULT_WINDOW = 512
# If the logits exceed this, or half of the free disk, the windows are scored in several rounds.
_MOST_STORED_BYTES = 16 * GIB
# Positions scored at a time, which bounds the copies that scoring makes.
_SCORED_ROWS = 32

Windows = Sequence[Sequence[int]]


@dataclass(frozen=True, slots=True)
class Quality:
    """The result of an evaluation. The figures that need a reference model are None without one."""

    perplexity: float
    reference_perplexity: float | None
    kl: float | None
    top1: float | None
    windows: int
    tokens: int
    weight_bytes: int


@dataclass(slots=True)
class _Sums:
    """Running totals. KL and agreement count every position; the loss skips a window's last, which has no target."""

    surprise: float = 0.0
    reference_surprise: float = 0.0
    divergence: float = 0.0
    agreements: int = 0

    def add(self, logits: Tensor, reference_logits: Tensor, next_tokens: Sequence[int]) -> None:
        own, reference = logits.double().log_softmax(1), reference_logits.double().log_softmax(1)
        targets = (torch.arange(len(next_tokens)), torch.tensor(next_tokens, dtype=torch.long))
        self.surprise -= float(own[targets].sum())
        self.reference_surprise -= float(reference[targets].sum())
        self.divergence += float((reference.exp() * (reference - own)).sum())
        self.agreements += int((logits.argmax(1) == reference_logits.argmax(1)).sum())


def evaluate(
    options: Options, text: Path, against: str | None = None, window: int | None = None, count: int | None = None
) -> Quality:
    corpus, options = Corpus(text), replace(options, draft="none")
    model = open_model(find_source(options), options)
    context = options.max_model_len or model.spec.max_context
    if window and window > context:
        raise QinferError(f"The context holds {context} tokens, not a window of {window}. Lower --window.")
    if (length := window or min(DEFAULT_WINDOW, context)) < 2:
        raise QinferError("A context of one token predicts nothing. Raise --max-model-len.")
    windows = corpus.first_windows(Tokenizer.of(model.tokenizer_folder), length, count)
    check_token_ids([token for each in windows for token in each], model.spec)
    if count and len(windows) < count:
        _log.warning(f"{text} has only {len(windows)} window(s) of {length} tokens.")

    chosen = plan_load(model, options).budget.options if options.quantization == "auto" else options
    is_own_reference = against is None and _is_unquantized(model, chosen)
    reference = None if is_own_reference else _reference(model, options, against)
    if reference and reference.budget.context < len(windows[0]):
        raise QinferError(f"The reference has a context of {reference.budget.context} tokens. Lower --window to that.")
    if reference and against and (theirs := Tokenizer.of(reference.model.tokenizer_folder)):
        _check_same_tokens(corpus.first_windows(theirs, length, 1)[0], windows[0], against)
    with prepare_model(options, model) as load_plan:
        sums = _score(load_plan, reference, windows)

    tokens = sum(map(len, windows))
    compared, predictions = bool(reference) or is_own_reference, tokens - len(windows)
    return Quality(
        perplexity=_exp(sums.surprise / predictions),
        reference_perplexity=_exp(sums.reference_surprise / predictions) if compared else None,
        kl=max(sums.divergence / tokens, 0.0) if compared else None,
        top1=sums.agreements / tokens if compared else None,
        windows=len(windows),
        tokens=tokens,
        weight_bytes=sum(plan.loaded_bytes for plan in load_plan.budget.plans),
    )


def _is_unquantized(model: StoredModel, options: Options) -> bool:
    as_stored = layer_kind(model.spec, options) == "dense" and not options.quantize_head and options.kv_cache == "plain"
    return as_stored and _has_all_its_bits(model)


def _has_all_its_bits(model: StoredModel) -> bool:
    return model.spec.format is None and model.embedding.layout.kind == "dense"


def _reference(model: StoredModel, options: Options, against: str | None) -> LoadPlan | None:
    """Plan the reference model's load. It is larger than the tested model, so it may need every card, or the CPU."""
    plain = replace(options.quantized_as(None), quantize_head=False, kv_cache="plain", max_model_len=None)
    if against is not None:
        plain = replace(plain, model=against, revision=None, lora=None)
        vocabulary, model = model.spec.vocab_size, open_model(find_source(plain), plain, must_fit=False)
        if model.spec.vocab_size != vocabulary:
            raise QinferError(
                f"{against} has a vocabulary of {model.spec.vocab_size} tokens, and {options.model} one of "
                f"{vocabulary}. Give --against the model that it was made from."
            )
    elif not _has_all_its_bits(model):
        _log.warning("For the KL divergence and the first choices, name the 16-bit model with --against.")
        return None

    attempts = [plain]
    if gpus := this_machine(with_gpus=options.device != "cpu").gpus:
        attempts.append(plain.on_ranks(len(gpus)))
        attempts.append(replace(plain.on_ranks(1), device="cpu", backend=None, cpu_offload_gb=0, cpu_experts=None))
    for attempt in attempts:
        try:
            load_plan = plan_load(model, attempt)
        except OutOfMemoryError:
            continue
        if gpus and attempt.device == "cpu":
            _log.warning("The reference model does not fit on the GPUs, so it runs on the CPU.")
        return load_plan
    if against is not None:
        raise QinferError(f"Out of memory: {against} does not fit. Give --against a smaller copy, such as one in FP8.")
    _log.warning("The unquantized model does not fit, so only perplexity is measured. --against takes an FP8 copy too.")
    return None


def _check_same_tokens(theirs: Sequence[int], ours: Sequence[int], against: str) -> None:
    if list(theirs) != list(ours):
        raise QinferError(f"{against} has another tokenizer. Give --against the model that this one was made from.")


def _score(load_plan: LoadPlan, reference: LoadPlan | None, windows: Windows) -> _Sums:
    sums, root = _Sums(), scratch_root()
    if reference is None:
        for logits, next_tokens in _predictions(load_plan, windows, "Evaluating"):
            sums.add(logits, logits, next_tokens)
        return sums

    window_bytes = len(windows[0]) * load_plan.model.spec.vocab_size * torch.float32.itemsize
    turn = max(min(_MOST_STORED_BYTES, shutil.disk_usage(root).free // 2) // window_bytes, 1)
    for first in range(0, len(windows), turn):
        own = windows[first : first + turn]
        place = f", windows {first + 1} to {first + len(own)} of {len(windows)}" if len(own) < len(windows) else ""
        try:
            # The file has no name, so it disappears however the process ends.
            with tempfile.TemporaryFile(dir=root) as stored:
                for logits, _ in _predictions(reference, own, f"Reference{place}"):
                    stored.write(logits.numpy().data)
                stored.seek(0)
                for logits, next_tokens in _predictions(load_plan, own, f"Evaluating{place}"):
                    sums.add(logits, _read_like(logits, stored), next_tokens)
        except OSError as error:
            raise QinferError(f"Cannot keep the reference's logits in {root}: {error.strerror}. {ELSEWHERE}") from None
    return sums


def _predictions(load_plan: LoadPlan, windows: Windows, label: str) -> Iterator[tuple[Tensor, Sequence[int]]]:
    """Load the model, and yield a few rows of logits at a time, with the tokens that they should predict."""
    with closing(Engine(load_plan)) as engine:
        engine.start([len(windows[0])])
        with progress_bar(label, sum(map(len, windows)), logged=True) as advance:
            for window in windows:
                done = 0
                for rows in (rows for step in engine.stream_logits(window) for rows in step.split(_SCORED_ROWS)):
                    if not rows.isfinite().all():
                        raise QinferError(OVERFLOWED)
                    yield rows, window[done + 1 : done + 1 + len(rows)]
                    done += len(rows)
                    advance(len(rows))


def _read_like(logits: Tensor, stored: IO[bytes]) -> Tensor:
    return torch.frombuffer(bytearray(stored.read(logits.nbytes)), dtype=logits.dtype).view(logits.shape)


def _exp(power: float) -> float:
    """Return exp(power), capped because JSON has no infinity."""
    return math.exp(min(power, 700))
