# Compiles a target's sources in the groups that unity_groups.py finds. Each group instantiates templates only once.
function(stretto_compile_in_groups target)
  string(REPLACE "${PROJECT_SOURCE_DIR}/" "" sources "${ARGN}")
  execute_process(
    COMMAND ${Python_EXECUTABLE} cmake/unity_groups.py ${sources}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    OUTPUT_VARIABLE lines
    OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\n" ";" groups "${lines}")
  foreach(group IN LISTS groups)
    string(REPLACE "|" ";" members "${group}")
    list(GET members 0 first)
    string(MAKE_C_IDENTIFIER ${first} name)
    set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${name})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()
