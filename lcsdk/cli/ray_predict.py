"""Runs files through Ray Data, which schedules the work and retries a failed worker's tasks."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from lcsdk.errors import Error, SettingError
from lcsdk.recognizer import Recognizer
from lcsdk.result import Result

_FILES_PER_TASK = 64


class _Worker:
    def __init__(self, model_reference: Any, options: dict[str, Any], top_k: int | None) -> None:
        import ray

        self._recognizer = Recognizer(ray.get(model_reference), **options)
        self._top_k = top_k

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Paths and results are JSON-encoded, since a file's name need not be valid Unicode."""
        paths = [json.loads(path) for path in batch["path"]]
        results = self._recognizer.batch(paths, top_k=self._top_k)
        return {"result": np.array([json.dumps(asdict(r)) for r in results])}


def predict_on_ray(
    recognizer: Recognizer,
    files: Sequence[str],
    address: str,
    cpu_count: int,
    top_k: int | None = None,
) -> Iterator[Result]:
    """As `recognizer.each`, with one recognizer for each worker of `cpu_count` cores.

    Every node needs lcsdk, and the files at the same absolute paths.
    """
    if address in ("", "local"):
        raise SettingError("--ray joins a running cluster. One machine is faster without it")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray.data
    except ImportError as error:
        raise SettingError(f'--ray needs Ray: pip install ".[ray]" ({error})') from error
    if not files:
        return
    paths = [str(Path(file).absolute()) for file in files]
    try:
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise Error(f"cannot join the Ray cluster: {error}") from error
    try:
        for file, path, result in zip(
            files, paths, _map_paths(ray, recognizer, paths, cpu_count, top_k), strict=True
        ):
            yield Result(
                **{**result, "error": result["error"] and result["error"].replace(path, file)}
            )
    except ray.exceptions.RayError as error:
        raise Error(f"the Ray cluster failed: {error}") from error
    finally:
        ray.shutdown()


def _map_paths(
    ray: Any, recognizer: Recognizer, paths: list[str], cpu_count: int, top_k: int | None
) -> Iterator[dict[str, Any]]:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)

    resources = ray.cluster_resources()
    gpu_count = int(recognizer.device != "cpu")
    worker_count = int(
        resources.get("GPU", 0) if gpu_count else resources.get("CPU", 0) // cpu_count
    )
    if not worker_count:
        raise SettingError(
            f"the Ray cluster has no worker with {'a GPU' if gpu_count else f'{cpu_count} cores'}"
        )
    # Ray renumbers each worker's GPU to 0, whichever one the driver process uses.
    options = {
        "device": "cuda" if gpu_count else "cpu",
        "precision": recognizer.precision,
        "threads": cpu_count,
        "cache_dir": recognizer._settings.cache_directory,
        "build": recognizer._settings.build,
    }
    items = [{"path": json.dumps(path)} for path in paths]
    task_count = -(-len(items) // _FILES_PER_TASK)
    results = ray.data.from_items(items, override_num_blocks=task_count).map_batches(
        _Worker,
        batch_size=_FILES_PER_TASK,  # Ray requires one with GPUs
        fn_constructor_args=(ray.put(recognizer.model), options, top_k),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=min(worker_count, task_count)),
        num_cpus=cpu_count,
        num_gpus=gpu_count,
    )
    for row in results.iter_rows():
        yield json.loads(row["result"])
