#include "executor/cuda_graph.h"

namespace lcsdk::cuda {

GraphExecutable capture_graph(Stream stream, const std::function<void()>& enqueue) {
  // Thread-local, so that the application's other threads may still allocate and launch.
  check_status(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "start a capture");
  cudaGraph_t graph = nullptr;
  try {
    enqueue();
  } catch (...) {
    // The first error names the cause.
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check_status(cudaStreamEndCapture(stream, &graph), "capture a graph");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiateWithFlags(&executable, graph, 0);
  cudaGraphDestroy(graph);
  check_status(status, "instantiate a graph");
  return {executable, cudaGraphExecDestroy};
}

}  // namespace lcsdk::cuda
