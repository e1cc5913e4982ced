cmake_minimum_required(VERSION 3.22)
project(classify LANGUAGES CXX)
find_package(lcsdk 0.1 REQUIRED)

add_executable(classify classify.cpp)
target_link_libraries(classify PRIVATE lcsdk::cpu)

if(TARGET lcsdk::cuda)
  foreach(name classify_cuda classify_executor)
    add_executable(${name} ${name}.cpp)
    target_link_libraries(${name} PRIVATE lcsdk::cuda)
  endforeach()
endif()
