"""A camera loop that fails safe: python examples/webcam.py [camera index, URL or video file]"""

import sys

import lcsdk


def on_status(status):
    if not status.connected:  # no result arrives until it reconnects, so stop the belt here
        print("disconnected:", status.reason)


source = sys.argv[1] if len(sys.argv) > 1 else 0
with lcsdk.Recognizer() as recognizer, recognizer.stream(source, on_status=on_status) as stream:
    for _frame, result in stream:
        print(result.frame, result.label if result.known else "unknown")
