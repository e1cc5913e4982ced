import numpy as np
import onnx
import pytest

from lcsdk.adapters.onnx_runtime import open_session
from lcsdk.graph.definition import FEATURES, INPUT, LOGITS
from lcsdk.graph.embedding import build_vit_backbone
from lcsdk.models.training_set import UNKNOWN
from lcsdk.training.cross_validation import cross_validate
from lcsdk.training.head import Samples, fit_head, normalize_rows
from lcsdk.training.head_graph import attach_head
from tests.support.training_data import create_vit_weights


def create_samples(centers, count, seed, noise=0.6):
    targets = np.arange(len(centers)).repeat(count)
    offsets = np.random.default_rng(seed).normal(0, noise, (len(targets), centers.shape[1]))
    return Samples(normalize_rows((centers[targets] + offsets).astype(np.float32)), targets)


def create_centers(count, width=64):
    return np.random.default_rng(0).normal(size=(count, width))


def test_graph_gives_the_logits_of_the_fitted_head():
    backbone = build_vit_backbone(create_vit_weights(), 64, [0.5] * 3, [0.5] * 3)
    images = np.random.default_rng(0).uniform(-1, 1, (30, 3, 64, 64)).astype(np.float32)
    (features,) = open_session(backbone.read()).run(None, {INPUT: images})
    samples = Samples(features[:20], np.arange(20) % 4 - 1)
    head = fit_head(samples, samples)._replace(bias=np.array([0, 0, -2], np.float32))
    graph = attach_head(backbone, head)
    onnx.checker.check_model(graph.read(), full_check=True)
    logits, actual_features = open_session(graph.read()).run([LOGITS, FEATURES], {INPUT: images})
    np.testing.assert_allclose(actual_features, features, atol=1e-6)
    np.testing.assert_allclose(logits, head.compute_logits(features), atol=1e-3)
    assert graph.get_backbone().digest == backbone.digest


def test_unknown_examples_reject_other_samples_of_their_kind():
    centers = create_centers(3)
    centers[2] = centers[1] + 0.35 * centers[2]  # hardly distinguishable from class 1
    samples, test = create_samples(centers, 30, 1), create_samples(centers, 200, 2)
    samples.targets[samples.targets == 2] = UNKNOWN

    def compute_accepted_fraction(training):
        scores = fit_head(training, training).compute_logits(test.embeddings).max(axis=1)
        return np.mean(scores[400:] >= np.quantile(scores[:400], 0.05))

    assert compute_accepted_fraction(samples.select_rows(samples.targets != UNKNOWN)) > 0.5
    assert compute_accepted_fraction(samples) < 0.25


def test_bursts_of_one_scene_stay_in_one_fold():
    centers = create_centers(4)
    scenes, test = create_samples(centers, 8, 1), create_samples(centers, 100, 2)
    frames = create_samples(scenes.embeddings, 10, 3, noise=0.005)
    result = cross_validate(Samples(frames.embeddings, scenes.targets.repeat(10)))
    assert result.scene_counts == dict.fromkeys(range(4), 8)
    new_scores = result.head.compute_logits(test.embeddings).max(axis=1)
    training_scores = result.head.compute_logits(frames.embeddings).max(axis=1)
    assert result.logits.max(axis=1).mean() < new_scores.mean() + 0.2 < training_scores.mean()


@pytest.mark.parametrize(("class_count", "count"), [(2, 1500), (40, 60)])
def test_landmark_count_is_bounded(class_count, count):
    samples = create_samples(create_centers(class_count), count, 1)
    result = cross_validate(samples)
    assert result.head.landmarks.shape[1] <= 1024
    assert np.mean(result.logits.argmax(axis=1) == samples.targets) > 0.99


def test_identical_embeddings_give_finite_logits():
    samples = Samples(np.eye(8, dtype=np.float32)[[0] * 10 + [1] * 10], np.arange(20) // 10)
    assert np.isfinite(cross_validate(samples).logits).all()
