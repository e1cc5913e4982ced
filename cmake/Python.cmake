# The extension module. setup.py supplies the interpreter, pybind11 and the output directory.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_native NO_EXTRAS
  csrc/python/decide.cpp
  csrc/python/encoder.cpp
  csrc/python/layers.cpp
  csrc/python/frames.cpp
  csrc/python/module.cpp
  csrc/python/preprocess.cpp)
target_include_directories(_native PRIVATE csrc)
target_link_libraries(_native PRIVATE lcsdk::cpu)
# Compiles pybind11 once, not once per source file.
set_target_properties(_native PROPERTIES UNITY_BUILD ON)
