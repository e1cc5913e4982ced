"""Baseline pipeline from a list of BGR frames to class indices and log-sum-exp scores.

All baselines use the same thread count and torchvision's resize, the fastest antialiased one.
"""

import numpy as np

from benchmarks.baselines import preprocessing


def compute_decisions(logits):
    max_logit = logits.max(axis=1)
    return logits.argmax(axis=1), max_logit + np.log(
        np.exp(logits - max_logit[:, None]).sum(axis=1)
    )


def preprocess_batch(frames, preprocess):
    batch = [preprocess(frame) for frame in frames]
    return batch[0] if len(batch) == 1 else np.concatenate(batch)


def create_pipeline(engine, preprocess=preprocessing.preprocess_imagenet):
    return lambda frames: compute_decisions(engine(preprocess_batch(frames, preprocess)))
