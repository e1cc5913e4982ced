import json

import pytest

from lcsdk.diagnostics.paper_speed_table import FIT_SIZES, IMAGENET_IMAGE_COUNT, measure_speed_table


def test_speed_table_marks_extrapolated_rows(tmp_path):
    table = measure_speed_table(device="cpu", threads=None, cache_dir=tmp_path)
    numbers, text = json.loads(json.dumps(table.as_json())), table.format_text()
    assert "seeded weights" in text
    for row in numbers["per_image"] + numbers["fitting"]:
        assert row["relative"] == pytest.approx(row["seconds"] / numbers["alexnet_seconds"])
    published = {(r["crops"], r["batch"], r["published_relative"]) for r in numbers["per_image"]}
    assert published > {(10, 1, 13.7), (1, 1, 9.6e-4), (1, 1, 1.2e-3), (10, 1, None)}
    fits = {(r["images"], r["extrapolated"]) for r in numbers["fitting"] if r["seconds"]}
    assert fits == {*((size, False) for size in FIT_SIZES), (IMAGENET_IMAGE_COUNT, True)}
    assert text.count("1,281,167 (extrapolated)") == text.count("1,281,167") == 3
