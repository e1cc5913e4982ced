// The two kernels on an NVIDIA GPU, with the CPU kernels' contracts.
//
// Every pointer must be accessible from the current device. Each call is one launch on `stream`: it
// does not allocate or synchronize, and may be captured in a CUDA graph.
#pragma once

#include <stdexcept>

#include "lcsdk/decide.h"
#include "lcsdk/preprocess.h"

struct CUstream_st;

namespace lcsdk::cuda {

// cudaStream_t, without CUDA's headers.
using Stream = CUstream_st*;

// A CUDA call failed. Invalid arguments throw std::invalid_argument instead.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Enqueues cpu::decide, whose parameters it shares, on `stream`.
// Throws std::invalid_argument if check(logits, features, rule) does, if a matrix is not aligned to
// its element size, or for 2^31 rows or more. Throws Error if the launch fails.
void decide(const Matrix& logits, const Rule& rule, const Decisions& out, Stream stream,
            const Matrix& features = {}, const float* contrast = nullptr);

// Scratch memory for the contrast of one image. Zero it once; each launch leaves it zeroed.
struct ContrastAccumulator {
  unsigned long long sum[3], squares;
  unsigned finished_block_count, cells[32 * 32];
};

// Arrays with one element per image. `values` receives the contrast (see cpu::preprocess); if it is
// null, no contrast is measured.
struct ContrastBuffers {
  float* values = nullptr;
  ContrastAccumulator* accumulators = nullptr;
};

// Enqueues cpu::preprocess, whose parameters it shares, on `stream`. Throws std::invalid_argument
// if check(frame, box, recipe) does or `contrast` lacks accumulators, and Error if the launch
// fails.
void preprocess(const Frame& frame, const Box& box, const Recipe& recipe, void* out, Stream stream,
                const ContrastBuffers& contrast = {});

struct FrameCrop {
  Frame frame;
  Box box;
};

// Copies `count` crops from mapped host memory to device memory, where `preprocess` reads them many
// times faster. In a graph, this kernel starts sooner than a memory copy. Throws Error if it fails.
void copy_crops(const FrameCrop* source, FrameCrop* destination, int count, Stream stream);

// Preprocesses `count` crops, from 1 to 65535, into consecutive inputs in `out`. `crops` is read
// when the kernel runs, so one captured graph serves frames of any size, format and address. For
// the same reason the caller must `check` each crop. Throws as the overload above does.
void preprocess(const FrameCrop* crops, int count, const Recipe& recipe, void* out, Stream stream,
                const ContrastBuffers& contrast = {});

}  // namespace lcsdk::cuda
