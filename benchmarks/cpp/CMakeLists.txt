cmake_minimum_required(VERSION 3.22)
project(timing LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Release)
set(LCSDK_CUDA OFF CACHE STRING "")
add_subdirectory(../.. lcsdk)
add_executable(timing timing.cpp)
target_link_libraries(timing PRIVATE lcsdk::cpu)
