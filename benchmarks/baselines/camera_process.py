"""One camera with OpenCV and ONNX Runtime: MODEL URL latest|every. Prints a JSON line a frame."""

import json
import os
import sys
import threading

import cv2
import numpy as np
import onnxruntime

from benchmarks.baselines.preprocessing import preprocess_with_opencv


def read_every_frame(capture):
    """The plain loop. It decodes only what it classifies, so it falls behind a faster camera."""
    while (frame := capture.read()[1]) is not None:
        yield frame


def read_latest_frames(capture):
    """A thread decodes every frame, and converts only those that are requested."""
    requested, ready, frames = threading.Event(), threading.Semaphore(0), []

    def grab_frames():
        while capture.grab():
            if requested.is_set():
                requested.clear()
                frames.append(capture.retrieve()[1])
                ready.release()

    threading.Thread(target=grab_frames, daemon=True).start()
    while True:
        requested.set()
        ready.acquire()
        yield frames.pop()


def main(model_path, url, mode):
    # The processes outnumber the cores, so each runs best on one thread.
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "rtsp_transport;tcp"
    cv2.setNumThreads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    input_name, output_name = session.get_inputs()[0].name, session.get_outputs()[0].name
    capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    for frame in {"latest": read_latest_frames, "every": read_every_frame}[mode](capture):
        (logits,) = session.run([output_name], {input_name: preprocess_with_opencv(frame)})
        score = logits.max() + np.log(np.exp(logits - logits.max()).sum())
        record = {"source": url, "index": int(logits.argmax()), "score": float(score)}
        os.write(1, f"{json.dumps(record)}\n".encode())  # one write: the processes share the file


if __name__ == "__main__":
    main(*sys.argv[1:])
