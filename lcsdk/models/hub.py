"""Loads a Hugging Face Hub repository by name, or a local directory with the same layout."""

import re
from collections.abc import Callable, Collection
from dataclasses import asdict
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lcsdk.errors import EmbeddingModelError, ModelError, SettingError
from lcsdk.graph.definition import MAX_GRAPH_BYTES
from lcsdk.images.preprocess import Preprocess
from lcsdk.models import download, hub_conversion
from lcsdk.models.graph_cache import CONVERSION_VERSION, GraphEntry, load_cached_entry
from lcsdk.models.hub_config import (
    CONFIG_FILE,
    PREPROCESSOR_FILE,
    HubConfig,
    find_config_files,
    read_hub_config,
)
from lcsdk.models.hub_conversion import WEIGHTS_FILE
from lcsdk.models.model import Model
from lcsdk.storage.artifact_cache import ArtifactCache

Size = tuple[int, int]

_SEGMENT = r"\w[\w.+-]*"
_NAME_PATTERN = re.compile(rf"({_SEGMENT}/{_SEGMENT})((?:/{_SEGMENT})+\.onnx)?(?:@([\w./-]+))?")
# In order of preference. A vision model is the image half of a model such as CLIP.
_STANDARD_ONNX_FILES = [
    f"{directory}{stem}.onnx" for stem in ("vision_model", "model") for directory in ("", "onnx/")
]
_PICKLE_SUFFIXES = ".bin", ".ckpt", ".pkl", ".pt", ".pth"
# For conversions of local directories, such as one for each checkpoint. Downloads are never
# evicted, so that they remain available offline.
_MAX_LOCAL_CACHE_BYTES = 4 << 30


class HubName(NamedTuple):
    repository: str
    onnx_file: str | None
    revision: str


class LoadOptions(NamedTuple):
    size: Size | None
    """None takes the size in the model's configuration."""
    output_name: str | None
    allow_embedding: bool


def parse_hub_name(name: str) -> HubName:
    """Parse `hf:OWNER/NAME[/FILE.onnx][@REVISION]` or `timm:NAME[@REVISION]`."""
    scheme, _, path = name.strip().partition(":")
    if scheme.lower() == "timm" and "/" not in path.partition("@")[0]:
        path = f"timm/{path}"
    if not (match := _NAME_PATTERN.fullmatch(path)):
        raise SettingError(
            f"model={name!r} is not a hub name; expected hf:OWNER/NAME or timm:NAME.TAG, such as "
            "hf:microsoft/resnet-50 or timm:resnet18.a1_in1k"
        )
    if match[1].startswith("timm/") and "." not in match[1]:
        raise SettingError(
            f"model={name!r} lacks the tag that selects the weights, as in timm:resnet18.a1_in1k. "
            "https://huggingface.co/timm lists the names"
        )
    return HubName(match[1], match[2] and match[2][1:], match[3] or "main")


def select_model_file(files: Collection[str]) -> str:
    """Return the ONNX or safetensors file to use among the relative paths `files`."""
    onnx_files = sorted(name for name in files if name.lower().endswith(".onnx"))
    for name in *_STANDARD_ONNX_FILES, WEIGHTS_FILE, *onnx_files * (len(onnx_files) == 1):
        if name in files:
            return name
    if onnx_files:
        raise ModelError(
            f"it has several ONNX files ({', '.join(onnx_files):.300}): append one to its name, "
            "after a slash"
        )
    if f"{WEIGHTS_FILE}.index.json" in files:
        raise ModelError(f"its weights are sharded; lcsdk reads one {WEIGHTS_FILE} of up to 2 GB")
    if pickles := sorted(name for name in files if name.endswith(_PICKLE_SUFFIXES)):
        raise ModelError(
            f"it has no ONNX file and no {WEIGHTS_FILE}, and lcsdk never loads a pickle such as "
            f"{pickles[0]}, which can run code. If you trust it, export it to ONNX yourself"
        )
    raise ModelError(f"it has no ONNX file and no {WEIGHTS_FILE}")


def find_model_file(directory: Path) -> Path:
    """Return the ONNX or safetensors file to use in a local model directory."""
    paths = *directory.glob("[!.]*"), *directory.glob("onnx/[!.]*")
    try:
        return directory / select_model_file([str(p.relative_to(directory)) for p in paths])
    except ModelError as error:
        raise ModelError(f"cannot use the directory {directory}: {error}") from error


def load_hub_model(name: str, cache_directory: Path, options: LoadOptions) -> Model:
    """Return the model `name` from the cache. On a miss, download it and convert it if needed.

    Only a cache miss uses the network, so a name keeps the revision that it first resolved to.
    """
    hub_name = parse_hub_name(name)
    cache = ArtifactCache(cache_directory / "hub")
    build = partial(_download_model, hub_name, cache.directory, options.output_name)
    return _load_cached_model(name, cache, tuple(hub_name), options, build)


def load_safetensors_model(directory: Path, cache_directory: Path, options: LoadOptions) -> Model:
    """As `load_hub_model`, for a local directory. The cache key is the files' content."""
    paths = [directory / name for name in (WEIGHTS_FILE, CONFIG_FILE, PREPROCESSOR_FILE)]
    cache = ArtifactCache(cache_directory / "converted", _MAX_LOCAL_CACHE_BYTES)
    try:
        _check_file_size(WEIGHTS_FILE, paths[0].stat().st_size)
        key = [download.compute_sha256(path) for path in paths if path.exists()]
    except (OSError, ModelError) as error:
        raise ModelError(f"cannot use {directory}: {error}") from error

    def build(size: Size | None) -> GraphEntry:
        with download.create_temporary_directory(cache.directory) as work_directory:
            return _convert_model(directory, size, options.output_name, Path(work_directory))

    return _load_cached_model(directory.resolve().name, cache, key, options, build)


def _load_cached_model(
    name: str,
    cache: ArtifactCache,
    key: object,
    options: LoadOptions,
    build: Callable[[Size | None], GraphEntry],
) -> Model:
    def get_path(size: Size | None) -> Path:
        return cache.get_path((CONVERSION_VERSION, key, options.output_name, size), ".graph")

    def load_entry(size: Size | None) -> GraphEntry:
        return load_cached_entry(cache, get_path(size), partial(build, size))

    size = options.size
    try:
        # An explicit size that equals the model's own must not require a second download.
        entry = load_entry(None) if size is None or get_path(None).is_file() else None
        if not entry or size not in (None, entry.graph.signature.input_size):
            entry = load_entry(size)
    except ModelError as error:
        raise ModelError(f"cannot use {name}: {error}") from error
    graph, metadata = entry
    if (message := metadata["embedding_message"]) and not options.allow_embedding:
        raise EmbeddingModelError(f"cannot use {name}: {message}")
    recipe = Preprocess(**metadata["preprocess"]) if metadata["preprocess"] else None
    return Model(name, graph, tuple(metadata["labels"]), recipe)


def _download_model(
    name: HubName, cache_directory: Path, output_name: str | None, size: Size | None
) -> GraphEntry:
    from lcsdk.graph.importer.reading import find_weight_files  # onnx is slow to import

    commit, file_sizes = download.list_repository_files(name.repository, name.revision)
    if name.onnx_file and name.onnx_file not in file_sizes:
        raise ModelError(f"the repository has no file {name.onnx_file}")
    model_file = name.onnx_file or select_model_file(file_sizes)
    with download.create_temporary_directory(cache_directory) as temporary_directory:
        directory = Path(temporary_directory).resolve() / "repository"

        def download_files(*paths: Path) -> None:
            for filename, byte_count in file_sizes.items():
                if directory / filename in paths and ".." not in PurePosixPath(filename).parts:
                    _check_file_size(filename, byte_count)
                    download.download_repository_file(name.repository, commit, filename, directory)

        model_path = directory / model_file
        config_paths = find_config_files(model_path)
        download_files(*config_paths, *(model_path.with_name(path.name) for path in config_paths))
        if model_file == WEIGHTS_FILE:
            download_weights = partial(download_files, model_path)
            return _convert_model(directory, size, output_name, directory.parent, download_weights)
        download_files(model_path)
        download_files(*find_weight_files(model_path))
        return _import_model(model_path, size, output_name)


def _check_file_size(filename: str, byte_count: int) -> None:
    if byte_count > MAX_GRAPH_BYTES:
        raise ModelError(f"{filename} has {byte_count / 2**30:.1f} GB; the limit is 2 GB")


def _convert_model(
    directory: Path,
    size: Size | None,
    output_name: str | None,
    work_directory: Path,
    download_weights: Callable[[], None] = lambda: None,
) -> GraphEntry:
    if output_name is not None:
        raise SettingError(
            f"output_name={output_name!r} (--output-name) selects an output of an .onnx file, but "
            f"this model is converted from {WEIGHTS_FILE} and has only one"
        )
    config = read_hub_config(directory / CONFIG_FILE, directory / PREPROCESSOR_FILE)
    size = hub_conversion.check_convertible(config, size)
    download_weights()
    path = hub_conversion.convert_to_onnx(directory, size, work_directory)
    return _import_model(path, size, None, config=config)


def _import_model(
    path: Path, size: Size | None, output_name: str | None, config: HubConfig | None = None
) -> GraphEntry:
    from lcsdk.models.onnx_import import import_onnx  # onnx is slow to import

    embedding_message = None
    try:
        try:
            model = import_onnx(path, size, output_name, config=config)
        except EmbeddingModelError as error:
            embedding_message = str(error.__cause__)
            model = import_onnx(path, size, output_name, allow_embedding=True, config=config)
    except ModelError as error:  # omit the temporary path
        raise ModelError(f"{path.name}: {error.__cause__ or error}") from error
    metadata = {
        "labels": model.labels,
        "preprocess": model.preprocess and asdict(model.preprocess),
        "embedding_message": embedding_message,
    }
    return GraphEntry(model.graph, metadata)
