"""Tests with a real Mosquitto."""

import logging
import signal
import threading
from pathlib import Path

import pytest

import lcsdk
from lcsdk.streaming import Event, MqttSink, mqtt_sink
from tests.support import requirements
from tests.support.broker import Broker, Subscriber
from tests.support.video_files import create_certificate, wait_until


@pytest.fixture(autouse=True)
def require_paho():
    requirements.require_module("paho.mqtt.client")


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as server:
        yield server


def create_event(index, source="gate"):
    return Event("known", float(index), "red", source=source)


def test_events_are_published_as_json_with_retained_availability(broker):
    event = Event("known", 1.5, 'a/"b"#\n猫', source="a/+#%\0\udce9 猫")
    with Subscriber(broker) as subscriber:
        with MqttSink(broker.url) as sink:
            sink.publish_event(event)
        wait_until(lambda: subscriber.list_availability() == ["online", "offline"])
    assert subscriber.list_events() == [event.to_dict() | {"sequence": 0}]
    message = subscriber.messages[1]
    assert (message.topic, message.qos) == ("site/a%2F%2B%23%25%00%ED%B3%A9 猫/events", 1)
    with Subscriber(broker, "late") as subscriber:
        assert wait_until(subscriber.list_availability) == ["offline"]
    assert "lcsdk-mqtt" not in [thread.name for thread in threading.enumerate()]


def test_queue_is_delivered_in_order_after_broker_outage(broker):
    with Subscriber(broker) as subscriber, MqttSink(broker.url) as sink:
        sink.publish_event(create_event(0))
        wait_until(subscriber.list_events)
        broker.kill()
        for index in range(1, 40):
            sink.publish_event(create_event(index))
            if index == 20:
                broker.start()
        wait_until(lambda: len(subscriber.list_events()) == 40)
    assert [event["time"] for event in subscriber.list_events()] == list(range(40))
    assert sink.dropped == 0


def test_full_queue_drops_oldest_while_broker_is_down_at_start(broker, caplog):
    with Subscriber(broker) as subscriber, Subscriber(broker, "forces a save"):
        broker.kill()
        with MqttSink(broker.url, max_queue_size=3) as sink:
            for index in range(10):
                sink.publish_event(create_event(index))
            broker.start()
            wait_until(lambda: len(subscriber.list_events()) == 3)
    assert [event["sequence"] for event in subscriber.list_events()] == [7, 8, 9]
    assert (sink.dropped, caplog.text.count("queue is full")) == (7, 1)


def test_close_counts_undelivered_events(broker, monkeypatch, caplog):
    monkeypatch.setattr(mqtt_sink, "_FLUSH_TIMEOUT_SECONDS", 0.05)
    with MqttSink(broker.url) as sink:
        broker.kill()
        sink.publish_event(create_event(0))
        sink.publish_event(create_event(1))
    assert (sink.dropped, "2 events were not delivered" in caplog.text) == (2, True)


def test_tls_and_login_are_verified_without_printing_password(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    certificate = create_certificate(tmp_path / "server.pem")
    with (
        Broker(tmp_path, "hunter2/@", certificate) as broker,
        Subscriber(broker, password="hunter2/@", certificate=certificate) as subscriber,
    ):
        address = f"127.0.0.1:{broker.port}/site"
        for url, ca_file, message in [
            (f"mqtts://admin:hunter2@{address}", certificate, "refused the login of user 'admin'"),
            (f"mqtts://{address}", certificate, "refused the login of an anonymous user"),
            (f"mqtts://admin:hunter2@{address}", None, "TLS handshake .* certificate verify"),
            (f"mqtts://admin:hunter2@{address}", tmp_path / "absent.pem", "absent.pem"),
            (f"mqtt://admin:hunter2@{address}", certificate, "need an mqtts://"),
        ]:
            with pytest.raises(lcsdk.Error, match=message) as error:
                MqttSink(url, ca_file=ca_file)
            assert "hunter2" not in str(error.value)
        monkeypatch.setenv("LCSDK_MQTT_PASSWORD", "hunter2/@")
        for userinfo in "admin:hunter2%2F%40", "admin":
            with MqttSink(f"mqtts://{userinfo}@{address}", ca_file=certificate) as sink:
                sink.publish_event(create_event(len(userinfo)))
        wait_until(lambda: len(subscriber.list_events()) == 2)
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    "template",
    [
        "admin:hunter2@{}",
        "http://admin:hunter2@{}",
        "mqtt://admin:hunter2/x@{}",
        "mqtt://admin:hunter2#x@{}",
        "mqtt://admin:hunter2@{}/a/+",
        "mqtt://admin:hunter2@{}/$SYS",
    ],
)
def test_invalid_url_is_rejected_without_password(broker, template):
    with pytest.raises(lcsdk.Error, match=r"MQTT URL must be|topic prefix") as error:
        MqttSink(template.format(f"127.0.0.1:{broker.port}"))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_watch_publishes_events_and_goes_offline(start_watch, mjpeg_camera, broker, signal_number):
    url = broker.url.replace("//", "//admin:hunter2@")
    with Subscriber(broker) as subscriber:
        process = start_watch(f"gate={mjpeg_camera.url}", "--mqtt", url, "--events", "--hold", 0)
        (event,) = wait_until(subscriber.list_events, 60)
        command_line = Path(f"/proc/{process.pid}/cmdline").read_text()
        process.send_signal(signal_number)
        wait_until(lambda: subscriber.list_availability() == ["online", "offline"])
    assert (event["source"], event["label"]) == ("gate", "red")
    output = "".join(process.communicate(timeout=30))
    assert "hunter2" not in command_line + output and "Traceback" not in output
