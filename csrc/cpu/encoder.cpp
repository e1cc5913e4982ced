// Launches the encoder kernel. Threads divide the tokens, and synchronize once per block.
#include <cstring>
#include <limits>
#include <stdexcept>

#include "common/parallel.h"
#include "cpu/encoder_kernel.h"

#ifdef LCSDK_X86_VARIANTS
#include <cpuid.h>
#elif defined(LCSDK_NEON_DOTPROD)
#include <sys/auxv.h>
#endif

namespace lcsdk::cpu {

#define LCSDK_DECLARE_KERNEL(variant) \
  namespace variant {                 \
  EncoderKernel run_encoder_phase;    \
  }
LCSDK_DECLARE_KERNEL(baseline)
LCSDK_DECLARE_KERNEL(avx2)
LCSDK_DECLARE_KERNEL(avx_vnni)
LCSDK_DECLARE_KERNEL(avx512_vnni)
LCSDK_DECLARE_KERNEL(neon_dotprod)

namespace {

// With fewer rows, a thread spends its time reading the weights.
constexpr int min_tiles_per_thread = 4;
constexpr int64_t cache_line_floats = 16;

struct Variant {
  const char* name;
  EncoderKernel* kernel;
};

std::vector<Variant> detect_variants() {
  std::vector<Variant> variants;
#ifdef LCSDK_X86_VARIANTS
  const std::vector<std::string> supported = list_variants();
  if (supported.front() == "avx512" && __builtin_cpu_supports("avx512vnni")) {
    variants.push_back({"avx512_vnni", avx512_vnni::run_encoder_phase});
  }
  if (std::count(supported.begin(), supported.end(), "avx2")) {
#ifdef LCSDK_AVX_VNNI
    unsigned eax, ebx, ecx, edx;  // older Clang cannot query this feature by name
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI) {
      variants.push_back({"avx_vnni", avx_vnni::run_encoder_phase});
    }
#endif
    variants.push_back({"avx2", avx2::run_encoder_phase});
  }
#elif defined(LCSDK_NEON_DOTPROD)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    variants.push_back({"neon_dotprod", neon_dotprod::run_encoder_phase});
  }
#endif
  variants.push_back({"baseline", baseline::run_encoder_phase});
  return variants;
}

EncoderKernel* find_kernel(const std::string& name) {
  static const std::vector<Variant> variants = detect_variants();
  for (const Variant& variant : variants) {
    if (name.empty() || name == variant.name) return variant.kernel;
  }
  throw std::invalid_argument("this CPU does not support the encoder variant '" + name + "'");
}

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

// Points each of `buffers` at its number of floats, aligned to a cache line. The memory belongs to
// this thread until its next call.
void assign_buffers(const std::vector<std::pair<float**, int64_t>>& buffers) {
  int64_t total = cache_line_floats;
  for (const auto& [pointer, size] : buffers) total += round_up(size, cache_line_floats);
  thread_local std::vector<float> memory;
  if (int64_t(memory.size()) < total) memory.resize(size_t(total));
  float* next = memory.data() + -(uintptr_t(memory.data()) / sizeof(float)) % cache_line_floats;
  for (const auto& [pointer, size] : buffers) {
    *pointer = next;
    next += round_up(size, cache_line_floats);
  }
}

void initialize_state(const Encoder& encoder, const float* input, const EncoderState& state) {
  const int64_t token_count = encoder.token_count, width = encoder.width;
  std::fill(std::copy_n(input, token_count * width, state.tokens),
            state.tokens + state.row_count * width, 0.0f);
  for (int64_t row = 0; row < state.row_count; ++row) {
    float* mask = state.mask + row * state.key_count;
    const float* source = encoder.mask + std::min(row, token_count - 1) * token_count;
    std::fill(std::copy_n(source, token_count, mask), mask + state.key_count,
              std::numeric_limits<float>::lowest());
  }
  // No task writes the rows past its last tile, which attention reads as masked keys.
  const int64_t head_size = int64_t(state.row_count) * Encoder::head_width;
  for (float* head : state.projections) {
    for (int n = 0; n < 3 * width / Encoder::head_width; ++n, head += head_size) {
      std::fill(head + token_count * Encoder::head_width, head + head_size, 0.0f);
    }
  }
}

}  // namespace

std::vector<std::string> list_encoder_variants() {
  std::vector<std::string> names;
  for (const Variant& variant : detect_variants()) names.emplace_back(variant.name);
  return names;
}

void run_encoder(const Encoder& encoder, const float* input, float* output, int threads,
                 const std::string& variant) {
  EncoderKernel* const kernel = find_kernel(variant);
  constexpr int tile_rows = encoder_tile_rows;
  const int tile_count = int(round_up(encoder.token_count, tile_rows)) / tile_rows;
  const int part_count = choose_worker_count(tile_count / min_tiles_per_thread, threads);

  EncoderState state;
  state.key_count = int(round_up(encoder.token_count, 16));
  state.row_count = int(round_up(state.key_count, tile_rows));
  const int64_t state_size = int64_t(state.row_count) * encoder.width;
  // Reused, so that a call allocates nothing.
  thread_local std::vector<std::pair<float**, int64_t>> buffers;
  thread_local std::vector<EncoderScratch> scratch_memory;
  buffers = {{&state.tokens, state_size},
             {&state.mask, int64_t(state.row_count) * state.key_count},
             {&state.projections[0], 3 * state_size},
             {&state.projections[1], 3 * state_size}};
  scratch_memory.resize(size_t(part_count));
  const EncoderScratch* const scratches = scratch_memory.data();
  const int64_t part_rows = round_up(tile_count, part_count) / part_count * tile_rows;
  for (EncoderScratch& scratch : scratch_memory) {
    buffers.insert(buffers.end(),
                   {{&scratch.activations, part_rows * encoder.width},
                    {&scratch.transposed_keys, Encoder::head_width * state.key_count},
                    {&scratch.scores, tile_rows * state.key_count}});
    for (int slot = 0; slot < 2; ++slot) {
      buffers.insert(buffers.end(), {{&scratch.quantized[slot], part_rows * encoder.width / 4},
                                     {&scratch.row_ranges[slot], part_rows * 2}});
    }
  }
  assign_buffers(buffers);
  initialize_state(encoder, input, state);

  std::atomic<int> finished_task_count{0};
  const int output_rows = int(round_up(encoder.output_token_count, tile_rows));
  const int task_count = (encoder.block_count + 1) * part_count;
  parallel_for(task_count, part_count, [&](int64_t task, int worker) {
    const int phase = int(task / part_count), part = int(task % part_count);
    // Tasks start in order, so the wait is for ones that are already running.
    while (finished_task_count.load() < phase * part_count) std::this_thread::yield();
    const int begin = tile_count * part / part_count * tile_rows;
    int end = tile_count * (part + 1) / part_count * tile_rows;
    if (phase == encoder.block_count) end = std::min(end, output_rows);
    if (begin < end) kernel(encoder, state, scratches[size_t(worker)], phase, begin, end);
    ++finished_task_count;
  });
  std::copy_n(state.tokens, int64_t(encoder.output_token_count) * encoder.width, output);
}

}  // namespace lcsdk::cpu
