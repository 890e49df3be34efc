#include "formats/operations.h"

#include <numeric>

#include <ATen/ATen.h>

#include "base/fail.h"

namespace zeroshard {
namespace {

// The most elements that an operation holds beside its output.
constexpr int64_t kWindow = int64_t{1} << 22;

void require_that(bool condition, const char* otherwise) {
  if (!condition) throw std::invalid_argument(otherwise);
}

Shape sizes_in(const json::value& list) {
  const auto sizes = json::value_to<Shape>(list);
  checked_bytes(sizes, at::kByte, "a conversion");
  return sizes;
}

at::Tensor read_range(const Elements& values, Range range, const at::TensorOptions& options) {
  at::Tensor out = at::empty({range.size()}, options);
  values.read(out, range.begin);
  return out;
}

/// Arithmetic is done in fp32 at least, and its result is rounded once.
at::TensorOptions precise(const at::Tensor& out) {
  return out.options().dtype(at::promote_types(out.scalar_type(), at::kFloat));
}

/// Fills `out` with the elements of `source` that lie at `offset` with these strides.
void read_strided(const Elements& source, int64_t offset, const Shape& strides,
                  const at::Tensor& out) {
  if (source.memory) {
    const at::Tensor all = source.memory();
    out.copy_(all.as_strided(out.sizes(), strides, all.storage_offset() + offset));
    return;
  }
  int64_t span = 1;
  int64_t widest = 0;
  const auto reach = [&](int64_t dim) { return (out.size(dim) - 1) * strides[dim]; };
  for (int64_t dim = 0; dim < out.dim(); ++dim) {
    span += reach(dim);
    if (reach(dim) > reach(widest)) widest = dim;
  }
  if (span <= kWindow) {
    const at::Tensor window = read_range(source, {offset, offset + span}, out.options());
    out.copy_(window.as_strided(out.sizes(), strides));
    return;
  }
  const int64_t half = out.size(widest) / 2;
  read_strided(source, offset, strides, out.slice(widest, 0, half));
  read_strided(source, offset + half * strides[widest], strides, out.slice(widest, half));
}

Elements view_values(const json::object& operation, const Elements& source) {
  const auto offset = operation.at("offset").to_number<int64_t>();
  const Shape sizes = sizes_in(operation.at("sizes"));
  const auto strides = json::value_to<Shape>(operation.at("strides"));
  const int64_t numel = element_count(sizes);
  require_that(strides.size() == sizes.size() && offset >= 0, "a view is malformed");
  if (numel == 0) return {0, [](const at::Tensor&, int64_t) {}};
  const Shape usual = row_major_strides(sizes);
  auto last = static_cast<double>(offset);
  bool is_contiguous = true;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    require_that(strides[dim] >= 0, "a view is malformed");
    last += static_cast<double>(sizes[dim] - 1) * static_cast<double>(strides[dim]);
    is_contiguous = is_contiguous && (sizes[dim] == 1 || strides[dim] == usual[dim]);
  }
  require_that(last < static_cast<double>(source.numel), "a view reaches past its tensor");
  if (is_contiguous && source.memory)
    return Elements::in(numel, [=] { return source.memory().narrow(0, offset, numel); });
  return {numel, [=](const at::Tensor& out, int64_t first) {
            if (is_contiguous) return source.read(out, offset + first);
            int64_t done = 0;
            for (const Box& box : boxes_of(sizes, {first, first + out.numel()})) {
              const int64_t start = std::inner_product(box.offsets.begin(), box.offsets.end(),
                                                       strides.begin(), offset);
              const at::Tensor part = out.narrow(0, done, element_count(box.sizes));
              read_strided(source, start, strides, part.view(box.sizes));
              done += part.numel();
            }
          }};
}

/// Each operand is a matrix of `rows` rows, and the result has them side by side.
Elements join_values(int64_t rows, const std::vector<Elements>& operands) {
  int64_t width = 0;
  for (const Elements& operand : operands) {
    require_that(rows > 0 && operand.numel % rows == 0, "the parts of a join do not fit");
    width += operand.numel / rows;
    checked_bytes({rows, width}, at::kByte, "a conversion");
  }
  const auto read_box = [=](const Box& box, const at::Tensor& out) {
    const Range wanted{box.offsets[1], box.offsets[1] + box.sizes[1]};
    int64_t column = 0;
    for (const Elements& operand : operands) {
      const int64_t own = operand.numel / rows;
      const Range part = wanted.intersect({column, column + own});
      const int64_t first = box.offsets[0] * own + part.begin - column;
      column += own;
      if (part.empty()) continue;
      const at::Tensor place = out.narrow(1, part.begin - wanted.begin, part.size());
      box.sizes[0] == 1 ? operand.read(place[0], first)
                        : read_strided(operand, first, {own, 1}, place);
    }
  };
  return {rows * width, [=](const at::Tensor& out, int64_t first) {
            int64_t done = 0;
            for (const Box& box : boxes_of(Shape{rows, width}, {first, first + out.numel()})) {
              const at::Tensor part = out.narrow(0, done, element_count(box.sizes));
              read_box(box, part.view(box.sizes));
              done += part.numel();
            }
          }};
}

Elements constant_values(const json::value& list) {
  const bool are_integers = std::ranges::all_of(list.as_array(), &json::value::is_int64);
  const at::Tensor all = are_integers ? at::tensor(json::value_to<std::vector<int64_t>>(list))
                                      : at::tensor(json::value_to<std::vector<double>>(list));
  return {all.numel(), Elements::in(all.numel(), [all] { return all.alias(); }).read};
}

Elements combine_values(bool adds, double factor, const std::vector<Elements>& operands) {
  const int64_t numel = operands.at(0).numel;
  for (const Elements& operand : operands) require_that(operand.numel == numel, "the sizes differ");
  return {numel, [=](const at::Tensor& out, int64_t first) {
            for (const at::Tensor& piece : out.split(kWindow)) {
              const Range range{first, first + piece.numel()};
              const at::Tensor result = read_range(operands.front(), range, precise(out));
              for (const Elements& operand : std::span(operands).subspan(1)) {
                const at::Tensor next = read_range(operand, range, precise(out));
                adds ? result.add_(next) : result.mul_(next);
              }
              piece.copy_(factor == 1 ? result : result.mul_(factor));
              first = range.end;
            }
          }};
}

/// A batch of matrix products. `sizes` are the batch, the rows, the inner size and the columns.
Elements product_values(const Shape& sizes, const Elements& left, const Elements& right) {
  const int64_t rows = sizes.at(1);
  const int64_t inner = sizes.at(2);
  const int64_t width = sizes.at(3);
  require_that(left.numel == sizes[0] * rows * inner && right.numel == sizes[0] * inner * width,
               "the factors of a product do not fit");
  return {sizes[0] * rows * width, [=](const at::Tensor& out, int64_t first) {
            for (int64_t next = first, end = first + out.numel(); next < end;) {
              const int64_t batch = next / (rows * width);
              const Range part{next, std::min({end, (batch + 1) * rows * width, next + kWindow})};
              const Range lines{part.begin / width, ceil_div(part.end, width)};
              const at::Tensor a =
                  read_range(left, {lines.begin * inner, lines.end * inner}, precise(out));
              const at::Tensor b = read_range(
                  right, {batch * inner * width, (batch + 1) * inner * width}, precise(out));
              const at::Tensor result = a.view({lines.size(), inner}).mm(b.view({inner, width}));
              out.narrow(0, next - first, part.size())
                  .copy_(result.view(-1).narrow(0, next % width, part.size()));
              next = part.end;
            }
          }};
}

/// The result is kept from the first read until its last element has been read.
Elements call_values(const json::object& operation, const std::vector<Elements>& operands,
                     const DerivedTensor::Call& call) {
  require_that(call != nullptr, "only the program that described it can run it");
  const auto index = operation.at("index").to_number<int64_t>();
  const auto numel = operation.at("numel").to_number<int64_t>();
  const auto result = std::make_shared<at::Tensor>();
  return {numel, [=](const at::Tensor& out, int64_t first) {
            if (!result->defined()) {
              std::vector<at::Tensor> whole;
              whole.reserve(operands.size());
              for (const Elements& each : operands) {
                whole.push_back(each.memory ? each.memory()
                                            : read_range(each, {0, each.numel}, at::kFloat));
              }
              *result = call(index, whole).reshape(-1);
            }
            out.copy_(result->narrow(0, first, out.numel()));
            if (first + out.numel() == numel) result->reset();
          }};
}

}  // namespace

Elements apply_operation(const json::object& operation, const std::vector<Elements>& operands,
                         const DerivedTensor::Call& call) {
  const json::string& kind = operation.at("op").as_string();
  if (kind == "view") return view_values(operation, operands.at(0));
  if (kind == "join") return join_values(operation.at("rows").to_number<int64_t>(), operands);
  if (kind == "constant") return constant_values(operation.at("values"));
  if (kind == "add" || kind == "multiply") {
    const double factor = operation.contains("by") ? operation.at("by").to_number<double>() : 1;
    return combine_values(kind == "add", factor, operands);
  }
  if (kind == "product")
    return product_values(sizes_in(operation.at("sizes")), operands.at(0), operands.at(1));
  require_that(kind == "call", "an operation is unknown");
  return call_values(operation, operands, call);
}

}  // namespace zeroshard
