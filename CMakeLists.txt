cmake_minimum_required(VERSION 3.25)
project(zeroshard VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "ZeRO for LibTorch")

option(ZEROSHARD_TESTS "Build the tests, benchmarks and examples" ${PROJECT_IS_TOP_LEVEL})
option(ZEROSHARD_WERROR "Treat warnings as errors" OFF)

include(GNUInstallDirs)
include(cmake/ZeroshardTorch.cmake)
include(cmake/ZeroshardTargets.cmake)
find_package(Boost 1.86 CONFIG REQUIRED COMPONENTS json process)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_path(ZEROSHARD_XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

add_subdirectory(src)
add_subdirectory(models)
add_subdirectory(tools)
include(cmake/ZeroshardInstall.cmake)
if(ZEROSHARD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
