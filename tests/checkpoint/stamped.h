#pragma once

#include "support/common.h"

namespace zeroshard::test {

/// A model that sets all its weights to the number of each save, so that a test can tell which save
/// a checkpoint came from.
struct Stamped {
  Stamped() : engine(model, Config()) {}

  void save(int number, const SaveOptions& options) {
    StateDict state = engine.local_state_dict();
    for (const auto& item : state) item.value().fill_(number);
    engine.load_local_state_dict(state);
    SaveOptions stamped = options;
    stamped.user_state = text(number);
    engine.save_checkpoint(scratch() / "run", stamped);
  }

  /// Loads the latest checkpoint, expects every weight to come from one save, and returns that
  /// save's number.
  int load() {
    const int number = std::stoi(engine.load_checkpoint(scratch() / "run").user_state);
    for (const auto& item : engine.state_dict())
      EXPECT_TRUE(same(item.value(), torch::full_like(item.value(), number)));
    return number;
  }

  nn::Linear model = build([] { return nn::Linear(7, 5); });
  Engine engine;
};

}  // namespace zeroshard::test
