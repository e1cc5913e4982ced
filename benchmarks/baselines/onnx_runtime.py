"""The ONNX Runtime baseline."""

from benchmarks.baselines.preprocessing import THREAD_COUNT


def create_onnx_runtime_engine(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREAD_COUNT
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    input_name, output_name = session.get_inputs()[0].name, session.get_outputs()[0].name
    return lambda inputs: session.run([output_name], {input_name: inputs})[0]
