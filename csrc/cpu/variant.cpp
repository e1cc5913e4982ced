// One instruction set's entry in the table that cpu/dispatch.cpp chooses from.
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace lcsdk::cpu::LCSDK_VARIANT {

extern const Kernels table = {LCSDK_VARIANT_NAME, lane_count,      decide_rows,
                              decide_narrow_rows, preprocess_band, accumulate_dense_rows,
                              normalize_pixels};

}  // namespace lcsdk::cpu::LCSDK_VARIANT
