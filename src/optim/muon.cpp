#include "optim/muon.h"

#include <ATen/ATen.h>
#include <boost/algorithm/string/predicate.hpp>

#include "optim/turns.h"
#include "parameter/relay.h"

namespace zeroshard {
namespace {

struct Matrices {
  explicit Matrices(at::IntArrayRef shape)
      : count(shape.size() == 3 ? shape[0] : 1),
        rows(shape.size() == 3 ? shape[1] : shape[0]),
        columns(c10::multiply_integers(shape.slice(shape.size() == 3 ? 2 : 1))) {}

  /// In proportion to the arithmetic of an iteration.
  double cost() const {
    const auto side = static_cast<double>(std::min(rows, columns));
    return static_cast<double>(count) * side * side *
           (2 * static_cast<double>(std::max(rows, columns)) + side);
  }
  double step_factor(MuonSettings::Scale scale) const {
    if (scale == MuonSettings::Scale::kMatchAdam) return 0.2 * std::sqrt(std::max(rows, columns));
    const double ratio = static_cast<double>(rows) / static_cast<double>(columns);
    return std::sqrt(scale == MuonSettings::Scale::kOriginal ? std::max(1.0, ratio) : ratio);
  }

  int64_t count;
  int64_t rows;
  int64_t columns;
};

Matrices matrices_of(const ParameterUpdate& update) {
  return Matrices(update.parameter->layout().slice().shape);
}

/// Updates the momentum, and returns this rank's range of the direction.
at::Tensor advance_momentum(const ParameterUpdate& update, const OptimizerSettings& rule) {
  const LocalVector& momentum = update.state->moments.front().second;
  const at::Device place = momentum.tensor().defined() ? momentum.tensor().device() : at::kCPU;
  const at::Tensor direction = allocate(momentum.numel(), at::kBFloat16, place);
  // On the CPU, a piece of this size stays in the cache from one operation to the next.
  const int64_t most = place.is_cpu() ? int64_t{1} << 16 : INT64_MAX / 2;
  momentum.for_each_piece(Direction::kReadWrite, [&](const at::Tensor& stored, Range part) {
    const at::Tensor gradients = update.gradient[part].load();
    for (int64_t first = 0; first < part.size(); first += most) {
      const Range own{first, std::min(first + most, part.size())};
      at::Tensor piece = slice(stored, own);
      at::Tensor gradient = slice(gradients, own).to(piece.scalar_type()) * update.scale;
      piece.lerp_(gradient, 1 - rule.momentum);
      slice(slice(direction, part), own)
          .copy_(rule.nesterov ? gradient.lerp_(piece, rule.momentum) : piece);
    }
  });
  return direction;
}

/// Gives the costliest matrix that is left to the rank that has the least work so far.
Turns deal_out(std::span<const ParameterUpdate> updates, std::vector<int>& owners) {
  std::multimap<double, size_t, std::greater<>> by_cost;
  for (size_t i = 0; i < updates.size(); ++i) by_cost.emplace(matrices_of(updates[i]).cost(), i);
  std::vector<double> work(updates.front().parameter->groups().all.size());
  Turns turns(static_cast<int>(work.size()));
  for (const auto& [cost, index] : by_cost) {
    owners[index] = static_cast<int>(std::ranges::min_element(work) - work.begin());
    work[owners[index]] += cost;
    turns.add(index, owners[index],
              element_count(updates[index].parameter->layout().slice().shape));
  }
  return turns;
}

}  // namespace

bool suits_muon(const std::vector<std::string>& names, const Shape& shape) {
  for (const std::string& name : names) {
    for (const char* part : {"embed", "lm_head", "wte.", "wpe."}) {
      if (boost::icontains(name, part)) return false;
    }
  }
  return shape.size() >= 2;
}

at::Tensor orthogonalize(const at::Tensor& direction, const MuonSettings& settings) {
  if (direction.numel() == 0) return direction;
  const Matrices sizes(direction.sizes());
  const bool is_batch = direction.dim() == 3;
  const bool is_tall = sizes.rows > sizes.columns;
  const auto add_product = [&](const at::Tensor& term, const at::Tensor& left,
                               const at::Tensor& right, double beta, double alpha) {
    return is_batch ? at::baddbmm(term, left, right, beta, alpha)
                    : at::addmm(term, left, right, beta, alpha);
  };
  at::Tensor x = (is_batch ? direction : direction.reshape({sizes.rows, -1})).to(at::kBFloat16);
  if (is_tall) x = x.mT();
  x = x / at::linalg_vector_norm(x, 2, at::IntArrayRef{-2, -1}, /*keepdim=*/true)
              .clamp_min(settings.least_norm);
  const auto [a, b, c] = settings.coefficients;
  for (int64_t i = 0; i < settings.iterations; ++i) {
    const at::Tensor gram = x.matmul(x.mT());
    x = add_product(x, add_product(gram, gram, gram, b, c), x, a, 1);
  }
  return (is_tall ? x.mT() : x).reshape(direction.sizes());
}

void muon_step(std::span<const ParameterUpdate> updates, std::span<const GroupSettings> groups,
               WeightWriter& writer) {
  if (updates.empty()) return;
  std::vector<int> owners(updates.size());
  for (const Turns turns = deal_out(updates, owners); const auto& turn : turns.all()) {
    std::vector<Relayed> relayed;
    std::vector<at::Tensor> directions;
    for (const size_t i : turn) {
      relayed.push_back({&updates[i].parameter->layout(), at::kBFloat16, owners[i]});
      directions.push_back(advance_momentum(updates[i], groups[updates[i].state->group].rule));
    }
    const at::Device place = directions.front().device();
    directions = send_to_owners(relayed, directions, "collect Muon's directions");
    for (size_t k = 0; k < turn.size(); ++k) {
      if (directions[k].defined())
        directions[k] =
            orthogonalize(directions[k], groups[updates[turn[k]].state->group].rule.muon);
    }
    directions = return_from_owners(relayed, directions, "hand back Muon's directions");
    for (size_t k = 0; k < turn.size(); ++k) {
      const ParameterUpdate& update = updates[turn[k]];
      const GroupSettings& group = groups[update.state->group];
      writer.update(
          *update.parameter, *update.state, directions[k].to(place),
          {.kind = UpdateRule::Kind::kSgd,
           .shrink = 1 - update.rate * group.weight_decay,
           .step_size = update.rate * matrices_of(update).step_factor(group.rule.muon.scale)});
    }
    writer.finish();
  }
}

}  // namespace zeroshard
