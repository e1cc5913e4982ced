"""Publishes events to an MQTT broker."""

import hashlib
import json
import logging
import os
import re
import socket
import threading
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from lcsdk.errors import Error, SettingError
from lcsdk.storage.filesystem import StrPath, expand_path
from lcsdk.streaming.events import Event
from lcsdk.terminal import escape_control_characters
from lcsdk.video.redaction import redact_source

if TYPE_CHECKING:
    from typing_extensions import Self

log = logging.getLogger("lcsdk")

DEFAULT_MAX_QUEUE_SIZE = 10_000
PASSWORD_VARIABLE = "LCSDK_MQTT_PASSWORD"

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS, _RECONNECT_DELAY_SECONDS = 15, 1
_CONNECT_TIMEOUT_SECONDS = _FLUSH_TIMEOUT_SECONDS = 5


class _BrokerUrl(NamedTuple):
    host: str
    port: int
    uses_tls: bool
    prefix: str
    username: str
    password: str


class MqttSink:
    """Publishes events as JSON at QoS 1, in order, from a background thread.

    Events go to `PREFIX/SOURCE/events`. `PREFIX/availability` holds a retained "online" or
    "offline". While the broker is unreachable, also at the start, events are queued.

    Args:
        url: `mqtt://[USER[:PASSWORD]@]HOST[:PORT][/PREFIX]`, or `mqtts://` for TLS. The default
            prefix is "lcsdk", and the default password is that in `LCSDK_MQTT_PASSWORD`.
        ca_file: Certificates to trust instead of the system's.
        cert_file: A client certificate.
        key_file: Its private key, if `cert_file` does not contain it.
        max_queue_size: The number of events to queue. Beyond it, the oldest is dropped.

    Raises:
        SettingError: An argument is invalid.
        Error: paho-mqtt is not installed, the TLS handshake fails, or the broker refuses the login.
    """

    def __init__(
        self,
        url: str,
        *,
        ca_file: StrPath | None = None,
        cert_file: StrPath | None = None,
        key_file: StrPath | None = None,
        max_queue_size: int = DEFAULT_MAX_QUEUE_SIZE,
    ) -> None:
        broker = _parse_url(url)
        self._name = escape_control_characters(redact_source(url))
        if not (isinstance(max_queue_size, int) and max_queue_size >= 1):
            raise SettingError(f"max_queue_size must be 1 or more; got {max_queue_size!r}")
        self._prefix, self._availability_topic = broker.prefix, f"{broker.prefix}/availability"
        self._condition = threading.Condition()
        self._queue: deque[tuple[str, str]] = deque(maxlen=max_queue_size)
        self._acknowledged_ids: set[int] = set()
        self._sequence = 0
        self._is_connected = self._is_sending = self._closed = False
        self._refusal: str | None = None
        self._last_warning: str | None = None
        self.dropped: int = 0
        """The number of events that overflowed the queue, or were still in it at `close`."""

        self._client = _create_client(broker, ca_file, cert_file, key_file)
        self._client.will_set(self._availability_topic, "offline", qos=1, retain=True)
        self._client.on_connect = self._handle_connect
        self._client.on_disconnect = self._handle_disconnect
        self._client.on_publish = self._handle_publish
        self._sender = threading.Thread(target=self._send_queue, name="lcsdk-mqtt", daemon=True)
        self._sender.start()
        try:
            self._connect_client(broker)
        except BaseException:
            self.close()
            raise

    def publish_event(self, event: Event, **fields: Any) -> None:
        """Queue `event` without blocking.

        Args:
            event: Its payload is `event.to_dict()` and `sequence`, which counts events from 0.
            **fields: Further fields of the payload.
        """
        topic = f"{self._prefix}/{_escape_topic_level(event.source or 'default')}/events"
        with self._condition:
            if len(self._queue) == self._queue.maxlen:
                self.dropped += 1
                self._log_warning_once("the event queue is full; dropping the oldest events")
            payload = {**event.to_dict(), **fields, "sequence": self._sequence}
            self._queue.append((topic, json.dumps(payload)))
            self._sequence += 1
            self._condition.notify_all()

    def close(self) -> None:
        """Deliver the queued events for up to 5 seconds, publish "offline" and disconnect."""
        with self._condition:
            if self._closed:
                return
            self._condition.wait_for(
                lambda: not (self._queue or self._is_sending), _FLUSH_TIMEOUT_SECONDS
            )
            self._closed, undelivered_count = True, len(self._queue) + self._is_sending
            self._condition.notify_all()
        self._sender.join()
        if undelivered_count:
            self.dropped += undelivered_count
            self._log_warning_once(f"{undelivered_count} events were not delivered")
        if self._is_connected:  # a clean disconnection discards the last will
            message = self._client.publish(self._availability_topic, "offline", 1, retain=True)
            with self._condition:
                self._condition.wait_for(lambda: message.mid in self._acknowledged_ids, 1)
        self._client.disconnect()
        self._client.loop_stop()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect_client(self, broker: _BrokerUrl) -> None:
        import ssl

        try:
            self._client.connect(broker.host, broker.port, _KEEPALIVE_SECONDS)
        except ssl.SSLError as error:
            raise Error(f"the TLS handshake with {self._name} failed: {error}") from None
        except OSError as error:
            self._log_warning_once(f"cannot connect ({error}); queueing events and retrying")
            self._client.connect_async(broker.host, broker.port, _KEEPALIVE_SECONDS)
            self._client.loop_start()
            return
        self._client.loop_start()
        with self._condition:
            self._condition.wait_for(
                lambda: self._is_connected or self._refusal or self._last_warning,
                _CONNECT_TIMEOUT_SECONDS,
            )
            if self._refusal:
                user = f"user {broker.username!r}" if broker.username else "an anonymous user"
                raise Error(
                    f"the MQTT broker {self._name} refused the login of {user}: {self._refusal}"
                )
            self._last_warning = None
            if not self._is_connected:
                self._log_warning_once("no MQTT reply (check the port and TLS); retrying")

    def _send_queue(self) -> None:
        """Keep one message in flight. paho resends it after a reconnection, so order is kept."""
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._closed or (self._queue and self._is_connected)
                )
                if self._closed:
                    return
                topic, payload = self._queue.popleft()
                self._is_sending = True
                self._acknowledged_ids.clear()
            # Outside the lock, because paho holds its own while it calls `_handle_publish`.
            message_id = self._client.publish(topic, payload, qos=1).mid
            with self._condition:
                while not (self._closed or message_id in self._acknowledged_ids):
                    self._condition.wait()
                self._is_sending = False
                self._condition.notify_all()

    def _handle_connect(self, _: Any, __: Any, ___: Any, reason: Any, ____: Any) -> None:
        if not reason.is_failure:
            self._client.publish(self._availability_topic, "online", qos=1, retain=True)
        with self._condition:
            self._is_connected = not reason.is_failure
            self._refusal = str(reason) if reason.is_failure else None
            if self._last_warning and self._refusal:  # at the start, it is raised instead
                self._log_warning_once(f"the broker refused the login ({reason}); retrying")
            elif self._last_warning:
                self._last_warning = None
                log.info("connected to %s", self._name)
            self._condition.notify_all()

    def _handle_disconnect(self, *_: Any) -> None:
        with self._condition:
            if not (self._closed or self._last_warning or self._refusal):
                self._log_warning_once("the connection was lost; queueing events and retrying")
            self._is_connected = False
            self._condition.notify_all()

    def _handle_publish(self, _: Any, __: Any, message_id: int, *___: Any) -> None:
        with self._condition:
            self._acknowledged_ids.add(message_id)
            self._condition.notify_all()

    def _log_warning_once(self, message: str) -> None:
        if message != self._last_warning:
            log.warning("%s: %s", self._name, message)
        self._last_warning = message


def _parse_url(url: str) -> _BrokerUrl:
    try:
        parts = urlsplit(url.strip())
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        host = (parts.hostname or "").encode("idna").decode()
        # An "@" after the host means that an unescaped character of the password ended the host.
        is_valid = host and parts.scheme in _DEFAULT_PORTS and not re.search("[?#]|/.*/.*/.*@", url)
    except (KeyError, ValueError):  # not chained, because the cause can quote the password
        is_valid = False
    if not is_valid:
        # Without the URL: the password of a malformed one cannot be found and masked.
        raise SettingError(
            "the MQTT URL must be mqtt://[USER:PASSWORD@]HOST[:PORT][/PREFIX] or mqtts://...; "
            "in a password, write / as %2F, ? as %3F and # as %23"
        )
    prefix = unquote(parts.path).strip("/") or "lcsdk"
    if re.search(r"[+#]|^\$", prefix) or not prefix.isprintable():
        raise SettingError(f"a topic prefix cannot contain + or #, or start with $; got {prefix!r}")
    password = unquote(parts.password or "") or os.environ.get(PASSWORD_VARIABLE, "")
    uses_tls = parts.scheme == "mqtts"
    return _BrokerUrl(host, port, uses_tls, prefix, unquote(parts.username or ""), password)


def _create_client(broker: _BrokerUrl, *tls_files: StrPath | None) -> Any:
    try:
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion
    except ImportError as error:
        raise Error("MQTT needs paho-mqtt 2: pip install 'lcsdk[mqtt]'") from error
    # Stable, so that a restart replaces its stale session before that session's will is published.
    digest = hashlib.sha256(f"{socket.gethostname()}/{broker.prefix}".encode()).hexdigest()
    client = Client(CallbackAPIVersion.VERSION2, f"lcsdk{digest[:16]}")
    client.reconnect_delay_set(_RECONNECT_DELAY_SECONDS, _RECONNECT_DELAY_SECONDS)
    if broker.username:
        client.username_pw_set(broker.username, broker.password or None)
    paths = [str(expand_path(path)) if path else None for path in tls_files]
    if broker.uses_tls:
        try:
            client.tls_set(ca_certs=paths[0], certfile=paths[1], keyfile=paths[2])
        except (OSError, ValueError) as error:
            names = ", ".join(filter(None, paths))
            raise SettingError(f"cannot load the TLS files {names}: {error}") from error
    elif any(paths):
        raise SettingError("ca_file, cert_file and key_file need an mqtts:// URL")
    return client


def _escape_topic_level(name: str) -> str:
    """Percent-encode separators, wildcards and what MQTT forbids, so `name` is one level."""
    return "".join(
        quote(c, safe="", errors="surrogatepass") if c in "/+#%" or not c.isprintable() else c
        for c in name
    )
