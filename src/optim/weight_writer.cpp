#include "optim/weight_writer.h"

#include "kernels/mix.h"
#include "kernels/pinned.h"

namespace zeroshard {

void WeightWriter::update(const ShardedParameter& parameter, const OptimizerState& state,
                          const LocalVector& gradient, const UpdateRule& rule) {
  const auto moment = [&](size_t index) -> PieceStream::Operand {
    if (!state.encoded.empty())
      return {state.encoded[index], Direction::kReadWrite, kMomentUnitBytes, kMomentBlock};
    const bool is_used = rule.kind != UpdateRule::Kind::kSgd && index < state.moments.size();
    return {is_used ? state.moments[index].second : LocalVector(), Direction::kReadWrite};
  };
  const LocalVector weight = state.weight(parameter);
  // Rounded weights are uploaded from temporary pinned memory, which LibTorch never gives back. So
  // a large parameter goes in pieces.
  constexpr int64_t kMostUploaded = int64_t{1} << 22;
  const bool uploads = !parameter.device().is_cpu() && parameter.spec().tier() == Tier::kDevice &&
                       (weight.is_on_disk() || weight.tensor().is_cpu());
  stream_.add(
      {{weight, Direction::kReadWrite},
       {gradient, Direction::kRead},
       moment(0),
       moment(1),
       {state.master.defined() ? parameter.shard() : LocalVector(), Direction::kWrite}},
      weight.numel(),
      [this, &parameter, rule, seed = mix_bits(static_cast<uint32_t>(state.updates))](
          PieceStream::Pieces pieces, Range part) {
        Update tensors{rule, pieces[0], pieces[1], pieces[2], pieces[3]};
        // The noise depends on the element's index in the whole tensor, and not on the cuts.
        tensors.rule.noise = seed + static_cast<uint32_t>(parameter.range().begin + part.begin);
        write_piece(parameter, std::move(tensors), pieces[4]);
      },
      uploads ? kMostUploaded : INT64_MAX);
}

void WeightWriter::publish(const ShardedParameter& parameter, const OptimizerState& state) {
  if (state.master.defined()) update(parameter, state, {}, {.kind = UpdateRule::Kind::kSgd});
}

void WeightWriter::write_piece(const ShardedParameter& parameter, Update tensors,
                               const at::Tensor& shard) {
  const bool uploads = shard.defined() && shard.device() != tensors.weight.device();
  if (shard.defined() && tensors.weight.scalar_type() != shard.scalar_type()) {
    // LibTorch reuses pinned memory once the copy from it is over, so few of these exist at a time.
    tensors.rounded =
        uploads ? allocate_pinned(shard.numel(), shard.scalar_type(), parameter.device()) : shard;
  }
  if (tensors.gradient.defined()) {
    tensors.weight.is_cpu() ? fused_update({&tensors, 1}) : queued_.push_back(tensors);
  } else if (tensors.rounded.defined()) {
    tensors.rounded.copy_(tensors.weight);
  }
  const at::Tensor& result = tensors.rounded.defined() ? tensors.rounded : tensors.weight;
  if (uploads) {
    // The copy runs while the CPU updates the next piece.
    const SideStream& stream = parameter.groups().uploads;
    uploads_[&stream] = stream.run([&] { shard.copy_(result, /*non_blocking=*/true); });
  } else if (shard.defined() && !result.is_same(shard)) {
    shard.copy_(result);
  }
}

void WeightWriter::finish() {
  stream_.finish();
  fused_update(std::exchange(queued_, {}));
  for (const auto& [stream, latest] : std::exchange(uploads_, {})) latest.block_stream();
}

}  // namespace zeroshard
