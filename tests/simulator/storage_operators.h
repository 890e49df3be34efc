#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace zeroshard::simulator {

/// An uninitialized device tensor with the dtype, sizes and strides of `like`.
at::Tensor allocate_like(const at::Tensor& like, c10::Device device, const std::string& operation);

const at::Tensor& resize_on_device(const at::Tensor& self, at::IntArrayRef sizes,
                                   std::optional<at::MemoryFormat> format);

/// Registers the operators that allocate, resize and copy, for which no CPU kernel can stand in.
void register_storage_operators(torch::Library& library);

}  // namespace zeroshard::simulator
