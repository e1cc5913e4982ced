"""The report's second part: every method, by the paper's metrics and figures."""

from collections.abc import Iterator, Mapping

from lcsdk.evaluation import tables
from lcsdk.evaluation.experiments import compute_sweep
from lcsdk.evaluation.methods import PLAIN
from lcsdk.evaluation.report.charts import render_line_chart
from lcsdk.evaluation.report.deployment_section import (
    render_group_box_plot,
    render_score_histogram,
)
from lcsdk.evaluation.report.markup import (
    render_container,
    render_element,
    render_notes,
    render_table,
)
from lcsdk.evaluation.study import Study
from lcsdk.scoring.roc import ThresholdSweep

_GLOSSARY = (
    "AUROC is the probability that a known image scores above an unknown one: 0.5 is chance and 1 "
    "is perfect. Q1 gives equal weight to classifying the known images and to rejecting the "
    "unknown. exp and cubic are latent cognizance, from the paper by Katanyukul and Nakjai "
    "(Heliyon, 2022), and openmax is its baseline. The command lcsdk calibrate chooses a score and "
    "a threshold."
)


def render_comparison_section(study: Study) -> Iterator[str]:
    yield render_element("h1", "Comparison of methods")
    yield render_element("p", _GLOSSARY, "note")
    yield render_notes(study.method_notes)
    yield render_table(tables.build_methods_table(study))
    yield render_container("charts", _render_method_charts(study))
    if study.cases:
        yield from map(render_table, tables.build_comfort_tables(study))
        yield render_container(
            "charts", (_render_comfort_chart(study, correct_only) for correct_only in (False, True))
        )
        yield render_table(tables.build_outcomes_table(study))
    if study.detection:
        yield render_table(tables.build_detection_table(study))
        yield render_container(
            "charts",
            (
                _render_pr_chart(f"Finding {group} images among {subset} known ones", sweeps)
                for (group, subset), sweeps in study.detection.items()
            ),
        )


def _render_method_charts(study: Study) -> Iterator[str]:
    samples = study.tested
    masks = samples.get_group_mask("known"), samples.get_group_mask("unknown")
    sweeps = {name: compute_sweep(study.methods[name], *masks) for name in study.methods}
    del sweeps[PLAIN]
    yield _render_pr_chart("Finding the unknown images", sweeps)
    yield render_group_box_plot(
        "The paper's score by group", "exp", samples, study.methods["exp"].scores
    )
    for name in study.best_score, "cubic" if study.best_score == "exp" else "exp":
        threshold, _ = sweeps[name].find_operating_point(study.false_reject)
        caption = f"{name}, rejecting {study.false_reject * 100:g}% of the known"
        yield render_score_histogram(caption, name, samples, study.methods[name].scores, threshold)


def _render_comfort_chart(study: Study, correct_only: bool) -> str:
    """Render the paper's Figures 5 and 7."""
    ratios = [case.comfort for case in study.cases]
    field = "q1_correct_only" if correct_only else "q1"
    curves = {
        name: (ratios, [getattr(case.methods[name], field) for case in study.cases])
        for name in study.cases[0].methods
    }
    caption = "Q1 against comfort ratio" + ", without the misclassified" * correct_only
    return render_line_chart(caption, curves, ".", xlabel="fraction of known images", ylabel="Q1")


def _render_pr_chart(caption: str, sweeps: Mapping[str, ThresholdSweep]) -> str:
    """Render the paper's Figures 9 and 10."""
    curves = {}
    for name, sweep in sweeps.items():
        recall, precision = sweep.pr_curve
        curves[name] = recall[recall > 0], precision[recall > 0]  # undefined at a recall of 0
    limits = {"xlim": (0, 1), "ylim": (0, 1.02)}
    return render_line_chart(caption, curves, "", xlabel="recall", ylabel="precision", **limits)
