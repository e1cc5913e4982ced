"""The paper's Tables 8 and 11, recomputed from the authors' own counts and scores."""

import numpy as np

import lcsdk
from benchmarks.table import Table
from tests.support import data
from tests.support.paper_data import PUBLISHED_TABLE11, convert_table11_arrays, read_table8_rows


def main():
    table = Table("Table 8", "method", "case", "F ACC", "printed", "C ACC", "printed")
    for row, outcomes in read_table8_rows(data.require_data("paper/tables678.csv")):
        f_acc, c_acc = f"{outcomes.f_acc:.3f}", f"{outcomes.c_acc:.3f}"
        table.print_row(
            row["method"], row["case"], f_acc, row["f_acc_printed"], c_acc, row["c_acc_printed"]
        )
    saved = np.load(data.require_data("paper/table11.npz"))
    table = Table("Table 11", "method", "Q1", "printed", "P-R AUC", "printed")
    for method, (q1, pr_auc) in PUBLISHED_TABLE11.items():
        e = lcsdk.evaluate(*convert_table11_arrays(saved, method))
        table.print_row(method, f"{e.q1:.4f}", q1, f"{e.pr_auc:.4f}", pr_auc)


if __name__ == "__main__":
    main()
