"""Formatting of results as table rows and JSON records."""

import logging
from typing import Any

from lcsdk.recognizer import Recognizer
from lcsdk.result import Result
from lcsdk.terminal import escape_control_characters

log = logging.getLogger("lcsdk")

HEADING = f"{'decision':<9}{'class':<34}{'score':>9}  source"


def log_configuration(recognizer: Recognizer) -> None:
    name = escape_control_characters(recognizer.model.name)
    configuration = f"{name} on {recognizer.device} in {recognizer.precision}"
    log.info("%s: known when %s >= %.5g", configuration, recognizer.score, recognizer.threshold)
    if recognizer.model.roi is not None:
        log.info("the model's ROI is %s", recognizer.model.roi)


def build_record(source: str, result: Result) -> dict[str, Any]:
    if result.error is not None:
        return {"source": source, "error": result.error}
    return {
        "source": source,
        "known": result.known,
        "label": result.label,
        "closest": result.closest,
        "index": result.index,
        "score": result.score,
        "threshold": result.threshold,
        "background": result.background,
        "p_value": result.p_value,
        **({} if result.top_k is None else {"top_k": result.top_k}),
    }


def format_row(source: str, result: Result) -> str:
    if result.error is not None:
        return escape_control_characters(f"{'error':<9}{'':<34}{'':>9}  {source}")
    decision = "known" if result.known else "unknown"
    explanation = "(blank image)" if result.blank else f"(closest: {result.closest})"
    name = result.closest if result.known else explanation
    if result.background:
        decision, name = "empty", result.closest
    lines = [f"{decision:<9}{name:<34}{result.score:>9.5g}  {source}"]
    lines += [f"{'':<11}{label:<32}{logit:>9.5g}" for label, logit in result.top_k or ()]
    return "\n".join(map(escape_control_characters, lines))
