cmake_minimum_required(VERSION 3.22)
project(exercise LANGUAGES CXX)

set(LCSDK_CUDA OFF CACHE STRING "")
set(LCSDK_RUNTIME OFF CACHE STRING "")
add_subdirectory(../.. lcsdk)
add_executable(exercise exercise.cpp)
target_include_directories(exercise PRIVATE ../../csrc)
target_link_libraries(exercise PRIVATE lcsdk::cpu)
