// Stream capture into an executable CUDA graph.
#pragma once

#include <functional>
#include <memory>
#include <type_traits>

#include "cuda/runtime.h"

namespace lcsdk::cuda {

using GraphExecutable = std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>;

// Captures the work that `enqueue` puts on `stream`. After an exception the stream is still usable.
GraphExecutable capture_graph(Stream stream, const std::function<void()>& enqueue);

}  // namespace lcsdk::cuda
