# lcsdk::cpu: the launchers, and the kernels once for each instruction set.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "lcsdk's kernels use vector extensions: build them with GCC or Clang.")
endif()
find_package(Threads REQUIRED)

add_library(lcsdk_cpu STATIC
  csrc/common/validation.cpp
  csrc/cpu/decide.cpp
  csrc/cpu/dispatch.cpp
  csrc/cpu/encoder.cpp
  csrc/cpu/layers.cpp
  csrc/common/parallel.cpp
  csrc/cpu/preprocess.cpp)
add_library(lcsdk::cpu ALIAS lcsdk_cpu)
target_compile_features(lcsdk_cpu PUBLIC cxx_std_17)
target_include_directories(lcsdk_cpu
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
  PRIVATE csrc)
target_link_libraries(lcsdk_cpu PUBLIC Threads::Threads)

# Further arguments are the compiler's flags for the instruction set.
function(lcsdk_add_kernels target sources namespace name)
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PRIVATE csrc csrc/include)
  target_compile_definitions(${target} PRIVATE
    LCSDK_VARIANT=${namespace} LCSDK_VARIANT_NAME="${name}")
  # Never -ffast-math: the kernels rely on NaN, infinities and the order of additions.
  target_compile_options(${target} PRIVATE -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN})
  target_sources(lcsdk_cpu PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

function(lcsdk_add_variant namespace name)
  set(sources
    csrc/cpu/decide_kernel.cpp
    csrc/cpu/decide_narrow_kernel.cpp
    csrc/cpu/dense_kernel.cpp
    csrc/cpu/lrn_kernel.cpp
    csrc/cpu/preprocess_kernel.cpp
    csrc/cpu/variant.cpp)
  lcsdk_add_kernels(lcsdk_${namespace} "${sources}" ${namespace} ${name} ${ARGN})
endfunction()

# The encoder has variants of its own, for the int8 dot product instructions.
function(lcsdk_add_encoder_variant name)
  lcsdk_add_kernels(lcsdk_encoder_${name} csrc/cpu/encoder_kernel.cpp ${name} ${name} ${ARGN})
endfunction()

lcsdk_add_encoder_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  lcsdk_add_variant(baseline sse2)
  lcsdk_add_variant(avx2 avx2 -mavx2 -mfma)
  lcsdk_add_variant(avx512 avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(lcsdk_cpu PRIVATE LCSDK_X86_VARIANTS)
  lcsdk_add_encoder_variant(avx2 -mavx2 -mfma)
  lcsdk_add_encoder_variant(avx512_vnni
    -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavxvnni LCSDK_HAS_AVX_VNNI_FLAG)  # from GCC 11 and Clang 12
  if(LCSDK_HAS_AVX_VNNI_FLAG)
    lcsdk_add_encoder_variant(avx_vnni -mavx2 -mfma -mavxvnni)
    target_compile_definitions(lcsdk_cpu PRIVATE LCSDK_AVX_VNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  lcsdk_add_variant(baseline neon)
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
    lcsdk_add_encoder_variant(neon_dotprod -march=armv8.2-a+dotprod)
    target_compile_definitions(lcsdk_cpu PRIVATE LCSDK_NEON_DOTPROD)
  endif()
else()
  lcsdk_add_variant(baseline generic)
endif()
