# The runtime's sources under AddressSanitizer, with the installed CPU kernels and the emulated GPU.
cmake_minimum_required(VERSION 3.22)
project(runtime_driver LANGUAGES CXX)
find_package(lcsdk 0.1 REQUIRED COMPONENTS runtime)
find_package(nlohmann_json REQUIRED)
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_cxx_api.h
          PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)

set(csrc ${PROJECT_SOURCE_DIR}/../../../csrc)
file(GLOB sources ${csrc}/runtime/*.cpp ${csrc}/executor/*.cpp ${csrc}/cuda/*.cpp)
add_executable(driver driver.cpp ${sources}
  ${EMULATOR_DIRECTORY}/decide.o ${EMULATOR_DIRECTORY}/preprocess.o)
set_target_properties(driver PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(driver BEFORE PRIVATE ../../gpu/emulator ${csrc})
target_include_directories(driver SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_compile_definitions(driver PRIVATE _GLIBCXX_ASSERTIONS)
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
target_compile_options(driver PRIVATE ${sanitizers})
# --wrap intercepts operator new in the statically linked code, and not in ONNX Runtime, provided
# that the program exports no template instances for ONNX Runtime to call.
file(WRITE ${PROJECT_BINARY_DIR}/exports.map "{ local: *; };")
target_link_options(driver PRIVATE ${sanitizers}
  LINKER:--wrap=_Znwm,--wrap=_Znam,--version-script=${PROJECT_BINARY_DIR}/exports.map)
target_link_libraries(driver PRIVATE
  lcsdk::cpu lcsdk::runtime_dependencies nlohmann_json::nlohmann_json
  ${EMULATOR_DIRECTORY}/libcuda.so.1 ${CMAKE_DL_LIBS})
