"""An MJPEG camera: serve_http.py PORT WIDTH HEIGHT PASSWORD. Prints its port."""

import base64
import io
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import scene
from PIL import Image

port, width, height = map(int, sys.argv[1:4])
password = sys.argv[4]
authorization = "Basic " + base64.b64encode(f"admin:{password}".encode()).decode()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        if password and self.headers["Authorization"] != authorization:
            self.send_head(401, "WWW-Authenticate", 'Basic realm="camera"')
        elif not self.path.startswith("/live"):
            self.send_error(404)
        else:
            self.send_head(200, "Content-Type", "multipart/x-mixed-replace; boundary=frame")
            with suppress(ConnectionError):
                self.send_frames()

    def send_head(self, status, *header):
        self.send_response(status)
        self.send_header(*header)
        self.end_headers()

    def send_frames(self):
        for pixels in scene.generate_frames(width, height):
            jpeg = io.BytesIO()
            Image.frombytes("RGB", (width, height), pixels).save(jpeg, "JPEG")
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
            self.wfile.write(header.encode() + jpeg.getvalue() + b"\r\n")

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
print(server.server_port, flush=True)
server.serve_forever()
