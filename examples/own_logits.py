"""Adds "unknown" to a model that you already run: python examples/own_logits.py"""

import numpy as np

import lcsdk

random = np.random.default_rng(0)
class_means = random.normal(size=(10, 64))  # one for each of ten classes


def run_model(inputs):
    """Replace this with your model. lcsdk needs only its (N, K) logits, from before any softmax."""
    return (inputs @ class_means.T / 8).astype(np.float32)


def generate_known_inputs(count):
    return class_means[random.integers(10, size=count)] + random.normal(size=(count, 64))


# Once, on known inputs that the model was not trained on.
scores = lcsdk.cognizance(run_model(generate_known_inputs(1000)), score="exp")
threshold = lcsdk.find_threshold(scores, false_reject=0.05)

test_sets = {"known": generate_known_inputs(1000), "unknown": random.normal(size=(1000, 64))}
for name, inputs in test_sets.items():
    decision = lcsdk.decide(run_model(inputs), threshold, score="exp")  # .index, .score, .known
    print(f"{decision.known.mean():.0%} of {name} inputs accepted")
