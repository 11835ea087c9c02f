# Finds NVIDIA's headers in their pip packages, and embeds those that kernels need in the library.

set(STRETTO_HEADER_PACKAGES "" CACHE PATH "A folder to search for those packages before Python's own")

# Sets `variable` to the path of the first file of a pip package that matches `pattern`.
function(stretto_find_in_package variable package pattern)
  execute_process(
    COMMAND
      ${Python_EXECUTABLE} -c
      "import sys, importlib.metadata as m; sys.path[:0] = sys.argv[1:]; print(next(f.locate() for f in m.files('${package}') if f.match('${pattern}')))"
      ${STRETTO_HEADER_PACKAGES}
    OUTPUT_VARIABLE path
    OUTPUT_STRIP_TRAILING_WHITESPACE
    RESULT_VARIABLE failed
    ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} lacks ${package}. Install the build requirements of pyproject.toml, "
                        "or pass -DPython_EXECUTABLE for a Python that has them.")
  endif()
  set(${variable} ${path} PARENT_SCOPE)
endfunction()

stretto_find_in_package(cuda_h nvidia-cuda-runtime "include/cuda.h")
stretto_find_in_package(cccl_target nvidia-cuda-cccl "cccl/nv/target")
stretto_find_in_package(cute_config nvidia-cutlass "include/cute/config.hpp")
get_filename_component(STRETTO_CUDA_INCLUDE ${cuda_h}/.. ABSOLUTE)
get_filename_component(STRETTO_CCCL_INCLUDE ${cccl_target}/../.. ABSOLUTE)
get_filename_component(STRETTO_CUTLASS_INCLUDE ${cute_config}/../.. ABSOLUTE)

function(stretto_embed_device_headers source)
  set(bundle ${PROJECT_BINARY_DIR}/device_headers.bin)
  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/kernels/*)
  add_custom_command(
    OUTPUT ${bundle}
    COMMAND
      ${Python_EXECUTABLE} cmake/bundle_headers.py --output ${bundle} --entries ${kernels} --roots . include
      ${STRETTO_CUTLASS_INCLUDE} ${STRETTO_CCCL_INCLUDE} ${STRETTO_CUDA_INCLUDE}
    DEPENDS cmake/bundle_headers.py include/stretto/kinds.hpp ${kernels} ${cuda_h} ${cccl_target} ${cute_config}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    VERBATIM)
  set_source_files_properties(${source} PROPERTIES OBJECT_DEPENDS ${bundle}
                                                   COMPILE_DEFINITIONS STRETTO_HEADER_BUNDLE="${bundle}")
endfunction()

function(stretto_install_licences destination component)
  foreach(package nvidia-cuda-runtime nvidia-cuda-cccl nvidia-cutlass)
    stretto_find_in_package(licence ${package} "*.dist-info/**/L[Ii][Cc]*.txt")
    install(FILES ${licence} DESTINATION ${destination} RENAME ${package}.txt COMPONENT ${component})
  endforeach()
endfunction()
