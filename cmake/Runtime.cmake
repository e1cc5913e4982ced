# lcsdk::runtime: the Recognizer, which loads a bundle. The Python extensions do not use it.
if(LCSDK_RUNTIME STREQUAL "AUTO")
  set(runtime_requirement QUIET)
else()
  set(runtime_requirement REQUIRED)
endif()
include(cmake/RuntimeDependencies.cmake)
lcsdk_find_runtime_dependencies(${runtime_requirement})
find_package(nlohmann_json 3.10 ${runtime_requirement})
find_path(LCSDK_ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)
if(NOT (TARGET lcsdk::runtime_dependencies AND nlohmann_json_FOUND
        AND LCSDK_ONNXRUNTIME_INCLUDE_DIR))
  set(severity STATUS)
  if(runtime_requirement STREQUAL "REQUIRED")
    set(severity FATAL_ERROR)
  endif()
  message(${severity} "lcsdk::runtime is not built: it requires ONNX Runtime, libzip, OpenSSL and "
                      "nlohmann_json in CMAKE_PREFIX_PATH (see docs/cpp.md).")
  return()
endif()

add_library(lcsdk_runtime STATIC
  csrc/runtime/archive.cpp
  csrc/runtime/cpu_backend.cpp
  csrc/runtime/loader.cpp
  csrc/runtime/manifest.cpp
  csrc/runtime/model.cpp
  csrc/runtime/program.cpp
  csrc/runtime/recognizer.cpp)
add_library(lcsdk::runtime ALIAS lcsdk_runtime)
set_target_properties(lcsdk_runtime PROPERTIES UNITY_BUILD ON)  # parses the heavy headers once
target_include_directories(lcsdk_runtime PRIVATE csrc)
target_include_directories(lcsdk_runtime SYSTEM PRIVATE ${LCSDK_ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(lcsdk_runtime
  PUBLIC lcsdk::cpu
  PRIVATE lcsdk::runtime_dependencies $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# The installed package adds lcsdk::cuda only where a CUDA toolkit is found.
if(TARGET lcsdk_cuda)
  target_sources(lcsdk_runtime PRIVATE csrc/runtime/cuda_backend.cpp)
  set_source_files_properties(csrc/runtime/cuda_backend.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_link_libraries(lcsdk_runtime PUBLIC $<BUILD_INTERFACE:lcsdk::cuda>)
endif()
