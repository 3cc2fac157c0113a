"""Prometheus metrics, under our names and under those that vLLM's dashboards read."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

PREFIX = "mlc_paged_"
_SECONDS = (0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

# The metric's name, its key in `Engine.stats`, and its help.
_GAUGES = [
    ("num_requests_waiting", "num_waiting", "Sequences in the queue."),
    ("num_requests_running", "num_running", "Sequences that are admitted."),
    ("kv_cache_blocks", "num_blocks", "Blocks in the cache."),
    ("kv_cache_used_blocks", "num_used_blocks", "Blocks that sequences hold."),
    ("kv_cache_usage_ratio", "cache_usage", "The share of blocks that sequences hold."),
    ("recurrent_states", "num_states", "Slots for the states of recurrent layers."),
    ("recurrent_used_states", "num_used_states", "Those that sequences hold."),
    ("draft_acceptance_ratio", "draft_acceptance_rate", "Accepted over drafted tokens so far."),
]
_COUNTERS = [
    ("prompt_tokens", "num_prompt_tokens", "Tokens in admitted prompts."),
    ("prefix_cache_hit_tokens", "num_cached_tokens", "Prompt tokens found in the prefix cache."),
    ("generation_tokens", "num_generated_tokens", "Generated tokens."),
    ("preemptions", "num_preemptions", "Times that a sequence lost its blocks."),
    ("draft_tokens", "num_draft_tokens", "Drafted tokens."),
    ("draft_accepted_tokens", "num_accepted_tokens", "Drafted tokens that were accepted."),
    ("steps", "num_steps", "Steps of the target model."),
]
_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))
_REQUEST_SECONDS = (0.01, 0.05, 0.1, 0.3, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
# Of requests that have ended well. These have vLLM's names.
_OF_REQUESTS = {
    "e2e_request_latency_seconds": "From a request to its last token.",
    "request_queue_time_seconds": "Until a request's first step.",
    "request_prefill_time_seconds": "From then to its first token.",
    "request_decode_time_seconds": "From its first token to its last.",
    "request_prompt_tokens": "Tokens in a request's prompts.",
    "request_generation_tokens": "Tokens generated for a request.",
    "request_max_num_generation_tokens": "Tokens in a request's longest choice.",
}
OUTCOMES = ("stop", "length", "abort", "refused", "error")
# vLLM's names for each of ours that it has.
_VLLM_NAMES = {
    **{name: name for name in _OF_REQUESTS},
    "num_requests_waiting": "num_requests_waiting",
    "num_requests_running": "num_requests_running",
    "kv_cache_usage_ratio": "kv_cache_usage_perc",
    "prompt_tokens": "prompt_tokens prefix_cache_queries",
    "generation_tokens": "generation_tokens",
    "prefix_cache_hit_tokens": "prefix_cache_hits",
    "preemptions": "num_preemptions",
    "draft_tokens": "spec_decode_num_draft_tokens",
    "draft_accepted_tokens": "spec_decode_num_accepted_tokens",
    "time_to_first_token_seconds": "time_to_first_token_seconds",
    "time_between_tokens_seconds": "inter_token_latency_seconds",
}


class Metrics:
    def __init__(self) -> None:
        self.stats: dict[str, float] = {}
        self.model_name = ""
        self.num_engine_restarts = 0
        self.num_requests = dict.fromkeys(OUTCOMES, 0)
        self._earlier_counts = {key: 0.0 for _, key, _ in _COUNTERS}  # of engines that have failed
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From a request to a choice's first token.", _SECONDS
        )
        self.between_tokens = self._histogram(
            "time_between_tokens_seconds", "Between a choice's later deltas.", _SECONDS
        )
        self.of_requests = {
            name: self._histogram(
                name, description, _TOKENS if name.endswith("tokens") else _REQUEST_SECONDS
            )
            for name, description in _OF_REQUESTS.items()
        }

    def collect(self) -> Iterator[Metric]:
        for name, key, description in _GAUGES:
            yield GaugeMetricFamily(PREFIX + name, description, self.stats[key])
        for name, key, description in _COUNTERS:
            count = self._earlier_counts[key] + self.stats[key]
            yield CounterMetricFamily(PREFIX + name, description, count)
        yield CounterMetricFamily(
            PREFIX + "engine_restarts", "Engines started after a failure.", self.num_engine_restarts
        )
        requests = CounterMetricFamily(PREFIX + "requests", "By outcome.", labels=["outcome"])
        for outcome, count in self.num_requests.items():
            requests.add_metric([outcome], count)
        yield requests

    def retire_engine(self) -> None:
        """Gauges fall to zero, and counters go on from where they are."""
        for key in self._earlier_counts:
            self._earlier_counts[key] += self.stats[key]
        self.stats = dict.fromkeys(self.stats, 0)

    def families(self) -> list[Metric]:
        ours = list(self._registry.collect())
        return [*ours, *self._for_vllm(ours)]

    def render(self) -> bytes:
        return generate_latest(_Families(self.families()))

    def _for_vllm(self, ours: list[Metric]) -> Iterator[Metric]:
        labels = {"model_name": self.model_name, "engine": "0"}
        for family in ours:
            for name in _VLLM_NAMES.get(family.name.removeprefix(PREFIX), "").split():
                twin = Metric(f"vllm:{name}", family.documentation, family.type)
                for sample in family.samples:
                    suffix = sample.name.removeprefix(family.name)
                    twin.add_sample(twin.name + suffix, labels | sample.labels, sample.value)
                yield twin
        ended = Metric("vllm:request_success", "Requests that the engine has ended.", "counter")
        for outcome, count in self.num_requests.items():
            if outcome != "refused":
                ended.add_sample(
                    f"{ended.name}_total", labels | {"finished_reason": outcome}, count
                )
        yield ended

    def _histogram(self, name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(PREFIX + name, description, buckets=buckets, registry=self._registry)


@dataclass(frozen=True)
class _Families:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


@dataclass(frozen=True)
class _Replicas:
    families: dict[str, list[Metric]]  # by replica

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(PREFIX + "replicas", "Replicas that answered.", len(self.families))
        for alike in zip(*self.families.values(), strict=True):
            merged = Metric(alike[0].name, alike[0].documentation, alike[0].type)
            for replica, family in zip(self.families, alike, strict=True):
                for sample in family.samples:
                    merged.add_sample(
                        sample.name, sample.labels | {"replica": replica}, sample.value
                    )
            yield merged


def render_replicas(families: dict[str, list[Metric]]) -> bytes:
    """With a label and not as sums, which would fall when a replica is replaced."""
    return generate_latest(_Replicas(families))
