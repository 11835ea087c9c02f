"""The figures for Prometheus. No label takes its value from a request."""

from collections.abc import Callable, Iterator, Mapping

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_GAUGES = {
    "running": "Choices that the engine is computing.",
    "waiting": "Choices that have a place, and that the engine is not computing.",
    "pages": "Pages of the cache.",
    "used_pages": "Pages that belong to a request.",
    "cached_pages": "Pages that are kept for their prefix, and given up on demand.",
}
_COUNTERS = {
    "steps": "Steps of the engine.",
    "computed_tokens": "Tokens that went through the model.",
    "reused_tokens": "Tokens that were found in the cache.",
    "generated_tokens": "Tokens that were generated.",
    "preemptions": "Times that a request gave up its pages.",
    "guesses": "Tokens that speculation guessed.",
    "accepted_guesses": "Guesses that were right.",
}


class Metrics(Collector):
    def __init__(self, statistics: Callable[[], Mapping[str, int]]) -> None:
        self._statistics = statistics
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)
        self.requests = prometheus.Counter(
            "stretto_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "stretto_request_seconds",
            "How long requests took.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.first_token = prometheus.Histogram(
            "stretto_first_token_seconds", "The wait for a first token.", registry=registry, buckets=_SECONDS
        )

    def collect(self) -> Iterator[Metric]:
        for name, value in self._statistics().items():
            if name in _GAUGES:
                yield GaugeMetricFamily(f"stretto_{name}", _GAUGES[name], value)
            elif name in _COUNTERS:
                yield CounterMetricFamily(f"stretto_{name}", _COUNTERS[name], value)

    def response(self) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)
