// CUDA's runtime, with every status turned into an exception.
#pragma once

#include <cuda_runtime.h>

#include <string>

#include "lcsdk/cuda.h"

namespace lcsdk::cuda {

inline void check_status(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which the application would otherwise read
  std::string message = std::string("CUDA cannot ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    message += ". lcsdk was compiled for another GPU: build it again on this machine";
  }
  if (status == cudaErrorInitializationError) {
    message += ". CUDA cannot be used after a fork: start worker processes with spawn";
  }
  throw Error(message);
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 blocks, int thread_count, Stream stream,
                   const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = dim3(unsigned(thread_count));
  config.stream = stream;
  check_status(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace lcsdk::cuda
