cmake_minimum_required(VERSION 3.24)
project(stretto_example LANGUAGES CXX)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(stretto REQUIRED)
add_executable(residual_norm residual_norm.cpp)
target_link_libraries(residual_norm PRIVATE stretto::stretto)

# Stretto itself needs no CUDA toolkit. The example uses one, if there is one, for its memory and stream.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(residual_norm PRIVATE WITH_CUDA)
  target_link_libraries(residual_norm PRIVATE CUDA::cudart_static)
endif()
