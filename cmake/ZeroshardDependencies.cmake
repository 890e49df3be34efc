# Finds every dependency but LibTorch.

find_package(OpenMP REQUIRED COMPONENTS CXX)

if(NOT ZEROSHARD_HEADERS)
  find_path(ZEROSHARD_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
  find_package(Boost 1.86 CONFIG REQUIRED COMPONENTS json process)
  find_package(CLI11 2.7 CONFIG REQUIRED)
  find_package(indicators CONFIG REQUIRED)
  return()
endif()

# A wheel may need no library beside PyTorch's, so pip's build gives a folder that has all the
# dependencies as headers. Boost 1.85 is the last release whose Process is only headers. The folder
# is searched first, because the user's Python environment may have another Boost.
include_directories(BEFORE SYSTEM "${ZEROSHARD_HEADERS}")
set(ZEROSHARD_XXHASH_INCLUDE_DIR "${ZEROSHARD_HEADERS}")
add_library(zeroshard_headers INTERFACE)
target_compile_definitions(zeroshard_headers INTERFACE BOOST_PROCESS_USE_STD_FS)
foreach(name Boost::process CLI11::CLI11 indicators::indicators)
  add_library(${name} ALIAS zeroshard_headers)
endforeach()

file(CONFIGURE OUTPUT boost_json.cpp CONTENT "#include <boost/json/src.hpp>\n")
add_library(zeroshard_boost_json STATIC "${PROJECT_BINARY_DIR}/boost_json.cpp")
zeroshard_target(zeroshard_boost_json)
target_link_libraries(zeroshard_boost_json PUBLIC zeroshard_headers)
add_library(Boost::json ALIAS zeroshard_boost_json)
