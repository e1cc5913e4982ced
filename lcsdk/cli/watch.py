"""`lcsdk watch`: classify video sources, and output decisions, events, metrics and an overlay."""

import logging
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from lcsdk.cli import output
from lcsdk.cli.options import add_recognizer_options, json_option, roi_option
from lcsdk.cli.overwrite import check_command_output
from lcsdk.cli.watch_config import load_config, parse_source_arguments
from lcsdk.cli.watch_output import Printer
from lcsdk.errors import SettingError
from lcsdk.images.frame import Frame
from lcsdk.monitoring.drift import DriftMonitor
from lcsdk.monitoring.metrics import DEFAULT_HOST, MetricsServer
from lcsdk.recognizer import Recognizer
from lcsdk.streaming import Event, MqttSink, Status, StreamGroup
from lcsdk.streaming.events import DEFAULT_HOLD_SECONDS
from lcsdk.streaming.mqtt_sink import DEFAULT_MAX_QUEUE_SIZE
from lcsdk.streaming.options import StreamOptions
from lcsdk.streaming.snapshot_writer import (
    DEFAULT_MAX_SNAPSHOTS,
    DEFAULT_QUOTA_MEGABYTES,
    SnapshotWriter,
)
from lcsdk.streaming.stream import NamedSources, validate_sources
from lcsdk.video.redaction import redact_process_argument

if TYPE_CHECKING:
    from lcsdk.overlay.sink import OverlaySink

log = logging.getLogger("lcsdk")

option = partial(click.option, show_default=True)


@click.command()
@click.argument("arguments", metavar="[NAME=]SOURCE...", nargs=-1)
@option(
    "--config",
    "config_sources",
    metavar="FILE",
    is_eager=True,
    callback=load_config,
    help="A TOML file of sources, and of defaults for these options.",
)
@option("--show", is_flag=True, help="Show the overlay in a window; q or Esc exits.")
@option(
    "--save",
    metavar="FILE",
    help="Record the overlay (.mp4, .mov, .mkv, .avi); numbered if FILE exists.",
)
@option("--events", is_flag=True, help="Print stable changes and faults, not every frame.")
@option(
    "--hold",
    metavar="SECONDS",
    default=DEFAULT_HOLD_SECONDS,
    help="How long a decision must last to be an event.",
)
@option("--keep-unknown", metavar="DIR", help="Save a frame for each unknown event.")
@option(
    "--keep-limit",
    type=click.IntRange(1),
    default=DEFAULT_MAX_SNAPSHOTS,
    help="The maximum number of frames in that directory.",
)
@option(
    "--keep-quota",
    metavar="MB",
    type=click.FloatRange(0, min_open=True),
    default=DEFAULT_QUOTA_MEGABYTES,
    help="Their maximum total size.",
)
@option("--mqtt", metavar="URL", help="Publish events to mqtt[s]://USER:PASSWORD@HOST:PORT/PREFIX.")
@option("--mqtt-ca-file", metavar="FILE", help="Certificates to trust, instead of the system's.")
@option("--mqtt-cert-file", metavar="FILE", help="A client certificate.")
@option("--mqtt-key-file", metavar="FILE", help="Its private key.")
@option(
    "--mqtt-queue-size",
    type=click.IntRange(1),
    default=DEFAULT_MAX_QUEUE_SIZE,
    help="The number of events to queue during a broker outage.",
)
@option("--metrics-port", type=click.IntRange(0, 65535), help="Serve Prometheus metrics.")
@option("--metrics-host", metavar="ADDRESS", default=DEFAULT_HOST, help="The address to listen on.")
@option("--timeout", metavar="SECONDS", default=5.0, help="How long without a frame is an outage.")
@option(
    "--freeze-timeout",
    metavar="SECONDS",
    type=float,
    help="How long identical live frames are a fault; inf for never. By default, --timeout.",
)
@option("--reconnect/--no-reconnect", default=True, help="Reopen a source after an outage.")
@option(
    "--reuse/--no-reuse",
    default=None,
    help="Repeat the result of a static scene. By default, for live sources only.",
)
@option("--drift/--no-drift", default=True, help="Report defocus, dimming and color casts.")
@roi_option
@add_recognizer_options
@json_option
def watch(
    arguments: Sequence[str],
    config_sources: NamedSources,
    show: bool,
    save: str | None,
    events: bool,
    hold: float,
    drift: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Classify each frame of videos or cameras, on one engine.

    SOURCE is a video file, a camera's index or device, an RTSP or HTTP URL, csi://0 on a Jetson,
    or a GStreamer pipeline in quotes. NAME identifies it in the output.
    """
    redact_process_argument(options["mqtt"] or "")
    sources = config_sources + parse_source_arguments(arguments)
    if not sources:
        raise SettingError("there is no source: give one, or --config with a [sources.NAME] table")
    validate_sources(sources)
    if (show or save) and len(sources) > 1:
        raise SettingError(f"--show and --save take one source; got {len(sources)}")
    if save:
        # `AsyncVideoWriter` picks an unused name, so only the inputs need protection.
        inputs = str(sources[0][1].source), options["labels"]
        check_command_output(save, None, model=options["model"], inputs=inputs, overwrite=True)
    stream_options = StreamOptions(
        **{
            key: options.pop(key)
            for key in ("timeout", "reconnect", "roi", "reuse", "freeze_timeout")
        },
        output_bgr=False,
    )
    result_counts: Counter[str] = Counter()

    def emit_event(event: Event | None, frame: Frame | None = None) -> None:
        if event is not None:
            path = snapshots.save_snapshot(event, frame) if snapshots and frame else None
            fields = {"kept": str(path)} if path else {}
            if mqtt:
                mqtt.publish_event(event, **fields)
            printer.print_event(event, fields)

    def report_status(status: Status) -> None:
        emit_event(trackers[status.source].update(status))
        printer.print_status(status)

    with _exit_on_signals(), ExitStack() as stack:
        overlay = _open_overlay(stack, show, save) if show or save else None
        snapshots = _open_snapshot_writer(options)
        metrics, mqtt = _open_metrics_server(stack, options), _open_mqtt_sink(stack, options)
        recognizer = stack.enter_context(Recognizer(**options))
        create_monitor = partial(DriftMonitor.from_baseline, recognizer.model.image_statistics)
        streams = stack.enter_context(
            StreamGroup(
                recognizer,
                sources,
                stream_options,
                report_status,
                create_monitor if drift else None,
            )
        )
        trackers, printer = streams.create_trackers(hold), Printer(streams.sources, events, as_json)
        first_source = next(iter(streams.sources.values()))
        if metrics:
            metrics.add_sources(streams.sources)
        output.log_configuration(recognizer)
        stack.callback(_log_summary, streams, result_counts, time.perf_counter())
        printer.print_header()
        for update in streams.read_frames():
            if not isinstance(update, Status):  # `report_status` has handled each change of status
                frame, result = update
                result_counts[result.outcome] += 1
                if metrics:
                    metrics.record_result(result)
                if events or snapshots or mqtt:
                    emit_event(trackers[result.source].update((None, result)), frame)
                printer.print_result(result)
            if overlay and not overlay.update(update, first_source.live, first_source.fps):
                break
    has_failed = (
        result_counts["error"] or (snapshots and snapshots.failed) or (mqtt and mqtt.dropped)
    )
    sys.exit(1 if has_failed else 0)


def _open_overlay(stack: ExitStack, show: bool, save: str | None) -> "OverlaySink":
    from lcsdk.overlay.window import Window

    window = stack.enter_context(closing(Window())) if show else None
    # Imports PyAV, which must follow the creation of the window.
    from lcsdk.overlay.sink import OverlaySink

    return stack.enter_context(closing(OverlaySink(window, save)))


# These three remove their keys from `options`.
def _open_snapshot_writer(options: dict[str, Any]) -> SnapshotWriter | None:
    directory, limit, quota = map(options.pop, ("keep_unknown", "keep_limit", "keep_quota"))
    return SnapshotWriter(directory, limit, quota) if directory else None


def _open_metrics_server(stack: ExitStack, options: dict[str, Any]) -> MetricsServer | None:
    port, host = map(options.pop, ("metrics_port", "metrics_host"))
    if port is None:
        return None
    server = stack.enter_context(closing(MetricsServer(port, host)))
    log.info("serving metrics at http://%s:%d/metrics", host, server.port)
    return server


def _open_mqtt_sink(stack: ExitStack, options: dict[str, Any]) -> MqttSink | None:
    url, queue_size = map(options.pop, ("mqtt", "mqtt_queue_size"))
    files = {key: options.pop(f"mqtt_{key}") for key in ("ca_file", "cert_file", "key_file")}
    return stack.enter_context(MqttSink(url, max_queue_size=queue_size, **files)) if url else None


def _log_summary(streams: StreamGroup, result_counts: Counter[str], start: float) -> None:
    background_count = result_counts["background"]
    log.info(
        "%d known, %d unknown, %s%d failed, %d dropped; %.1f frames a second",
        result_counts["known"],
        result_counts["unknown"],
        f"{background_count} background, " if background_count else "",
        result_counts["error"],
        streams.dropped,
        result_counts.total() / (time.perf_counter() - start),
    )


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Exit cleanly on a stop signal. Ignore further ones, which would truncate a recording."""

    def handle_signal(number: int, _: object) -> None:
        for other_number in previous_handlers:
            signal.signal(other_number, signal.SIG_IGN)
        sys.exit(128 + number)

    previous_handlers = {
        number: signal.getsignal(number)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN  # as set by nohup
    }
    for number in previous_handlers:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
