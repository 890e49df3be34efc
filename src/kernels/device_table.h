#pragma once

#include <vector>

#include <ATen/ops/from_blob.h>

#include "base/ranges.h"
#include "device/upload.h"
#include "kernels/table.h"

namespace zeroshard {

/// Copies a table to a GPU without making the host wait, and owns that copy. It may be destroyed as
/// soon as the kernel has been launched on the same stream. No item may be empty.
template <typename Item>
class DeviceTable : public Table<Item> {
 public:
  DeviceTable(const std::vector<Item>& items, at::Device device) {
    using Row = typename Table<Item>::Row;
    std::vector<Row> on_host;
    on_host.reserve(items.size());
    for (const Item& item : items) {
      on_host.push_back({this->tiles, item});
      this->tiles += ceil_div(item.count, kTableTile);
    }
    this->row_count = std::ssize(on_host);
    const auto bytes = static_cast<int64_t>(on_host.size() * sizeof(Row));
    memory_ = upload(at::from_blob(on_host.data(), {bytes}, at::kChar), device);
    this->rows = static_cast<const Row*>(memory_.const_data_ptr());
  }

 private:
  at::Tensor memory_;
};

}  // namespace zeroshard
