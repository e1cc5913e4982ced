"""A Mosquitto broker on loopback, and a subscriber with a persistent session."""

import getpass
import json
import shutil
import socket
import subprocess

from tests.support import requirements
from tests.support.video_files import wait_until


def find_mosquitto():
    # Debian installs it outside a normal user's PATH.
    return shutil.which("mosquitto", path="/usr/sbin") or requirements.require_program("mosquitto")


class Broker:
    """It can be killed, and restarted at the same port with its sessions."""

    def __init__(self, directory, password=None, certificate=None):
        self._program = find_mosquitto()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}/site"
        lines = [
            f"user {getpass.getuser()}",
            "log_dest none",
            "persistence true",
            f"persistence_location {directory}/",
            "autosave_on_changes true",
            "autosave_interval 1",
            "max_queued_messages 0",
            "set_tcp_nodelay true",
            f"allow_anonymous {'false' if password else 'true'}",
            f"listener {self.port} 127.0.0.1",
        ]
        if password:
            path = directory / "passwords"
            program = requirements.require_program("mosquitto_passwd")
            subprocess.run([program, "-b", "-c", path, "admin", password], check=True)
            lines.append(f"password_file {path}")
        if certificate:
            lines += [f"certfile {certificate}", f"keyfile {certificate}"]
        self._config = directory / "mosquitto.conf"
        self._config.write_text("\n".join(lines) + "\n")
        self.start()

    def start(self):
        self._process = subprocess.Popen([self._program, "-c", self._config])
        wait_until(self._is_listening)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _is_listening(self):
        assert self._process.poll() is None, "mosquitto has exited"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


class Subscriber:
    """Collects every message of `broker`, including those published while it reconnects."""

    def __init__(self, broker, name="subscriber", password=None, certificate=None):
        mqtt = requirements.require_module("paho.mqtt.client")
        self.messages, acknowledgements = [], []
        self._client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, name, False)
        client.on_message = lambda _, __, message: self.messages.append(message)
        client.on_subscribe = lambda *_: acknowledgements.append(True)
        client.reconnect_delay_set(1, 1)
        if password:
            client.username_pw_set("admin", password)
        if certificate:
            client.tls_set(str(certificate))
        client.connect("127.0.0.1", broker.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        wait_until(lambda: acknowledgements)

    def list_events(self):
        """Return the payloads in order of arrival, without the duplicates that QoS 1 allows."""
        payloads = dict.fromkeys(m.payload for m in self.messages[:] if m.topic.endswith("/events"))
        return list(map(json.loads, payloads))

    def list_availability(self):
        return [m.payload.decode() for m in self.messages[:] if m.topic == "site/availability"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()
