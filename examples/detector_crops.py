"""Classifies a detector's boxes in one engine call: python examples/detector_crops.py"""

import cv2
import numpy as np

import lcsdk
from lcsdk.images.samples import SAMPLES

# A test frame: three images on a black background.
frame = np.zeros((340, 1000, 3), np.uint8)
for left, name in (20, "cat"), (350, "coffee"), (680, "gravel"):
    image = cv2.imread(str(SAMPLES / f"{name}.jpg"))
    frame[20:320, left : left + 300] = cv2.resize(image, (300, 300), interpolation=cv2.INTER_AREA)

# Put your own detector here. This one finds every region that is not black.
contours, _ = cv2.findContours(frame.max(axis=2), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
boxes = sorted((x, y, x + w, y + h) for x, y, w, h in map(cv2.boundingRect, contours))

with lcsdk.Recognizer() as recognizer:
    for box, result in zip(boxes, recognizer.regions(frame, boxes), strict=True):
        print(box, result.label if result.known else "unknown")
