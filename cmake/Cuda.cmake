# lcsdk::cuda, and its Python extension. CUDA's runtime is linked statically, so both load on a
# machine with no driver.
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

add_library(lcsdk_cuda STATIC
  csrc/cuda/decide.cu
  csrc/cuda/device_scope.cpp
  csrc/cuda/preprocess.cu
  csrc/executor/cuda_graph.cpp
  csrc/executor/executor.cpp
  csrc/executor/frame_uploader.cpp
  csrc/executor/worker_pool.cpp)
add_library(lcsdk::cuda ALIAS lcsdk_cuda)
set_target_properties(lcsdk_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY None CUDA_VISIBILITY_PRESET hidden)
target_include_directories(lcsdk_cuda PRIVATE csrc)
target_link_libraries(lcsdk_cuda PUBLIC lcsdk::cpu CUDA::cudart_static ${CMAKE_DL_LIBS})
# Never --use_fast_math, for the reason that Cpu.cmake gives.
set(nvcc_options --expt-relaxed-constexpr --threads=0 -Xcompiler=-Wall,-Wextra ${lcsdk_gencode})
target_compile_options(lcsdk_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")
if(lcsdk_gencode)
  set_target_properties(lcsdk_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
endif()

if(LCSDK_PYTHON)
  pybind11_add_module(_cuda NO_EXTRAS
    csrc/python/cuda/dlpack.cpp
    csrc/python/cuda/executor.cpp
    csrc/python/cuda/foreign_frame.cpp
    csrc/python/cuda/kernels.cpp
    csrc/python/cuda/memory.cpp
    csrc/python/cuda/module.cpp
    csrc/python/frames.cpp)
  list(JOIN lcsdk_architectures " " architecture_list)
  target_compile_definitions(_cuda PRIVATE LCSDK_CUDA_ARCHITECTURES="${architecture_list}")
  target_include_directories(_cuda PRIVATE csrc)
  target_link_libraries(_cuda PRIVATE lcsdk::cuda)
  # Compiling pybind11 once, not six times.
  set_target_properties(_cuda PROPERTIES UNITY_BUILD ON CUDA_RUNTIME_LIBRARY None)
  # PyTorch brings a runtime of its own, and neither may call into the other's.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
endif()
