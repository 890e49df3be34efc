# This is a standalone project. It uses an installed zeroshard, unless -DZEROSHARD_GIT=URL tells it
# to fetch and build zeroshard from that repository.
cmake_minimum_required(VERSION 3.25)
project(quickstart LANGUAGES C CXX)

if(ZEROSHARD_GIT)
  include(FetchContent)
  FetchContent_Declare(zeroshard GIT_REPOSITORY "${ZEROSHARD_GIT}" GIT_TAG HEAD OVERRIDE_FIND_PACKAGE)
endif()
find_package(zeroshard REQUIRED)

add_executable(quickstart main.cpp)
target_link_libraries(quickstart PRIVATE zeroshard::zeroshard)

enable_testing()
add_test(NAME quickstart COMMAND zeroshard::cli launch -n 2 $<TARGET_FILE:quickstart>)
