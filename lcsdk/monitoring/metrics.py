"""Serves per-source metrics for Prometheus."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, get_args

from lcsdk.errors import Error
from lcsdk.result import DriftCause, Outcome, Result

DEFAULT_HOST = "127.0.0.1"

_LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class SourceCounters(Protocol):
    """The part of `StreamGroup.sources` that is exported."""

    dropped: int
    reconnect_count: int
    latency: float

    @property
    def connected(self) -> bool: ...

    @property
    def drift_causes(self) -> tuple[DriftCause, ...]: ...


class MetricsServer:
    """Serves `http://HOST:PORT/metrics` from a background thread, until `close`.

    Args:
        port: The TCP port. For 0, a free one is chosen and stored in `port`.
        host: The address to listen on.

    Raises:
        Error: prometheus-client is not installed, or the address is unavailable.
    """

    def __init__(self, port: int, host: str = DEFAULT_HOST) -> None:
        try:
            import prometheus_client as prometheus
        except ImportError as error:
            raise Error("metrics need prometheus-client: pip install 'lcsdk[metrics]'") from error
        self._sources: Mapping[str, SourceCounters] = {}
        self._series: dict[str | None, dict[str, Any]] = {}
        registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        options: dict[str, Any] = {"namespace": "lcsdk", "registry": registry}
        self._results = prometheus.Counter(
            "results", "Results by outcome.", ["source", "outcome"], **options
        )
        options["labelnames"] = ["source"]
        self._metrics = {
            "frames": prometheus.Counter("frames", "Frames that have a result.", **options),
            "reused": prometheus.Counter("reused_results", "Results of static scenes.", **options),
            "latency": prometheus.Histogram(
                "latency_seconds", "From frame to result.", buckets=_LATENCY_BUCKETS, **options
            ),
        }
        try:
            self._server, self._thread = prometheus.start_http_server(port, host, registry)
        except (OSError, OverflowError) as error:
            raise Error(f"cannot serve metrics on {host}:{port}: {error}") from error
        self.port: int = self._server.server_port

    def add_sources(self, sources: Mapping[str, SourceCounters]) -> None:
        """Export the series of `sources`, a stream's `sources`, starting at zero."""
        for name in sources:
            label = _encode_label(name)
            self._series[name] = {
                **{key: metric.labels(label) for key, metric in self._metrics.items()},
                **{outcome: self._results.labels(label, outcome) for outcome in get_args(Outcome)},
            }
        self._sources = {**self._sources, **sources}

    def record_result(self, result: Result) -> None:
        """Count `result`, the latest that one of the added sources has yielded."""
        series = self._series[result.source]
        series["frames"].inc()
        series["reused"].inc(result.reused)
        series[result.outcome].inc()
        series["latency"].observe(self._sources[str(result.source)].latency)

    def collect(self) -> Iterator[Any]:
        """Yield the metrics that are read from the sources. prometheus-client calls this."""
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        labels = ["source"]
        dropped = Counter("lcsdk_dropped_frames", "Frames replaced by a newer one.", labels=labels)
        reconnects = Counter("lcsdk_reconnects", "Recoveries from an outage.", labels=labels)
        connected = Gauge("lcsdk_connected", "0 during an outage.", labels=labels)
        drift = Gauge("lcsdk_drift", "1 while a drift alarm holds.", labels=[*labels, "cause"])
        for name, source in self._sources.items():
            label = _encode_label(name)
            dropped.add_metric([label], source.dropped)
            reconnects.add_metric([label], source.reconnect_count)
            connected.add_metric([label], source.connected)
            for cause in get_args(DriftCause):
                drift.add_metric([label, cause], cause in source.drift_causes)
        yield from (dropped, reconnects, connected, drift)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()


def _encode_label(name: str) -> str:
    """A file name that is not UTF-8 would fail every scrape."""
    return name.encode(errors="backslashreplace").decode()
