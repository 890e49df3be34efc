// As much of sparse COO tensors as the gradient of a sparse embedding needs.

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

namespace zeroshard::simulator {
namespace {

void run_cpu_kernel_of_sparse(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

at::Tensor sparse_to_dense(const at::Tensor& self, std::optional<at::ScalarType> /*dtype*/,
                           std::optional<bool> /*masked_gradient*/) {
  c10::List<std::optional<at::Tensor>> indices;
  for (const at::Tensor& row : self._indices().unbind()) indices.push_back(row);
  return at::zeros(self.sizes(), self._values().options())
      .index_put_(indices, self._values(), /*accumulate=*/true);
}

at::Tensor add_sparse(const at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha) {
  if (!self.is_sparse()) return self.add(other.to_dense(), alpha);
  TORCH_CHECK(other.is_sparse(), "add(sparse, dense) is not supported. Use add(dense, sparse).");
  return at::_sparse_coo_tensor_unsafe(at::cat({self._indices(), other._indices()}, 1),
                                       at::cat({self._values(), other._values().mul(alpha)}),
                                       self.sizes(), self.options());
}

at::Tensor& add_sparse_in_place(at::Tensor& self, const at::Tensor& other,
                                const at::Scalar& alpha) {
  self.copy_(add_sparse(self, other, alpha));
  return self;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, SparseCUDA, library) {
  // The CPU's kernels for these touch the indices and the values only through other operators.
  for (const char* name :
       {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "_coalesced_",
        "_indices", "_nnz", "_values", "clone", "copy_", "copy_sparse_to_sparse_", "dense_dim",
        "empty.memory_format", "is_coalesced", "sparse_dim"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_cpu_kernel_of_sparse>());
  }
  library.impl("_to_dense", &sparse_to_dense);
  library.impl("add.Tensor", &add_sparse);
  library.impl("add_.Tensor", &add_sparse_in_place);
}

}  // namespace zeroshard::simulator
