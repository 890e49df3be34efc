#include "kernels/cuda.h"

namespace zeroshard::cuda {

const Library* zeroshard_cuda_library() { return nullptr; }

}  // namespace zeroshard::cuda
