"""The Prometheus metrics that /metrics serves."""

import time
from collections import deque
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..engine.detokenizer import Completion
from ..executor.client import EngineClient

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)
_RATE_PERIOD_S = 10


class Metrics:
    def __init__(self, client: EngineClient) -> None:
        self._client, self._registry = client, CollectorRegistry()
        self._token_times: deque[float] = deque()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"qinfer_{name}", meaning, labels, registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"qinfer_{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)

        self._responses = counter("http_responses", "By status; 499 is a client that hung up.", "status")
        self._prompt_tokens = counter("prompt_tokens", "Of every sequence, the cached ones too.")
        self._cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that were found in the cache.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._to_first = histogram("time_to_first_token", "From a request's arrival to each answer's first token.")
        self._between = histogram("time_between_tokens", "Of one answer.")
        self._registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def count_token(self, completion: Completion, waited_s: float) -> None:
        if is_first := len(completion.output.token_ids) <= 1:
            self._prompt_tokens.inc(len(completion.prompt))
            self._cached_tokens.inc(completion.reused_tokens)
        if completion.output.token_ids:
            (self._to_first if is_first else self._between).observe(waited_s)
            self._generated.inc()
            self._token_times.append(time.monotonic())
            self._forget_old_tokens()

    def collect(self) -> Iterator[Metric]:
        self._forget_old_tokens()
        now, drafts = self._client.occupancy, self._client.acceptance
        gauges = {
            "sequences_running": (now.running, "In the batch."),
            "sequences_waiting": (now.waiting, "In the queue."),
            "kv_cache_pages": (now.pages, "Of 16 tokens each."),
            "kv_cache_pages_held": (
                now.held_pages,
                "By sequences. Pages that are only kept for their prefix are free.",
            ),
            "kv_cache_usage_ratio": (now.held_pages / max(now.pages, 1), "The share of the pages that is held."),
            "draft_acceptance_ratio": (drafts.rate or 0, "The share of all drafted tokens that was accepted."),
            "generation_tokens_per_second": (
                len(self._token_times) / _RATE_PERIOD_S,
                f"Over {_RATE_PERIOD_S} seconds.",
            ),
        }
        yield from (GaugeMetricFamily(f"qinfer_{name}", meaning, value) for name, (value, meaning) in gauges.items())
        yield CounterMetricFamily("qinfer_preemptions", "Sequences that had to give up their pages.", now.preemptions)
        yield CounterMetricFamily("qinfer_drafted_tokens", "Tokens that drafts have proposed.", drafts.drafted)
        yield CounterMetricFamily("qinfer_accepted_draft_tokens", "Those that the model chose too.", drafts.accepted)

    def _forget_old_tokens(self) -> None:
        while self._token_times and self._token_times[0] < time.monotonic() - _RATE_PERIOD_S:
            self._token_times.popleft()
