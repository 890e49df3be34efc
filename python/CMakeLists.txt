find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

function(ask_python variable expression)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import os, sys, torch; print(${expression})"
                  OUTPUT_VARIABLE answer OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

ask_python(answers "os.path.realpath(torch.__path__[0]), sys.base_prefix, torch.__version__, torch.version.cuda, torch.version.git_version, sep=';'")
list(POP_FRONT answers torch_folder python_prefix torch_version torch_cuda torch_commit)
find_library(ZEROSHARD_TORCH_PYTHON torch_python REQUIRED NO_DEFAULT_PATH
             HINTS "${torch_folder}/lib" "${python_prefix}/lib")
# The extension must use PyTorch's own pybind11, which conda keeps outside the package.
find_path(ZEROSHARD_PYBIND11_INCLUDE_DIR pybind11/pybind11.h REQUIRED NO_DEFAULT_PATH
          HINTS "${torch_folder}/include" "${torch_folder}/../pybind11/include" "${python_prefix}/include")

# The build folder gets a package that can be imported as it is.
set(package "${CMAKE_CURRENT_BINARY_DIR}/zeroshard")
file(CONFIGURE OUTPUT "${package}/_build.py" CONTENT [[
VERSION = "@PROJECT_VERSION@"
TORCH = ("@torch_version@", "@torch_cuda@", "@torch_commit@")
]] @ONLY)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/zeroshard" zeroshard/*)
list(REMOVE_ITEM modules __pycache__)
foreach(module IN LISTS modules)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/zeroshard/${module}" "${package}/${module}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${PROJECT_BINARY_DIR}/bin" "${package}/bin" SYMBOLIC)
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/tools/tokens.py" "${PROJECT_BINARY_DIR}/bin/zeroshard-tokens" SYMBOLIC)

file(GLOB sources CONFIGURE_DEPENDS extension/*.cpp)
Python_add_library(zeroshard_python MODULE WITH_SOABI ${sources})
zeroshard_target(zeroshard_python)
set_target_properties(zeroshard_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY "${package}")
target_include_directories(zeroshard_python SYSTEM PRIVATE "${ZEROSHARD_PYBIND11_INCLUDE_DIR}")
target_compile_options(zeroshard_python PRIVATE -O1)
target_link_libraries(zeroshard_python PRIVATE zeroshard zeroshard_base "${ZEROSHARD_TORCH_PYTHON}")

if(NOT SKBUILD)
  set_target_properties(zeroshard_python PROPERTIES EXCLUDE_FROM_ALL ON)
  return()
endif()
# A wheel cannot hold links, so the libraries have no versions in their names. LibTorch is looked for
# where it was at the build, and then in the package beside this one.
set_target_properties(zeroshard_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
foreach(target zeroshard zeroshard_models zeroshard_cli)
  set_property(TARGET ${target} PROPERTY VERSION)
  set_property(TARGET ${target} PROPERTY SOVERSION)
  get_target_property(library torch LOCATION)
  cmake_path(GET library PARENT_PATH folder)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib;${folder};$ORIGIN/../../torch/lib")
endforeach()
# conda's PyTorch brings its own C++ library, which may be newer than the one that the linker sees.
target_link_options(zeroshard_cli PRIVATE LINKER:--allow-shlib-undefined)
install(TARGETS zeroshard_python LIBRARY DESTINATION zeroshard)
install(TARGETS zeroshard zeroshard_models zeroshard_cli LIBRARY DESTINATION zeroshard/lib
                                                         RUNTIME DESTINATION zeroshard/bin)
install(PROGRAMS "${PROJECT_SOURCE_DIR}/tools/tokens.py" DESTINATION "${SKBUILD_SCRIPTS_DIR}" RENAME zeroshard-tokens)
install(FILES "${package}/_build.py" DESTINATION zeroshard)
