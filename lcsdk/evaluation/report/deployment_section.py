"""The report's first part: what a deployment decision depends on."""

from collections.abc import Iterator

from lcsdk.array_types import Float64Array
from lcsdk.evaluation import tables
from lcsdk.evaluation.confusion import count_confusions, list_class_outcomes
from lcsdk.evaluation.deployment import Deployment
from lcsdk.evaluation.report import charts
from lcsdk.evaluation.report.confusion_matrix import MAX_CLASS_COUNT, render_confusion_matrix
from lcsdk.evaluation.report.markup import (
    render_container,
    render_element,
    render_heading,
    render_notes,
    render_table,
)
from lcsdk.evaluation.report.thumbnails import render_worst_errors
from lcsdk.evaluation.samples import GROUPS, Samples
from lcsdk.evaluation.study import Study

_MAX_LISTED_FAILURES = 20


def render_deployment_section(study: Study) -> Iterator[str]:
    deployment, labels = study.decisions, study.model.class_labels
    yield render_element("p", study.verdict, "verdict")
    table = tables.build_deployment_table(study)
    yield render_heading(table.title, table.note)
    yield render_container("rates", _render_rates(deployment))
    yield render_notes(study.dataset_notes + _describe_failures(study))

    if deployment.samples.is_labeled:
        confusion = count_confusions(deployment)
        outcomes = list_class_outcomes(confusion)
        yield render_table(tables.build_class_table(outcomes, labels), "classes", MAX_CLASS_COUNT)
        yield render_confusion_matrix(confusion, outcomes, labels)

    yield render_table(tables.build_operating_point_table(study), "operating-points")
    samples, scores = deployment.samples, deployment.scores
    yield render_container(
        "charts",
        [
            render_score_histogram(
                "Scores and the threshold", deployment.score, samples, scores, deployment.threshold
            ),
            render_group_box_plot("Scores by group", deployment.score, samples, scores),
        ],
    )
    yield from render_worst_errors(deployment, study.model)


def render_score_histogram(
    caption: str, score: str, samples: Samples, scores: Float64Array, threshold: float
) -> str:
    groups = {group: scores[samples.get_group_mask(group)] for group in ("known", "unknown")}
    return charts.render_histogram(caption, score, groups, threshold)


def render_group_box_plot(caption: str, score: str, samples: Samples, scores: Float64Array) -> str:
    """Render the paper's Figures 6 and 8."""
    masks = {"known": samples.get_group_mask("known")}
    if samples.is_labeled:
        masks |= {"correct": samples.correct, "incorrect": masks["known"] & ~samples.correct}
    masks |= {group: samples.get_group_mask(group) for group in GROUPS[1:]}
    return charts.render_box_plot(caption, score, {name: scores[m] for name, m in masks.items()})


def _render_rates(deployment: Deployment) -> Iterator[str]:
    for name, proportion in deployment.rates.items():
        if name != "accepted_known_misnamed":
            count, rate, interval = tables.format_proportion(proportion)
            yield render_container(
                "correct" if name == "known_correct" else "error",
                [
                    render_element("strong", rate),
                    render_element("span", tables.OUTCOME_DESCRIPTIONS[name]),
                    render_element("small", count),
                    render_element("small", f"95% interval: {interval}"),
                ],
            )


def _describe_failures(study: Study) -> list[str]:
    names = ", ".join(path.name for path in list(study.failures)[:_MAX_LISTED_FAILURES])
    message = f"Files omitted because they could not be classified ({len(study.failures)}): {names}"
    return [message] if study.failures else []
