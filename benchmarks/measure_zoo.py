"""Recompute the score, thresholds, statistics and int8 ranges of the zoo ResNets."""

from dataclasses import replace

import lcsdk
from lcsdk.models import zoo
from lcsdk.models.bundle import write_measurements
from lcsdk.storage.archive import ArchiveWriter
from lcsdk.storage.filesystem import get_cache_directory
from tests.support import data


def calibrate_zoo_model(name):
    model = replace(zoo.load_zoo_model(name, get_cache_directory()), calibrations={}, ranges={})
    data_directory = data.require_data("data/imagenet")
    # Explicit int8 makes the output independent of whether int8 is faster on this machine.
    with lcsdk.Recognizer(model, device="cpu", precision="int8") as recognizer:
        print(
            name,
            recognizer.calibrate(data_directory / "known", data_directory / "unknown"),
            sep="\n",
        )
        model = recognizer.model
    calibrations = {
        key: replace(calibration, reference_scores=None)
        for key, calibration in model.calibrations.items()
    }
    writer = ArchiveWriter()
    manifest = write_measurements(writer, replace(model, calibrations=calibrations))
    writer.write(zoo.get_measurements_path(name), manifest)


if __name__ == "__main__":
    calibrate_zoo_model("resnet18")
    calibrate_zoo_model("resnet50")
