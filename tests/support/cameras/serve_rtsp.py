"""An H.264 RTSP camera: serve_rtsp.py PORT WIDTH HEIGHT PASSWORD CLIP. Prints its port."""

import itertools
import sys
import threading
import time
from pathlib import Path

import gi
import scene

gi.require_versions({"Gst": "1.0", "GstRtsp": "1.0", "GstRtspServer": "1.0"})
from gi.repository import GLib, Gst, GstRtsp, GstRtspServer  # noqa: E402

port, width, height = map(int, sys.argv[1:4])
password, clip = sys.argv[4:6]
ACCESS_UNIT_DELIMITER = b"\0\0\0\1\x09"
ENCODER = (
    f"video/x-raw,format=RGB,width={width},height={height},framerate={scene.FPS}/1"
    " ! videoconvert ! video/x-raw,format=I420"
    f" ! x264enc tune=zerolatency speed-preset=ultrafast threads=1 key-int-max={scene.FPS}"
)
PIPELINE = (
    "appsrc name=appsrc is-live=true do-timestamp=true format=time caps="
    + ("video/x-h264,stream-format=byte-stream,alignment=au" if clip else ENCODER)
    + " ! rtph264pay name=pay0 config-interval=-1"
)
access_units = Path(clip).read_bytes().split(ACCESS_UNIT_DELIMITER)[1:] if clip else []


def repeat_clip():
    start = time.monotonic()
    for index, access_unit in enumerate(itertools.cycle(access_units)):
        time.sleep(max(0, start + index / scene.FPS - time.monotonic()))
        yield ACCESS_UNIT_DELIMITER + access_unit


def push_frames(appsrc, playing, ended):
    # A frame pushed before the pipeline has its base time is stamped with the system's uptime, and
    # the server would delay it, and every later frame, by that duration.
    playing.wait()
    for data in repeat_clip() if clip else scene.generate_frames(width, height):
        if ended.is_set():
            return
        appsrc.emit("push-buffer", Gst.Buffer.new_wrapped(data))


def configure_media(_, media):
    playing, ended = threading.Event(), threading.Event()
    media.set_latency(0)
    media.connect("unprepared", lambda _: ended.set())
    appsrc = media.get_element().get_by_name("appsrc")
    appsrc.connect("need-data", lambda *_: playing.set())
    threading.Thread(target=push_frames, args=(appsrc, playing, ended), daemon=True).start()


Gst.init(None)
factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch(f"( {PIPELINE} )")
factory.set_protocols(GstRtsp.RTSPLowerTrans.TCP)  # UDP would listen beyond loopback
factory.connect("media-configure", configure_media)
server = GstRtspServer.RTSPServer(address="127.0.0.1", service=str(port))
if password:
    token, auth = GstRtspServer.RTSPToken(), GstRtspServer.RTSPAuth()
    token.set_string("media.factory.role", "viewer")
    auth.add_basic(GstRtspServer.RTSPAuth.make_basic("admin", password), token)
    server.set_auth(auth)
    permissions = "viewer, media.factory.access=true, media.factory.construct=true"
    factory.add_role_from_structure(Gst.Structure.new_from_string(permissions))
server.get_mount_points().add_factory("/live", factory)
server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
