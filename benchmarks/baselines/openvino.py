"""The OpenVINO baseline."""

from benchmarks.baselines import preprocessing
from benchmarks.baselines.pipeline import preprocess_batch
from benchmarks.baselines.preprocessing import THREAD_COUNT


def create_openvino_engine(path, batch_size=1, force_fp32=False):
    """Compile for a static `batch_size`, the fastest OpenVINO configuration."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape([batch_size, 3, 224, 224])
    settings = {"INFERENCE_NUM_THREADS": THREAD_COUNT}
    if force_fp32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer([inputs], share_inputs=True, share_outputs=True)[0]


def quantize_for_openvino(path, frames, preprocess=preprocessing.preprocess_imagenet):
    """Quantize with the NNCF defaults, as in the OpenVINO guide. Return the output path."""
    import logging

    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model = openvino.Core().read_model(path)
    model.reshape([1, 3, 224, 224])
    dataset = nncf.Dataset(frames, lambda frame: preprocess_batch([frame], preprocess))
    output_path = path.with_suffix(".int8.xml")
    openvino.save_model(nncf.quantize(model, dataset), output_path, compress_to_fp16=False)
    return output_path
