"""Classifies objects that DETR detects and ByteTrack tracks: python tracked_objects.py VIDEO

Needs: pip install supervision timm trackers transformers
"""

import sys

import supervision as sv
import torch
from trackers import ByteTrackTracker
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import lcsdk

processor = AutoImageProcessor.from_pretrained("facebook/detr-resnet-50", size=320)
detector = AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
tracker, voter = ByteTrackTracker(), lcsdk.streaming.TrackVoter()

with lcsdk.Recognizer() as recognizer, torch.inference_mode():
    for index, frame in enumerate(sv.get_video_frames_generator(sys.argv[1])):
        outputs = detector(**processor(frame[..., ::-1].copy(), return_tensors="pt"))
        (rows,) = processor.post_process_object_detection(outputs, 0.7, [frame.shape[:2]])
        detections = tracker.update(sv.Detections.from_transformers(rows))
        results = voter.update_tracks(detections.tracker_id, recognizer.regions(frame, detections))
        for track_id, result in zip(detections.tracker_id, results, strict=True):
            print(index, track_id, result.label or "unknown")
