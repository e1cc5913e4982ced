"""One self-contained HTML page, for a person deciding whether to deploy a model."""

from html import escape

from lcsdk._version import __version__
from lcsdk.evaluation.report.comparison_section import render_comparison_section
from lcsdk.evaluation.report.deployment_section import render_deployment_section
from lcsdk.evaluation.report.markup import render_element
from lcsdk.evaluation.report.style import STYLE
from lcsdk.evaluation.study import Study
from lcsdk.storage.filesystem import StrPath, write_atomically
from lcsdk.storage.overwrite import check_output

# The page loads no resource and runs no script.
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(study: Study, path: StrPath, *, overwrite: bool = False) -> None:
    """Write `study` as one HTML page that needs no other file and no network.

    Args:
        study: The result of `run_study`. Its image files must still exist, for the thumbnails.
        path: The file to write.
        overwrite: If True, replace an existing file even if it is not a report.

    Raises:
        lcsdk.Error: `path` is another kind of file or is not writable, or an image is unreadable.
    """
    check_output(path, "report", overwrite=overwrite)
    model, title = study.model, escape(f"Evaluation of {study.model_name}")
    roi = f", on the ROI {model.roi}" if model.roi else ""
    settings = (
        f"{len(model.class_labels):,} classes, on {study.device} in {study.precision}, with the "
        f"recipe {model.preprocess}{roi}. Made by lcsdk {__version__}."
    )
    lines = [
        "<!doctype html>",
        '<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
        f"<title>{title}</title><style>{STYLE}</style></head>",
        f"<body><h1>{title}</h1>",
        render_element("p", settings, "note"),
        *render_deployment_section(study),
        *render_comparison_section(study),
        "</body></html>\n",
    ]
    write_atomically(path, "\n".join(lines).encode(errors="backslashreplace"))
