# The settings that all of this project's targets share.

function(zeroshard_target target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  set_target_properties(${target} PROPERTIES
    CXX_EXTENSIONS OFF
    CXX_SCAN_FOR_MODULES OFF
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    CUDA_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin"
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
    INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}"
    INSTALL_RPATH_USE_LINK_PATH ON)
  set(warnings -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${ZEROSHARD_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
endfunction()

# Parsing LibTorch's headers is most of the time that a source file takes to compile.
function(zeroshard_precompile target)
  list(TRANSFORM ARGN REPLACE "(.+)" "$<$<COMPILE_LANGUAGE:CXX>:<\\1$<ANGLE-R>>")
  target_precompile_headers(${target} PRIVATE ${ARGN})
endfunction()

# Every 0.x release keeps the source interface, but a program must be compiled again for each.
function(zeroshard_shared_library target)
  add_library(${target} SHARED)
  zeroshard_target(${target})
  set_target_properties(${target} PROPERTIES VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  target_link_options(${target} PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/hidden_symbols.map")
endfunction()

# For a target whose sources are few enough for one unity unit. That parses the headers once, and a
# precompiled header would only add the time for writing it.
function(zeroshard_unite_or_precompile target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
  if(NOT CMAKE_UNITY_BUILD)
    zeroshard_precompile(${target} ${ARGN})
  endif()
endfunction()

# Even with a precompiled header, each unit instantiates LibTorch's templates again. So under
# CMAKE_UNITY_BUILD the SOURCES in each of the UNITS, which are folders as in "a|b", are compiled
# together, and their names in anonymous namespaces must differ. Any other source is compiled alone.
function(zeroshard_unite_folders target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;UNITS")
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(folders IN LISTS arg_UNITS)
    set(members ${arg_SOURCES})
    list(FILTER members INCLUDE REGEX "/(${folders})/[^/]+$")
    string(REPLACE "|" "_" unit "${folders}")
    set_source_files_properties(${members} PROPERTIES UNITY_GROUP ${unit})
  endforeach()
endfunction()
