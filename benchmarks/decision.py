"""Timing of `lcsdk.decide` against PyTorch and NumPy, for `device` "cpu" or "cuda"."""

import numpy as np
import torch

import lcsdk
from benchmarks.baselines.preprocessing import THREAD_COUNT
from benchmarks.table import format_min_target
from lcsdk.timing import format_duration, time_interleaved

THRESHOLD = 12.0


def numpy_decide(logits):
    index = logits.argmax(axis=1)
    max_logit = logits.max(axis=1)
    shifted = logits - max_logit[:, None]
    score = max_logit + np.log(np.exp(shifted, out=shifted).sum(axis=1))
    return index, score, score >= THRESHOLD


def torch_decide(logits, device):
    score = torch.logsumexp(logits, 1)
    decisions = logits.argmax(1), score, score >= THRESHOLD
    if device == "cuda":
        torch.cuda.synchronize()  # lcsdk.decide is synchronous too
    return decisions


def create_implementations(shape, device):
    """Return random logits and a call per implementation, after verifying that all agree."""
    logits = 3 * torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))
    if device == "cuda":
        calls = {"lcsdk": lambda: lcsdk.decide(logits, THRESHOLD)}
    else:
        array = logits.numpy()
        calls = {
            "lcsdk": lambda: lcsdk.decide(array, THRESHOLD, threads=THREAD_COUNT),
            "numpy": lambda: numpy_decide(array),
        }
    calls["torch"] = lambda: torch_decide(logits, device)
    actual, *baselines = (call() for call in calls.values())
    for index, score, _ in baselines:
        assert torch.equal(torch.from_dlpack(actual.index), torch.as_tensor(index))
        actual_score = torch.from_dlpack(actual.score).float()
        assert torch.allclose(actual_score, torch.as_tensor(score), rtol=1e-5, atol=1e-5)
    return logits, calls


def time_decide(table, shape, target, device):
    """Print the median of each implementation and the speedup over the fastest baseline."""
    _, calls = create_implementations(shape, device)
    # CUDA leaves no thread pool spinning, so it needs no pause between implementations.
    timings = time_interleaved(calls, 0.1, 0) if device == "cuda" else time_interleaved(calls, 0.5)
    medians = [timing.median for timing in timings.values()]
    speedup = min(medians[1:]) / medians[0]
    table.print_row(*shape, *map(format_duration, medians), format_min_target(speedup, target))
