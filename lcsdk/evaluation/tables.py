"""A study's tables, for the terminal and the HTML report."""

import math
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from lcsdk.evaluation.confusion import ClassOutcomes
from lcsdk.evaluation.deployment import Deployment, Proportion
from lcsdk.evaluation.methods import PAPER_METHODS
from lcsdk.evaluation.study import Study

OUTCOME_DESCRIPTIONS = {
    "known_correct": "known images correct",
    "known_misclassified": "known images misclassified",
    "known_rejected": "known images rejected",
    "unknown_accepted": "unknown images accepted",
    "fooling_accepted": "fooling images accepted",
    "adversarial_accepted": "adversarial images accepted",
    "accepted_known_misnamed": "accepted known images misclassified",
}


class Table(NamedTuple):
    title: str
    note: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def format_lines(self) -> list[str]:
        """Return Markdown lines with aligned columns."""
        widths = [max(map(len, cells)) for cells in zip(self.columns, *self.rows, strict=True)]
        return [
            "| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |"
            for first, *rest in (self.columns, ["-" * width for width in widths], *self.rows)
        ]


def format_number(value: float, format_spec: str = ".3f") -> str:
    return "-" if math.isnan(value) else format(value, format_spec)


def format_proportion(proportion: Proportion) -> tuple[str, str, str]:
    """Return the counts, the rate and its 95% interval."""
    counts = f"{proportion.event_count:,} of {proportion.total_count:,}"
    return counts, f"{proportion.rate:.1%}", "{:.1%} to {:.1%}".format(*proportion.interval)


def format_command(study: Study, deployment: Deployment) -> str:
    """Return the command that decides as `deployment` does."""
    options = {"model": "MODEL", **study.model_options, "precision": study.precision}
    if study.precision == "int8":  # each device quantizes differently
        options["device"] = study.device
    if deployment is not study.deployment or "threshold" in options:
        options |= {"score": deployment.score, "threshold": repr(deployment.threshold)}
    tokens = [
        token for name, value in options.items() for token in (f"--{name.replace('_', '-')}", value)
    ]
    return shlex.join(["lcsdk", "predict", *tokens])


def build_deployment_table(study: Study) -> Table:
    deployment = study.decisions
    q1 = "" if math.isnan(deployment.q1) else f" Q1 at this threshold is {deployment.q1:.3f}."
    blank_count = int(deployment.blank.sum())
    return Table(
        ("As deployed" if study.deployment else "With a threshold chosen on these images")
        + f": known when {deployment.score} >= {deployment.threshold:.5g}",
        "The intervals hold for independent images like these. Images that were used for training "
        f"or calibration give optimistic rates.{q1}"
        + (f" Blank images, which are never known: {blank_count}." if blank_count else ""),
        ["outcome", "images", "rate", "95% interval"],
        [
            [OUTCOME_DESCRIPTIONS[name], *format_proportion(proportion)]
            for name, proportion in deployment.rates.items()
        ],
    )


def build_class_table(outcomes: Sequence[ClassOutcomes], labels: Sequence[str]) -> Table:
    def format_row(row: ClassOutcomes) -> list[str]:
        counts = row.image_count, row.correct, row.misclassified, row.rejected, row.unknown_accepted
        correct = Proportion(row.correct, row.image_count)
        _, rate, interval = format_proportion(correct) if row.image_count else ("", "-", "-")
        confused_with = "" if row.confused_with is None else labels[row.confused_with]
        return [labels[row.class_index], rate, interval, *map("{:,}".format, counts), confused_with]

    untested_count = len(labels) - sum(row.image_count > 0 for row in outcomes)
    return Table(
        "By class",
        "Most errors first. Unknown accepted counts the unknown images that are given this class."
        + (f" Classes with no image here: {untested_count:,}." if untested_count else ""),
        [
            *("class", "correct rate", "95% interval", "images", "correct", "misclassified"),
            *("rejected", "unknown accepted", "most confused with"),
        ],
        list(map(format_row, outcomes)),
    )


def build_operating_point_table(study: Study) -> Table:
    columns = {
        "known_correct": "known correct",
        "known_misclassified": "misclassified",
        "known_rejected": "known rejected",
        "unknown_accepted": "unknown accepted",
    }
    names = [name for name in columns if name in study.decisions.rates]
    return Table(
        "Operating points",
        "A higher threshold accepts fewer unknown images and rejects more known ones. lcsdk watch "
        "takes "
        "the same options. These thresholds were chosen on these images; for a bundle that bounds "
        "the rejection rate on new images, run lcsdk calibrate --false-reject RATE.",
        ["threshold", *(columns[name] for name in names), "command"],
        [
            [
                f"{point.threshold:.5g}" + " (deployed)" * (point is study.deployment),
                *(f"{point.rates[name].rate:.1%}" for name in names),
                format_command(study, point),
            ]
            for point in study.operating_points
        ],
    )


def build_methods_table(study: Study) -> Table:
    known, unknown = (study.tested.get_group_mask(group).sum() for group in ("known", "unknown"))
    is_labeled = study.tested.is_labeled
    columns = ["AUROC", "P-R AUC", "unknown accepted", "Q1", "threshold", "F ACC", "C ACC"]
    format_specs = [".3f", ".3f", ".1%", ".3f", ".5g", ".3f", ".3f"][: None if is_labeled else 3]
    return Table(
        "Every method",
        f"On {known:,} known and {unknown:,} unknown images"
        + (f"; all fitting used {study.fitted_on:,} others" if study.fitted_on else "")
        + f". Unknown accepted is at the threshold that rejects {study.false_reject * 100:g}% of "
        "the known (a dash if the method rejects more by itself); plain never rejects."
        + " Q1, F ACC and C ACC are at the best threshold for Q1 on these same images."
        * is_labeled,
        ["method", *columns[: len(format_specs)]],
        [
            [name, *map(format_number, summary, format_specs)]
            for name, summary in study.summaries.items()
        ],
    )


def build_comfort_tables(study: Study) -> list[Table]:
    """The paper's Tables 4 and 9."""
    cases, first = study.cases, study.cases[0]
    columns = ["method", *(f"{case.name} ({case.comfort:.3f})" for case in cases)]
    by_method = {name: [case.methods[name] for case in cases] for name in first.methods}

    def format_with_gain(q1: float, baseline_q1: float) -> str:
        return (
            f"{q1:.3f} ({q1 / baseline_q1 - 1:+.0%})"
            if baseline_q1 and not math.isnan(q1)
            else format_number(q1)
        )

    return [
        Table(
            "Q1 by comfort ratio (the paper's Table 4)",
            f"The comfort ratio is the known fraction. {first.known:,} known"
            + (f" and {first.fooling:,} fooling" if first.fooling else "")
            + f" images among {', '.join(f'{case.unknown:,}' for case in cases)} unknown ones"
            + (f"; the mean of {first.draws} draws." if first.draws > 1 else "."),
            columns,
            [[name, *(format_number(m.q1) for m in means)] for name, means in by_method.items()],
        ),
        Table(
            "Q1 without the misclassified (the paper's Table 9)",
            "The same draws, without the known images that the plain classifier gets wrong, with "
            "the gain on the table above.",
            columns,
            [
                [name, *(format_with_gain(m.q1_correct_only, m.q1) for m in means)]
                for name, means in by_method.items()
            ],
        ),
    ]


def build_outcomes_table(study: Study) -> Table:
    outcomes = next(iter(study.cases[0].methods.values())).outcomes
    outcome_names = [name for name in outcomes if study.cases[0].fooling or "fooling" not in name]
    return Table(
        "Outcomes by group (the paper's Tables 6 to 8)",
        "Mean counts at the best threshold for Q1. Correct and incorrect are accepted known "
        "images. F ACC is the fraction correctly accepted or rejected, and C ACC the fraction of "
        "accepted "
        "known images correct.",
        ["method, case", *(name.replace("_", " ") for name in outcome_names), "F ACC", "C ACC"],
        [
            [
                f"{name} {case.name}",
                *(f"{means.outcomes[kind]:,.0f}" for kind in outcome_names),
                format_number(means.f_acc),
                format_number(means.c_acc),
            ]
            for name in PAPER_METHODS
            for case in study.cases
            if (means := case.methods.get(name))
        ],
    )


def build_detection_table(study: Study) -> Table:
    tests = list(study.detection.values())
    chance = [
        s.unknown_count / (s.unknown_count + s.known_count) for s in (test["exp"] for test in tests)
    ]
    return Table(
        "Detecting attack images (the paper's Table 10)",
        "P-R AUC, against all the known images or the correctly classified ones. Each generated "
        "image has a softmax of 0.9 or more on its target, and was not tuned to evade any other "
        "score. Chance is their fraction of the test.",
        ["method", *(f"{group}, {against}" for group, against in study.detection)],
        [
            *([name, *(format_number(test[name].pr_auc) for test in tests)] for name in tests[0]),
            ["chance", *map(format_number, chance)],
        ],
    )


def build_all_tables(study: Study) -> list[Table]:
    return [
        *([build_deployment_table(study)] if study.deployment else []),
        build_methods_table(study),
        *([*build_comfort_tables(study), build_outcomes_table(study)] if study.cases else []),
        *([build_detection_table(study)] if study.detection else []),
    ]
