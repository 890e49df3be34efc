#include "formats/derived_tensor.h"

#include <ATen/ATen.h>

#include "base/fail.h"
#include "formats/operations.h"
#include "formats/safetensors.h"

namespace zeroshard {
namespace {

/// Visits a formula and all the formulas inside it.
template <typename Formula, typename Visit>
void walk(Formula& formula, const Visit& visit) {
  if (formula.is_object()) {
    for (auto& operand : formula.at("of").as_array()) walk(operand, visit);
  }
  visit(formula);
}

bool has_operation(const json::value& formula, const std::set<std::string_view>& kinds) {
  bool found = false;
  walk(formula, [&](const json::value& part) {
    found = found || (part.is_object() && kinds.contains(part.at("op").as_string()));
  });
  return found;
}

Elements evaluate_formula(const json::value& formula, const DerivedTensor::Lookup& lookup,
                          const DerivedTensor::Call& call) {
  if (formula.is_string()) return lookup(std::string(formula.get_string()));
  std::vector<Elements> operands;
  for (const json::value& operand : formula.at("of").as_array())
    operands.push_back(evaluate_formula(operand, lookup, call));
  return apply_operation(formula.as_object(), operands, call);
}

json::array operands_of(const std::vector<json::value>& formulas) {
  return json::value_from(formulas).as_array();
}

json::value strided_view(const DerivedTensor& tensor, const Shape& sizes, const Shape& strides) {
  return {{"op", "view"},
          {"of", operands_of(std::vector(1, tensor.formula))},
          {"offset", 0},
          {"sizes", json::value_from(sizes)},
          {"strides", json::value_from(strides)}};
}

}  // namespace

Elements Elements::of(const StoredTensor& tensor) {
  return {tensor.numel(),
          [tensor](const at::Tensor& out, int64_t first) { tensor.read_into(out, first); }};
}

Elements Elements::in(int64_t numel, const std::function<at::Tensor()>& vector) {
  const auto read = [vector](const at::Tensor& out, int64_t first) {
    out.copy_(vector().narrow(0, first, out.numel()));
  };
  return {numel, read, vector};
}

DerivedTensors copies_of(const StoredTensors& tensors) {
  DerivedTensors copies;
  for (const StoredTensor& each : tensors)
    copies.push_back({each.name, each.dtype, each.shape, json::value(each.name), each.aliases});
  return copies;
}

DerivedTensors DerivedTensor::from_json(const json::value& list) {
  DerivedTensors all;
  for (const json::value& entry : list.as_array()) {
    const std::string name(entry.at("name").as_string());
    all.push_back({name, dtype_named(entry.at("dtype").as_string(), name),
                   json::value_to<Shape>(entry.at("shape")), entry.at("formula")});
    checked_bytes(all.back().shape, all.back().dtype, name);
  }
  return all;
}

json::array DerivedTensor::to_json(const DerivedTensors& list) {
  json::array all;
  for (const DerivedTensor& each : list) {
    all.push_back({{"name", each.name},
                   {"dtype", dtype_name(each.dtype, each.name)},
                   {"shape", json::value_from(each.shape)},
                   {"formula", each.formula}});
  }
  return all;
}

std::set<std::string> DerivedTensor::sources() const {
  std::set<std::string> names;
  walk(formula, [&](const json::value& part) {
    if (part.is_string()) names.emplace(part.get_string());
  });
  return names;
}

bool DerivedTensor::computes() const {
  return has_operation(formula, {"add", "multiply", "product", "call"});
}

bool DerivedTensor::calls() const { return has_operation(formula, {"call"}); }

void DerivedTensor::substitute(const std::map<std::string, json::value>& formulas) {
  walk(formula, [&](json::value& part) {
    if (!part.is_string()) return;
    const auto found = formulas.find(std::string(part.get_string()));
    if (found != formulas.end()) part = found->second;
  });
}

Elements DerivedTensor::evaluate(const Lookup& lookup, const Call& call) const {
  try {
    Elements values = evaluate_formula(formula, lookup, call);
    if (values.numel == element_count(shape)) return values;
    throw std::invalid_argument("it has another size than its shape");
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    fail("the conversion that makes ", name, " does not fit its tensors (", error.what(),
         "). Check that the files belong to this model.");
  }
}

StoredTensor DerivedTensor::stored(const Elements& values) const {
  const auto read = [values, type = dtype](std::span<char> out, int64_t first) {
    const auto count = static_cast<int64_t>(out.size() / at::elementSize(type));
    values.read(at::from_blob(out.data(), {count}, type), first);
  };
  return {name, dtype, shape, read, aliases};
}

DerivedTensor::Lookup lookup_in(const StoredTensors& tensors, const std::string& origin) {
  const auto by_name = std::make_shared<std::map<std::string, StoredTensor>>();
  for (const StoredTensor& tensor : tensors) {
    by_name->emplace(tensor.name, tensor);
    for (const std::string& alias : tensor.aliases) by_name->emplace(alias, tensor);
  }
  return [by_name, origin](const std::string& name) {
    const auto found = by_name->find(name);
    if (found == by_name->end()) fail(origin, " has no tensor ", name, ".");
    return Elements::of(found->second);
  };
}

json::value low_rank_sum(const DerivedTensor& weight, const DerivedTensor& a,
                         const DerivedTensor& b, double scale, bool transposed) {
  const int64_t count = weight.shape.size() == 3 ? std::max<int64_t>(weight.shape[0], 1) : 1;
  const int64_t rank = a.shape.at(0) / count;
  const int64_t inputs = a.shape.at(1);
  const int64_t outputs = b.shape.at(0);
  const json::array factors =
      transposed ? operands_of({strided_view(a, {count, inputs, rank}, {rank * inputs, 1, inputs}),
                                strided_view(b, {count, rank, outputs}, {1, count, rank * count})})
                 : operands_of({strided_view(b, {count, outputs, rank}, {1, rank * count, count}),
                                a.formula});
  const json::value product{
      {"op", "product"},
      {"of", factors},
      {"sizes", {count, transposed ? inputs : outputs, rank, transposed ? outputs : inputs}}};
  const json::value change{
      {"op", "multiply"}, {"of", operands_of(std::vector(1, product))}, {"by", scale}};
  return {{"op", "add"}, {"of", operands_of({weight.formula, change})}};
}

}  // namespace zeroshard
