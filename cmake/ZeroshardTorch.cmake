# Finds LibTorch and defines zeroshard_torch_private: what its c10d headers need beyond `torch`.

find_package(Torch REQUIRED)
if(Torch_VERSION VERSION_LESS 2.10)
  message(FATAL_ERROR "zeroshard needs LibTorch 2.10 or later, but ${Torch_DIR} is "
                      "${Torch_VERSION}. Point CMAKE_PREFIX_PATH at a newer one.")
endif()
get_target_property(torch_definitions torch_cpu INTERFACE_COMPILE_DEFINITIONS)
if(NOT "USE_C10D_GLOO" IN_LIST torch_definitions)
  message(FATAL_ERROR "The LibTorch in ${Torch_DIR} was built without c10d and Gloo. "
                      "Use a Linux build from pytorch.org, PyPI or conda-forge.")
endif()

# With no MKL installed, LibTorch lists folders such as /lib/intel64, which would enter the RPATH.
if(TARGET caffe2::mkl AND NOT MKL_ROOT)
  set_property(TARGET caffe2::mkl PROPERTY INTERFACE_LINK_DIRECTORIES)
endif()

add_library(zeroshard_torch_private INTERFACE)

# ProcessGroupGloo.hpp includes five of Gloo's headers, which LibTorch packages leave out. It needs
# only a few names from them, and no code here touches those types.
set(gloo_stand_ins "${PROJECT_BINARY_DIR}/gloo_stand_ins")
foreach(header algorithm common/error context rendezvous/store transport/device)
  configure_file("${CMAKE_CURRENT_LIST_DIR}/gloo_declarations.h"
                 "${gloo_stand_ins}/gloo/${header}.h" COPYONLY)
endforeach()
target_include_directories(zeroshard_torch_private SYSTEM INTERFACE "${gloo_stand_ins}")

set(ZEROSHARD_CUDA OFF)
if(TARGET torch_cuda)
  set(ZEROSHARD_CUDA ON)
  # ProcessGroupNCCL's options embed NCCL's, so the header must be that of LibTorch's own NCCL. A
  # wheel keeps it in a package beside `torch`.
  find_path(ZEROSHARD_NCCL_INCLUDE_DIR nccl.h REQUIRED NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH
            HINTS "${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include" "${TORCH_INSTALL_PREFIX}/include"
                  ${CUDAToolkit_INCLUDE_DIRS})
  target_include_directories(zeroshard_torch_private SYSTEM INTERFACE "${ZEROSHARD_NCCL_INCLUDE_DIR}")
endif()
