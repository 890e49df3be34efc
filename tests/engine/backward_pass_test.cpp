#include <random>
#include <thread>

#include "support/mirror.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Loop, AnySequenceOfBackwardStepAndZeroGradMatchesTheTwin, 1, 3) {
  std::mt19937 random(5);
  for (int stage = 0; stage <= 3; ++stage) {
    for (const int length : {1, 3}) {
      Mirror both(stage, micro_batches(length));
      std::string calls;
      for (int turn = 0, steps = 0; turn < 60; ++turn) {
        const char choice = "bbbbbssssemzlL"[random() % 14];
        calls += choice;
        if (choice == 'b') both.backward(stack_loss(turn), 1.0 / length);
        if (choice == 's') both.engine->step();
        if (choice == 's' && ++steps % length == 0) both.twin_step();
        if (choice == 'e') both.engine->zero_grad(), both.twin->zero_grad();
        for (Stack* stack : {both.model.get(), both.twin.get()}) {
          if (choice == 'm' || choice == 'z') stack->zero_grad(/*set_to_none=*/choice == 'm');
          if (choice == 'l' || choice == 'L')
            stack->layers[turn % 4]->zero_grad(/*set_to_none=*/choice == 'l');
        }
      }
      EXPECT_GT(both.engine->steps(), 0);
      EXPECT_TRUE(both.agree()) << "stage " << stage << ", " << length << " micro-batches, "
                                << calls;
    }
  }
}

RANKS_TEST(Loop, ADroppedBatchLeavesNoTraceInTheLoss, 2) {
  Mirror both(2, kTwoMicroBatches);
  both.engine->backward(stack_loss(0)(*both.model, rank()) * NAN);
  both.engine->step();
  both.engine->zero_grad();
  const Tensor loss = stack_loss(1)(*both.model, 0);
  both.engine->backward(loss);
  const StepResult result = both.engine->step();
  EXPECT_TRUE(result.applied);
  EXPECT_NEAR(result.loss, loss.item<double>(), 1e-7);
}

RANKS_TEST(Loop, WhatCannotMatchTheTwinSaysWhatToCall, 2) {
  Mirror both(3);
  Engine& engine = *both.engine;
  const StateDict before = engine.state_dict();
  engine.backward(stack_loss(0)(*both.model, rank()));
  if (rank() == 1) both.model->zero_grad();
  EXPECT_ERROR(engine.step(), "ranks 0 and 1", "zero_grad", "weight 0");

  const Tensor output = both.model->run(data({3, 5}, 0), {0, 1});
  engine.backward(output.mean());
  EXPECT_ERROR(engine.backward(output.sum()), "engine.backward with retain_graph");
  EXPECT_ERROR(both.model->loss({}, {0}).backward(), "layer0", "engine.backward(loss)");

  const Tensor hooked = both.model->loss({}, {0});
  hooked.register_hook([&](const Tensor&) { engine.step(); });
  EXPECT_ERROR(engine.backward(hooked), "step", "during a backward pass");
  both.model->layers[0]->bias.mutable_grad() = data({5}, 0);
  EXPECT_ERROR(engine.step(), "layer0.bias", "assigned");
  EXPECT_TRUE(same(engine.state_dict(), before));
}

RANKS_TEST(Loop, SeveralPassesThroughOneGraphAddUp, 3) {
  for (const auto& row : combinations({4, 2})) {
    Mirror both(row[0]);
    for (int step = 0; step < 3; ++step) {
      const auto forward = [&](Stack& stack, int rank) {
        const auto middle = [&stack](const Tensor& x) { return stack.run(x, {1, 2}); };
        const Tensor x = stack.run(data({3, 5}, Turn{step, 0, rank}.seed()), {0});
        return row[1] == 1 ? recompute(middle, x) : middle(x);
      };
      const auto second = [](Stack& stack, const Tensor& hidden) {
        return linear_cross_entropy(hidden, stack.layers[3]->weight, torch::arange(3, device()));
      };
      const Tensor hidden = forward(*both.model, rank());
      const Tensor twice = second(*both.model, hidden);
      both.engine->backward(hidden.square().mean(), {.retain_graph = true});
      both.engine->backward(twice, {.retain_graph = true});
      both.engine->backward(twice);
      both.engine->step();
      both.twin_backward([&](int other) {
        const Tensor theirs = forward(*both.twin, other);
        return theirs.square().mean() + 2 * second(*both.twin, theirs);
      });
      both.twin_step();
    }
    EXPECT_TRUE(both.agree()) << "stage " << row[0];
  }
}

/// A recurrent layer reads its weights once for each position in backward.
struct Critic : nn::Module {
  Tensor score(const Tensor& sequence) { return std::get<0>(gru(sequence.unsqueeze(1))).mean(); }
  nn::GRU gru = register_module("gru", nn::GRU(5, 3));
};

RANKS_TEST(Loop, AGanTrainsLikeItsTwinsThoughTheRanksHaveOtherLengths, 3) {
  for (const auto& row : combinations({4, 4})) {
    Mirror generator(row[0]);
    Mirror<Critic> critic(row[1], "", 2);
    for (int step = 0; step < 4; ++step) {
      const auto sample = [&](int rank) {
        return data({2 + (step + 2 * rank) % 5, 5}, Turn{step, 0, rank}.seed());
      };
      const Tensor fake = generator.model->run(sample(rank()), {0, 1, 2, 3});
      const auto twins_fake = [&](int other) {
        return generator.twin->run(sample(other), {0, 1, 2, 3});
      };
      critic.engine->backward(critic.model->score(fake.detach()) -
                              critic.model->score(sample(rank())));
      critic.engine->step();
      generator.engine->backward(-critic.model->score(fake));
      generator.engine->step();

      critic.twin->zero_grad();
      critic.twin_backward([&](int other) {
        return critic.twin->score(twins_fake(other).detach()) - critic.twin->score(sample(other));
      });
      critic.twin_step();
      generator.twin_backward([&](int other) { return -critic.twin->score(twins_fake(other)); });
      generator.twin_step();
    }
    EXPECT_TRUE(generator.agree() && critic.agree()) << "stages " << row[0] << " and " << row[1];
    EXPECT_ERROR(critic.engine->step(), "another engine's backward pass", "retain_graph");
  }
}

RANKS_TEST(Loop, UnfrozenParametersTrainAndTheRunResumes, 3) {
  const auto freeze = [](Stack& stack, bool frozen) {
    for (const Tensor& parameter : stack.layers[1]->parameters())
      parameter.set_requires_grad(!frozen);
  };
  for (int stage = 0; stage <= 3; ++stage) {
    Mirror<Stack> both(stage, kTwoMicroBatches, 1, [&](Stack& stack) { freeze(stack, true); });
    for (int micro = 0; micro < 12; ++micro) {
      if (micro == 6 || micro == 10) {
        // A program that resumes builds its model as at the start, and unfreezes after the load.
        both.engine->save_checkpoint(scratch() / "run");
        both.engine.reset();
        both.model = build(make_stack, both.config, {}, 7);
        freeze(*both.model, true);
        both.engine.emplace(both.model, both.config);
        both.engine->load_checkpoint(scratch() / "run");
      }
      // The first change comes in the middle of an accumulation.
      for (Stack* stack : {both.model.get(), both.twin.get()})
        freeze(*stack, micro < 3 || micro == 8 || micro == 9);
      both.backward(stack_loss(micro), 0.5);
      if (both.engine->step().applied) both.twin_step();
    }
    EXPECT_TRUE(both.agree()) << "stage " << stage;
  }
}

RANKS_TEST(Lifetimes, AMovedFromEngineIsAnErrorAndCanBeAssignedAgain, 1) {
  Mirror both(3);
  Engine other = std::move(*both.engine);
  EXPECT_ERROR(both.engine->step(), "moved");
  EXPECT_ERROR(both.engine->mesh(), "moved");
  EXPECT_ERROR(both.engine->save_checkpoint(scratch()), "moved");
  *both.engine = std::move(other);
  both.backward(stack_loss(0));
  both.engine->step();
  both.twin_step();
  EXPECT_TRUE(both.agree());
}

RANKS_TEST(Lifetimes, AGraphAndAGuardMayOutliveAnotherEngine, 2) {
  for (const int stage : {2, 3}) {
    Mirror generator(3);
    Mirror<Critic> critic(stage);
    const auto score = [&](Stack& stack, Critic& judge, int rank) {
      return judge.score(stack.run(data({3, 5}, rank), {0}));
    };
    const Tensor loss = score(*generator.model, *critic.model, rank());
    const GatheredParameters guard({critic.model->parameters().front()});
    critic.engine.reset();
    critic.model.reset();
    generator.engine->backward(loss);
    generator.engine->step();
    generator.twin_backward([&](int other) { return score(*generator.twin, *critic.twin, other); });
    generator.twin_step();
    EXPECT_TRUE(generator.agree());
  }
}

RANKS_TEST(Lifetimes, ThreadsMayShareAnEngineOrHaveOneEach, 1) {
  const auto run = [](int watchers) {
    Mirror both(3);
    std::atomic<bool> done = false;
    std::vector<std::jthread> threads;
    threads.reserve(watchers);
    for (int i = 0; i < watchers; ++i) {
      threads.emplace_back([&] {
        while (!done) both.engine->log("steps", static_cast<double>(both.engine->steps()));
      });
    }
    for (int step = 0; step < 20; ++step) {
      both.backward(stack_loss(step));
      both.engine->step();
      both.twin_step();
    }
    done = true;
    EXPECT_TRUE(both.agree());
  };
  const std::jthread other(run, 0);
  run(1);
}

}  // namespace
}  // namespace zeroshard::test
