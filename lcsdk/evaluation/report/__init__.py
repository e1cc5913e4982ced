"""The HTML report of `lcsdk evaluate`."""

from lcsdk.evaluation.report.page import write_report

__all__ = ["write_report"]
