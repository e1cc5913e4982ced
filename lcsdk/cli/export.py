"""`lcsdk export`: the model with its decision rule, for another runtime."""

import logging
from typing import Any

import click

from lcsdk.cli.options import add_recognizer_options
from lcsdk.cli.overwrite import check_command_output, find_protected_files, overwrite_option
from lcsdk.errors import SettingError
from lcsdk.models.load import load_model
from lcsdk.storage.filesystem import expand_path, get_cache_directory, write_atomically
from lcsdk.storage.output_directory import write_directory
from lcsdk.terminal import escape_control_characters

log = logging.getLogger("lcsdk")


@click.command()
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="PATH",
    help="The .onnx file, the DeepStream directory or the Triton model repository to write.",
)
@click.option(
    "--format",
    "export_format",
    type=click.Choice(["onnx", "deepstream", "triton"], case_sensitive=False),
    default="onnx",
    show_default=True,
    help="The runtime that loads the output.",
)
@overwrite_option
@add_recognizer_options
def export(output: str, export_format: str, overwrite: bool, **options: Any) -> None:
    """Write the model and its decision for ONNX, DeepStream or Triton."""
    # Imported here because onnx is slow to import.
    from lcsdk.models.export import export_onnx
    from lcsdk.models.export_deepstream import export_deepstream
    from lcsdk.models.export_triton import export_triton, get_triton_name

    if options["precision"] not in (None, "fp32"):
        raise SettingError(
            "export writes the float graph with its own threshold, so --precision must be fp32; "
            f"got {options['precision']}"
        )
    source, inputs = options["model"], [options["labels"]]
    if export_format == "onnx":
        check_command_output(output, "export", model=source, inputs=inputs, overwrite=overwrite)
    names = "score", "threshold", "labels", "preprocess", "output_name"
    overrides = {name: options[name] for name in names}
    model = load_model(source, get_cache_directory(options["cache_dir"]), **overrides)

    path = expand_path(output)
    if export_format == "onnx":
        write_atomically(path, export_onnx(model).SerializeToString())
    else:
        if export_format == "triton":
            path, files = path / get_triton_name(source), export_triton(model)
        else:
            files = export_deepstream(model)
        protected = find_protected_files(source, inputs)
        write_directory(path, files, protected=protected, overwrite=overwrite)

    recipe, signature = model.require_preprocess(), model.graph.signature
    cropping = f"cropped to the ROI {model.roi}, then " if model.roi else ""
    description = (
        f"images {cropping}preprocessed with the recipe {recipe}"
        if export_format == "onnx"
        else f"RGB images {cropping}resized to {signature.width} x {signature.height} with "
        f"fit={recipe.fit}, crop_fraction={recipe.crop_fraction:g} and filter={recipe.filter}"
    )
    log.info("wrote %s: its input is %s", escape_control_characters(str(path)), description)
