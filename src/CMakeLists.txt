# Plumbing with no global state, which the models and tools link as well.
add_library(zeroshard_base STATIC base/file.cpp base/folder_lock.cpp base/json.cpp base/ranges.cpp base/split.cpp
                                  formats/model_files.cpp)
zeroshard_target(zeroshard_base)
target_include_directories(zeroshard_base PUBLIC . "${PROJECT_SOURCE_DIR}/include")
target_include_directories(zeroshard_base SYSTEM PUBLIC "${ZEROSHARD_XXHASH_INCLUDE_DIR}")
target_compile_definitions(zeroshard_base PUBLIC XXH_INLINE_ALL)
target_link_libraries(zeroshard_base PUBLIC Boost::json)

# The job's store, which `zeroshard launch` serves as well.
add_library(zeroshard_store STATIC comm/environment.cpp comm/store.cpp)
zeroshard_target(zeroshard_store)
target_link_libraries(zeroshard_store PUBLIC zeroshard_base torch)

# What a config means for training, which `zeroshard plan` works out as well.
add_library(zeroshard_plan STATIC config/plan.cpp)
zeroshard_target(zeroshard_plan)
target_link_libraries(zeroshard_plan PUBLIC zeroshard_base torch)

# An object library, so that the tests can reach what the shared library hides.
file(GLOB sources CONFIGURE_DEPENDS
     comm/*.cpp config/*.cpp device/*.cpp formats/*.cpp parameter/*.cpp dispatch/*.cpp model/*.cpp optim/*.cpp parallel/*.cpp
     engine/*.cpp checkpoint/*.cpp adapters/*.cpp binding/*.cpp)
list(FILTER sources EXCLUDE REGEX "(comm/environment|comm/store|config/plan|formats/model_files)\\.cpp$")
add_library(zeroshard_objects OBJECT ${sources} kernels/convert.cpp kernels/fill.cpp
                                     kernels/logits.cpp)
zeroshard_target(zeroshard_objects)
zeroshard_precompile(zeroshard_objects ATen/ATen.h torch/nn/module.h boost/json.hpp)
target_link_libraries(zeroshard_objects
                      PUBLIC zeroshard_store zeroshard_plan zeroshard_torch_private OpenMP::OpenMP_CXX rt)

zeroshard_unite_folders(zeroshard_objects SOURCES ${sources}
                        UNITS "comm|config|device" "formats|checkpoint" "parameter|dispatch|model|binding"
                              "optim|parallel|engine|adapters")

# Random fills give the same bits everywhere only if no compiler fuses a multiply with an add. GCC
# vectorizes a loop with a comparison of floats only if it may assume that the comparison does not trap.
function(add_kernel source)
  target_sources(zeroshard_objects PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-math-errno;${ARGN}")
endfunction()
add_kernel(kernels/crc32.cpp)
add_kernel(kernels/squares.cpp)
# GCC would turn NF4's fifteen comparisons into branches, which take ten times as long.
add_kernel(kernels/encoding.cpp -fno-trapping-math $<$<CXX_COMPILER_ID:GNU>:-fno-thread-jumps>)
add_kernel(kernels/update.cpp -fno-trapping-math)
add_kernel(kernels/fill_portable.cpp)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_kernel(kernels/checksum_avx2.cpp -mavx2)
  add_kernel(kernels/fill_avx2.cpp -mavx2)
  add_kernel(kernels/fill_avx512.cpp -mavx512f)
endif()

# The kernels that only the built-in models use.
add_library(zeroshard_llama_kernels STATIC kernels/llama.cpp)
zeroshard_target(zeroshard_llama_kernels)
target_compile_options(zeroshard_llama_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math)
target_link_libraries(zeroshard_llama_kernels PUBLIC zeroshard_base torch OpenMP::OpenMP_CXX)

# What kernels/cuda.h declares.
add_library(zeroshard_cuda_objects OBJECT)
zeroshard_target(zeroshard_cuda_objects)
target_link_libraries(zeroshard_cuda_objects PUBLIC zeroshard_base torch zeroshard_torch_private)
set_target_properties(zeroshard_cuda_objects PROPERTIES UNITY_BUILD OFF)
if(ZEROSHARD_CUDA)
  file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cu)
  target_sources(zeroshard_cuda_objects PRIVATE ${kernels} kernels/cuda_library.cpp)
  target_compile_features(zeroshard_cuda_objects PRIVATE cuda_std_20)
  set_source_files_properties(kernels/cuda.cu kernels/encoding.cu kernels/tables.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
else()
  target_sources(zeroshard_cuda_objects PRIVATE kernels/no_cuda.cpp)
endif()

# One shared library: a second copy could not register its fallback with the dispatcher.
zeroshard_shared_library(zeroshard)
add_library(zeroshard::zeroshard ALIAS zeroshard)
target_include_directories(zeroshard PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>"
                                            "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(zeroshard PUBLIC torch PRIVATE zeroshard_objects zeroshard_cuda_objects)
