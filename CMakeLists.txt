cmake_minimum_required(VERSION 3.24)
project(stretto VERSION 0.1.0 LANGUAGES CXX)

option(STRETTO_PYTHON "Build the Python extension module" ${SKBUILD})
option(STRETTO_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(STRETTO_WERROR "Treat compiler warnings as errors" OFF)
option(STRETTO_UNITY "Compile the library's sources in groups, which speeds up a full build" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
find_package(Threads REQUIRED)
if(STRETTO_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
endif()
include(cmake/DeviceHeaders.cmake)

function(stretto_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${STRETTO_WERROR}>:-Werror>)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(stretto STATIC ${sources})
add_library(stretto::stretto ALIAS stretto)
stretto_warnings(stretto)
target_compile_features(stretto PUBLIC cxx_std_20)
target_include_directories(
  stretto
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src ${PROJECT_SOURCE_DIR})
target_include_directories(stretto SYSTEM PRIVATE ${STRETTO_CUDA_INCLUDE})
target_link_libraries(stretto PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_precompile_headers(stretto PRIVATE <algorithm> <array> <cmath> <functional> <map> <memory> <mutex> <optional>
                          <span> <sstream> <string> <vector>)
stretto_embed_device_headers(src/cuda/jit/headers.cpp)
# A value must round the same wherever the CPU back end computes it.
set_source_files_properties(src/cpu/elementwise.cpp src/cpu/product.cpp
                            PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno" SKIP_PRECOMPILE_HEADERS ON)
if(STRETTO_UNITY)
  include(cmake/UnityGroups.cmake)
  stretto_compile_in_groups(stretto ${sources})
endif()

if(STRETTO_PYTHON)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT
    OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cpp)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  stretto_warnings(_native)
  target_include_directories(_native PRIVATE src python ${PROJECT_SOURCE_DIR})
  target_precompile_headers(_native PRIVATE <nanobind/nanobind.h> <algorithm> <functional> <memory> <optional> <span>
                            <sstream> <string> <vector>)
  target_link_libraries(_native PRIVATE stretto)
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS _native LIBRARY DESTINATION stretto COMPONENT python)
  stretto_install_licences(stretto/licences python)
endif()

if(STRETTO_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(stretto_tests ${test_sources})
  stretto_warnings(stretto_tests)
  target_include_directories(stretto_tests PRIVATE src ${PROJECT_SOURCE_DIR})
  target_precompile_headers(stretto_tests PRIVATE <gtest/gtest.h>)
  target_link_libraries(stretto_tests PRIVATE stretto GTest::gtest_main)
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/stretto)
write_basic_package_version_file(strettoConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS stretto EXPORT strettoTargets ARCHIVE COMPONENT cpp)
install(DIRECTORY include/stretto TYPE INCLUDE COMPONENT cpp)
install(EXPORT strettoTargets NAMESPACE stretto:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES cmake/strettoConfig.cmake ${PROJECT_BINARY_DIR}/strettoConfigVersion.cmake
        DESTINATION ${package_folder} COMPONENT cpp)
stretto_install_licences(${CMAKE_INSTALL_DOCDIR} cpp)
