find_package(GTest CONFIG REQUIRED)
find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
include(GoogleTest)

# The test programs hold the library's objects. The CUDA entry point alone stays in a shared library,
# so that the simulator can replace it.
add_library(zeroshard_cuda_entry SHARED)
zeroshard_target(zeroshard_cuda_entry)
target_link_libraries(zeroshard_cuda_entry PRIVATE zeroshard_cuda_objects)

# The tests of src/FOLDER/NAME.cpp are in FOLDER/NAME_test.cpp. They all form one program, because
# each further program would parse and link LibTorch again.
file(GLOB sources CONFIGURE_DEPENDS */*_test.cpp support/*.cpp)
add_executable(zeroshard_tests ${sources})
zeroshard_target(zeroshard_tests)
zeroshard_precompile(zeroshard_tests torch/nn.h torch/optim.h torch/serialize.h gmock/gmock.h boost/json.hpp)
zeroshard_unite_folders(zeroshard_tests SOURCES ${sources}
                        UNITS "base|kernels|comm|formats|config" "device|parameter|dispatch|model|optim"
                              "checkpoint|engine" "parallel|adapters|models|cli" "gpu|support")
# faults.cpp redefines functions of the C library, so it must not see their usual declarations.
set_source_files_properties(support/faults.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_options(zeroshard_tests PRIVATE -O0)
target_include_directories(zeroshard_tests PRIVATE .)
target_link_libraries(zeroshard_tests PRIVATE zeroshard_objects zeroshard_models_objects GTest::gmock
                                              zeroshard_cuda_entry Boost::process ${CMAKE_DL_LIBS})
add_dependencies(zeroshard_tests zeroshard_cli)

# The tests find their files beside themselves, so that they also run from a GPU bundle.
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/fixtures" "${PROJECT_BINARY_DIR}/fixtures" SYMBOLIC)

gtest_discover_tests(zeroshard_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 PROPERTIES TIMEOUT 900)

# The simulator adds a CUDA device to a LibTorch that has none. It defines the hooks of GCC's
# ThreadSanitizer, and so cannot be built beside a real sanitizer.
if(NOT ZEROSHARD_CUDA AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU"
   AND NOT "${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_RELEASE}" MATCHES "-fsanitize")
  add_subdirectory(simulator)
endif()

function(add_program name source)
  add_executable(${name} "${PROJECT_SOURCE_DIR}/${source}")
  zeroshard_target(${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

add_program(zeroshard_interop tests/interop/driver.cpp zeroshard_objects zeroshard_models_objects zeroshard_cuda_entry)
add_program(zeroshard_bench tools/bench/bench.cpp zeroshard::models Boost::json)
add_program(zeroshard_kernel_bench tools/bench/kernels.cpp zeroshard_objects zeroshard_llama_kernels zeroshard_cuda_entry)
add_dependencies(zeroshard_bench zeroshard_kernel_bench)
set_target_properties(zeroshard_interop zeroshard_bench zeroshard_kernel_bench PROPERTIES EXCLUDE_FROM_ALL ON)
add_program(zeroshard_caption examples/caption.cpp zeroshard::models)
target_compile_options(zeroshard_interop PRIVATE -O0)
target_compile_options(zeroshard_caption PRIVATE -O0)
add_test(NAME Example.CaptionsHeldOutImages COMMAND zeroshard_cli launch -n 2 $<TARGET_FILE:zeroshard_caption>)
set_tests_properties(Example.CaptionsHeldOutImages PROPERTIES TIMEOUT 600)

add_program(zeroshard_experts examples/experts.cpp zeroshard)
target_compile_options(zeroshard_experts PRIVATE -O0)
add_test(NAME Example.TrainsDividedExperts COMMAND zeroshard_cli launch -n 2 $<TARGET_FILE:zeroshard_experts>)
set_tests_properties(Example.TrainsDividedExperts PROPERTIES TIMEOUT 600)
add_test(NAME Resume.EveryCaseOfTheMatrixForAFewSteps CONFIGURATIONS Full
         COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/tools/resume_matrix.py" $<TARGET_FILE:zeroshard_cli>
                 --data "${PROJECT_SOURCE_DIR}/LICENSE" --steps 6 --save-at 3 --seq-len 16)
set_tests_properties(Resume.EveryCaseOfTheMatrixForAFewSteps PROPERTIES TIMEOUT 900)

add_test(NAME Lint.FindsFaultsInTheLayers COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/devtool/layers_test.py")
add_test(NAME Backend.FindsItsToolsOrGivesAdvice COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/devtool/backend_test.py")

# The manual's code must compile.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
add_custom_command(OUTPUT manual.cpp DEPENDS manual/extract.py ${pages}
                   COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/manual/extract.py" manual.cpp ${pages})
add_library(zeroshard_manual OBJECT manual.cpp)
target_include_directories(zeroshard_manual PRIVATE manual)
target_compile_options(zeroshard_manual PRIVATE -O0)
target_link_libraries(zeroshard_manual PRIVATE zeroshard::models)
set_target_properties(zeroshard_manual PROPERTIES CXX_SCAN_FOR_MODULES OFF)
