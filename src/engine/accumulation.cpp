#include "engine/accumulation.h"

#include <cmath>
#include <cstring>

#include <ATen/TensorOperators.h>

#include "base/fail.h"
#include "base/hash.h"
#include "comm/schedule.h"

namespace zeroshard {

void Accumulation::start(const Mesh& mesh, int64_t model, Group& ranks) {
  constexpr const char* kLabel = "find the largest weight";
  const auto work = [this, &ranks](const TaskContext&) {
    if (unit_ == 0) unit_ = std::ranges::max(all_gather_number(offered_weight_, ranks, kLabel));
  };
  find_unit_.emplace(Task::Kind::kFindWeightUnit, mesh, model, work, [] { return kLabel; });
}

double Accumulation::add(const at::Tensor& loss, std::optional<double> weight) {
  const double given = weight.value_or(1);
  if (!(given >= 0 && std::isfinite(given)))
    fail("engine.backward was given the weight ", given, ". Give a finite number of 0 or more.");
  if (window_.weighted.value_or(weight.has_value()) != weight.has_value()) {
    fail(
        "engine.backward was called both with and without a weight since the last update. Give a "
        "weight for every micro-batch, or for none.");
  }
  if (window_.present_weight.value_or(given) != given) {
    fail("engine.backward was given the weights ", *window_.present_weight, " and ", given,
         " for one micro-batch. Call engine.step() after each micro-batch.");
  }
  if (weight && unit_ == 0) {
    offered_weight_ = given;
    const Schedule::Backward pass(/*variant=*/0, /*update_follows=*/false);
    find_unit_->request();
  }
  const double units = weight && given > 0 ? given / unit_ : given;
  window_.weighted = weight.has_value();
  if (!std::exchange(window_.present_weight, given)) window_.weight += units;
  if (weight) window_.largest = std::max(window_.largest, given);
  if (units > 0) {
    at::Tensor share = loss.detach().to(at::kDouble) / length_;
    if (units != 1) share = share * units;
    window_.loss = window_.loss.defined() ? window_.loss + share : share;
  }
  return units;
}

void Accumulation::end_micro_batch() {
  ++window_.ended;
  window_.present_weight.reset();
}

void Accumulation::note_dropped(size_t parameter) {
  window_.drops = hash_bytes(text(window_.ended, " ", parameter), window_.drops);
}

void Accumulation::forget_losses() {
  window_ = {.ended = window_.ended, .forgotten = window_.ended, .drops = window_.drops};
}

Accumulation::Summary Accumulation::summary(int64_t micro_batches, bool has_gradients) const {
  Summary summary{.largest = window_.largest,
                  .history = window_.drops,
                  .has_weighted_loss = window_.weighted == true,
                  .has_unweighted_loss = window_.weighted == false};
  // As in plain LibTorch, a step counts even if its gradients have been dropped.
  if (!has_gradients && window_.drops == 0) return summary;
  summary.weight = is_weighted() ? window_.weight : static_cast<double>(micro_batches);
  summary.loss_weight = summary.weight - static_cast<double>(is_weighted() ? 0 : window_.forgotten);
  return summary;
}

std::vector<double> all_gather_number(double own, Group& ranks, const std::string& label) {
  std::vector<double> numbers;
  for (const std::string& bytes :
       ranks.all_gather_object({reinterpret_cast<const char*>(&own), sizeof own}, label))
    std::memcpy(&numbers.emplace_back(), bytes.data(), sizeof own);
  return numbers;
}

}  // namespace zeroshard
