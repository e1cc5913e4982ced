"""The paper's published figures, and readers of the authors' counts and scores."""

import csv

import numpy as np

from lcsdk.evaluation.metrics import Outcomes

PUBLISHED_TABLE11 = {
    "openmax": ("0.6127", "0.8713"),
    "exp": ("0.6300", "0.8790"),
    "cubic": ("0.5767", "0.8663"),
    "detector": ("0.6046", "0.7532"),
    "softmax": ("", ""),
}
_COUNT_COLUMNS = (
    *("cr", "ic", "fooling_accepted", "foreign_accepted"),
    *("domestic_rejected", "fooling_rejected", "foreign_rejected"),
)


def convert_table11_arrays(saved, method):
    """Return labels, predictions and scores with -1 for unknown.

    `saved` uses 20 for unknown and -1 for a class outside the evaluated set.
    """
    unknown, predicted = saved["foreign_label"], saved[f"{method}_pred"]
    return (
        np.where(saved["labels"] == unknown, -1, saved["labels"]),
        np.select([predicted == unknown, predicted == -1], [-1, unknown], predicted),
        saved[f"{method}_score"],
    )


def read_table8_rows(path):
    """Return (row, Outcomes) for each row that has published counts."""
    rows = csv.DictReader(path.read_text(encoding="utf-8").splitlines())
    return [
        (row, Outcomes(*(int(row[name]) for name in _COUNT_COLUMNS))) for row in rows if row["cr"]
    ]
