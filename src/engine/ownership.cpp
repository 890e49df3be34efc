// The engine as the ParameterOwner of its parameters. parameter/owner.h says when each is called.

#include "base/fail.h"
#include "engine/state.h"

namespace zeroshard {

void Engine::State::start_unshard(ShardedParameter& parameter) {
  prefetcher_.start_unshard(parameter, accumulation_.at_last_micro_batch());
}

bool Engine::State::expects(const ShardedParameter& parameter) const {
  return prefetcher_.expects(parameter);
}

Stopwatch& Engine::State::stopwatch() { return monitor_.stopwatch(); }

void Engine::State::after_guarded_write(ShardedParameter& parameter) {
  const LocalVector& master = index_.at(&parameter)->optimizer.master;
  // An element that the guard did not change keeps the extra precision that only the master has.
  if (master.defined() && master.dtype() == parameter.dtype()) {
    master.copy_from(parameter.shard());
  } else if (master.defined()) {
    master.for_each_piece(Direction::kReadWrite, [&](const at::Tensor& piece, Range part) {
      piece.copy_(parameter.unrounded().read(parameter.shard(), part, piece));
    });
  }
  parameter.unrounded().drop();
}

LocalVector Engine::State::master(const ShardedParameter& parameter) {
  return index_.at(&parameter)->weight();
}

at::ScalarType Engine::State::given_dtype(const ShardedParameter& parameter) const {
  return index_.at(&parameter)->given_dtype;
}

void Engine::State::flush_swap_files() const {
  for (SwapFile* file : swap_files()) file->flush();
}

void Engine::State::refuse_if_half_loaded(std::string_view use) const {
  if (!half_loaded_.weights && !half_loaded_.optimizer) return;
  fail(use, " cannot go on, because a load failed after it had overwritten a part of the ",
       half_loaded_.optimizer ? "weights and optimizer state" : "weights",
       ". Call engine.load_checkpoint with an intact checkpoint.");
}

void Engine::State::release_weights(std::string_view use) {
  refuse_in_backward(use);
  for (const ParameterState& state : parameters_) {
    if (!state.sharded->guards().any()) continue;
    fail(use, " would change ", state.sharded->label(),
         " while a zs::GatheredParameters guard holds it. End the guard first.");
  }
  // A prefetched copy would keep the old values.
  prefetcher_.drop();
}

void Engine::State::before_write(std::string_view use) {
  release_weights(use);
  // An upload to the device may still be reading an offloaded shard or master.
  if (plan_.offloads_optimizer()) Fence(device()).block_host();
}

void Engine::State::after_write() {
  all_gather_weights(persistent_);
  flush_swap_files();
}

void Engine::State::after_failed_write() { half_loaded_.weights = true; }

}  // namespace zeroshard
