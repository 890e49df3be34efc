# The library's CUDA sources are compiled as they are, against stand-ins for the toolkit's headers.
set(stand_ins "${CMAKE_CURRENT_BINARY_DIR}/stand_ins")
foreach(header c10/cuda/CUDAException.h c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h cub/block/block_reduce.cuh
               cub/warp/warp_reduce.cuh)
  file(CONFIGURE OUTPUT "${stand_ins}/${header}" CONTENT "#include \"simulator/cuda_toolkit.h\"\n")
endforeach()
file(CONFIGURE OUTPUT "${stand_ins}/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp" CONTENT
     "#include \"simulator/nccl.h\"\nnamespace c10d { using ProcessGroupNCCL = zeroshard::simulator::Nccl; }\n")

# No macro can remove `kernel<<<grid>>>(arguments)`, so each launch is rewritten as a call.
file(GLOB kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/kernels/*.cu")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernels})
foreach(kernel IN LISTS kernels)
  file(READ "${kernel}" code)
  string(REGEX REPLACE "(([a-z_0-9]+)(<[^<>]*>)?[ \n]*)<<<([^<>]*)>>>\\("
         "simulator::launch({\"\\2\", \\4}, [](auto... given) { \\1(given...); }, " code "${code}")
  cmake_path(GET kernel FILENAME name)
  file(CONFIGURE OUTPUT "${name}.cpp" CONTENT "#line 1 \"@kernel@\"\n@code@" @ONLY)
  list(APPEND host_kernels "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
endforeach()
# ThreadSanitizer's instrumentation reports each load and store to kernel_launch.cpp.
set_source_files_properties(${host_kernels} PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_OPTIONS "-ffp-contract=off;-fsanitize=thread;--param=tsan-instrument-func-entry-exit=0;-Wno-narrowing")

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/preload\\.cpp$")
add_library(zeroshard_simulator SHARED ${sources} ${host_kernels} "${PROJECT_SOURCE_DIR}/src/kernels/cuda_library.cpp")
zeroshard_target(zeroshard_simulator)
set_target_properties(zeroshard_simulator PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(zeroshard_simulator PRIVATE .. "${stand_ins}")
target_compile_options(zeroshard_simulator PRIVATE -fvect-cost-model=dynamic)
target_link_libraries(zeroshard_simulator PRIVATE zeroshard_store OpenMP::OpenMP_CXX)
target_link_options(zeroshard_simulator PRIVATE "LINKER:--no-undefined")

add_library(zeroshard_preload MODULE preload.cpp)
zeroshard_target(zeroshard_preload)
target_link_libraries(zeroshard_preload PRIVATE ${CMAKE_DL_LIBS})
target_link_options(zeroshard_preload PRIVATE -nostdlib++ -static-libgcc)
add_dependencies(zeroshard_preload zeroshard_simulator)

# `tools/dev simulate` puts this folder on the library path, so it must hold nothing else.
set_target_properties(zeroshard_simulator zeroshard_preload PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/simulator")
