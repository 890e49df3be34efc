#include "base/fail.h"
#include "kernels/cuda.h"

namespace zeroshard::cuda {
namespace {

[[noreturn]] void refuse(c10::Device device) {
  fail("this build of zeroshard cannot use ", device, ". Build it against a CUDA LibTorch.");
}

}  // namespace

bool built() { return false; }

std::string uuid(c10::Device device) { refuse(device); }

void fill(const RandomFill&, int64_t, int64_t, float*, c10::Device device) { refuse(device); }

void update(const UpdateRule&, const UpdateBuffers&, c10::Device device) { refuse(device); }

void row_log_sum_exp(const Logits& logits, float*) { refuse(logits.device); }

void logit_gradient(const Logits& logits, const LogitTerms&, void*) { refuse(logits.device); }

}  // namespace zeroshard::cuda
