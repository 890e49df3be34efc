find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# One program, because each would parse and link LibTorch again.
file(GLOB sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
add_executable(zeroshard_tests ${sources})
zeroshard_target(zeroshard_tests)
zeroshard_precompile(zeroshard_tests torch/nn.h torch/optim.h torch/serialize.h gmock/gmock.h boost/json.hpp)
# It declares functions of the C library in its own way.
set_source_files_properties(support/faults.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(zeroshard_tests PRIVATE -O0)
target_include_directories(zeroshard_tests PRIVATE .)
target_link_libraries(zeroshard_tests PRIVATE zeroshard_objects zeroshard_models_objects GTest::gmock
                                              Boost::process ${CMAKE_DL_LIBS})
add_dependencies(zeroshard_tests zeroshard_cli)

# The tests find their files beside themselves, so that they also run from a GPU bundle.
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/fixtures" "${PROJECT_BINARY_DIR}/fixtures" SYMBOLIC)

gtest_discover_tests(zeroshard_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 PROPERTIES TIMEOUT 900)

function(add_program name source)
  add_executable(${name} "${PROJECT_SOURCE_DIR}/${source}")
  zeroshard_target(${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

add_program(zeroshard_interop tests/interop/driver.cpp zeroshard_objects zeroshard_models_objects)
add_program(zeroshard_bench tools/bench/bench.cpp zeroshard::models Boost::json)
add_program(zeroshard_caption examples/caption.cpp zeroshard::models)
add_test(NAME Example.CaptionsHeldOutImages COMMAND zeroshard_cli launch -n 2 $<TARGET_FILE:zeroshard_caption>)
set_tests_properties(Example.CaptionsHeldOutImages PROPERTIES TIMEOUT 600)
