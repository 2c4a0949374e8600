"""This is Kobento's part of /metrics. Labels hold only names from the settings."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kobento.engine.serving.async_engine import AsyncEngine
from kobento.engine.serving.generation import Generation

_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    """This collector counts an engine's requests and tokens, and reports its load.

    BentoML sums the counters over its workers. The gauges are read at each scrape, from the worker that answers.
    """

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self._gauges = CollectorRegistry()
        self._gauges.register(self)
        self._requests = Counter("kobento_requests", "Requests by outcome", ["model", "outcome"])
        self._tokens = {
            kind: Counter(f"kobento_{kind}_tokens", f"{kind.capitalize()} tokens", ["model"])
            for kind in ("prompt", "cached", "generated")
        }
        self._guesses_made = Counter("kobento_guesses_made", "Guessed tokens that a step has checked", ["model"])
        self._guesses_kept = Counter("kobento_guesses_kept", "Guessed tokens that were right", ["model"])
        self._time_to_first_token = Histogram(
            "kobento_time_to_first_token_seconds", "Queue included", ["model"], buckets=_BUCKET_SECONDS
        )
        self._time_per_token = Histogram(
            "kobento_time_per_token_seconds", "A request's mean", ["model"], buckets=_BUCKET_SECONDS
        )
        engine.on_end = self._ended
        engine.on_refusal = lambda model: self._requests.labels(model, "refused").inc()

    def _ended(self, generation: Generation) -> None:
        model = generation.model
        usage = generation.usage
        self._requests.labels(model, generation.outcome).inc()
        self._tokens["prompt"].labels(model).inc(usage.prompt_tokens)
        self._tokens["cached"].labels(model).inc(usage.cached_tokens)
        self._tokens["generated"].labels(model).inc(usage.completion_tokens)
        made, kept = generation.guesses
        self._guesses_made.labels(model).inc(made)
        self._guesses_kept.labels(model).inc(kept)
        if generation.seconds_to_first_token is not None:
            self._time_to_first_token.labels(model).observe(generation.seconds_to_first_token)
        if generation.seconds_per_token is not None:
            self._time_per_token.labels(model).observe(generation.seconds_per_token)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        waiting = GaugeMetricFamily("kobento_requests_waiting", "Requests with no token yet", labels=["model"])
        running = GaugeMetricFamily("kobento_requests_running", "Requests that are generating", labels=["model"])
        held = GaugeMetricFamily("kobento_kv_blocks_used", "KV blocks that requests hold", labels=["model"])
        total = GaugeMetricFamily("kobento_kv_blocks_total", "KV blocks in the pool", labels=["model"])
        for served in self._engine.models:
            name = served.spec.name
            pool = served.model.core.scheduler.pool if served.model else None
            generations = self._engine.generations.values()
            started = sum(generation.model == name and generation.has_token for generation in generations)
            running.add_metric([name], started)
            waiting.add_metric([name], served.users + served.waiting - started)
            held.add_metric([name], pool.count - pool.available if pool else 0)
            total.add_metric([name], pool.count if pool else 0)
        yield from (waiting, running, held, total)

    def gauges(self) -> str:
        """Returns the gauges' present values, in Prometheus's text format."""
        return generate_latest(self._gauges).decode()
