"""Classification of video sources: streams of results, and debounced events."""

from lcsdk.errors import SourceError
from lcsdk.streaming.events import Event, EventTracker
from lcsdk.streaming.mqtt_sink import MqttSink
from lcsdk.streaming.options import Source, SourceConfig
from lcsdk.streaming.stream import Stream, StreamGroup
from lcsdk.streaming.track_voter import TrackVoter
from lcsdk.video.frame_source import Status
from lcsdk.video.iterable_source import Live

__all__ = [
    "Event",
    "EventTracker",
    "Live",
    "MqttSink",
    "Source",
    "SourceConfig",
    "SourceError",
    "Status",
    "Stream",
    "StreamGroup",
    "TrackVoter",
]
