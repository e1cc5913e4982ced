import json
import re
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

import lcsdk
from lcsdk.monitoring.metrics import MetricsServer
from tests.support import requirements, synthetic


@pytest.fixture
def server():
    requirements.require_module("prometheus_client")
    with closing(MetricsServer(0)) as metrics_server:
        yield metrics_server


def scrape_metrics(port, source):
    """Return the values of `source`, keyed by the metric name and the other label values."""
    parser = requirements.require_module("prometheus_client.parser")
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in parser.text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.pop("source", None) == source
    }


def test_metrics_count_results_per_source(color_recognizer, server):
    name = 'a"} 1\nfake{x="\\ 猫'
    frames = [*map(synthetic.create_frame, ["red"] * 4 + ["gray"]), "absent.png"]
    with color_recognizer.open_streams({name: frames, "\udce9": []}, reuse=True) as streams:
        server.add_sources(streams.sources)
        for _, result in streams:
            server.record_result(result)
    expected = {
        "lcsdk_frames_total": 6,
        "lcsdk_results_total known": 4,
        "lcsdk_results_total unknown": 1,
        "lcsdk_results_total background": 0,
        "lcsdk_results_total error": 1,
        "lcsdk_reused_results_total": 1,
        "lcsdk_latency_seconds_bucket +Inf": 6,
        "lcsdk_dropped_frames_total": 0,
        "lcsdk_reconnects_total": 0,
        "lcsdk_drift defocus": 0,
    }
    actual = scrape_metrics(server.port, name)
    assert {key: actual[key] for key in expected} == expected
    assert scrape_metrics(server.port, "\\udce9")["lcsdk_frames_total"] == 0


def test_server_listens_on_loopback_and_names_busy_port(server):
    assert f" 0100007F:{server.port:04X} " in Path("/proc/net/tcp").read_text()
    with pytest.raises(lcsdk.Error, match=f"127.0.0.1:{server.port}: .*in use"):
        MetricsServer(server.port)


def test_watch_exports_outage_and_reconnection(start_watch, mjpeg_camera):
    requirements.require_module("prometheus_client")
    options = "--metrics-port", 0, "--events", "--json", "--hold", 0
    process = start_watch(f"gate={mjpeg_camera.url}", *options)
    port = int(re.search(r":(\d+)/metrics", process.stderr.readline())[1])
    states = []
    for action in mjpeg_camera.kill, mjpeg_camera.start, process.terminate:
        event, metrics = json.loads(process.stdout.readline()), scrape_metrics(port, "gate")
        states.append(
            (event["event"], metrics["lcsdk_connected"], metrics["lcsdk_reconnects_total"])
        )
        action()
    assert states == [("known", 1, 0), ("fault", 0, 0), ("known", 1, 1)]
    assert process.wait(30) == 143
