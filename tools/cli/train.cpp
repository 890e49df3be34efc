#include <csignal>
#include <iostream>

#include <boost/format.hpp>
#include <torch/utils.h>

#include "base/failure_of.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/ranges.h"
#include "config/settings.h"
#include "device/peak_memory.h"
#include "display.h"
#include "engine/step_scalars.h"
#include "metrics.h"
#include "run_folder.h"
#include "stop_request.h"
#include "token_file.h"

namespace zeroshard::cli {
namespace {

struct TrainFlags : ModelFlags {
  std::string data;
  std::string out;
  int64_t steps = 0;
  std::optional<int64_t> length;
  AutoValues automatic;
  double validation_fraction = 0.05;
  int64_t validation_sequences = 64;
  std::optional<int64_t> save_every;
  std::optional<int> keep_last;
  bool asynchronous = false;
  bool recomputes = false;
  bool resume = false;
};

class Trainer {
 public:
  Trainer(const TrainFlags& flags, const Config& config, const TokenFile& data, bool resumes)
      : flags_(flags),
        data_(data),
        model_(models::as<models::LanguageModel>(
            flags.build(config, resumes ? ModelFlags::Use::kResume : ModelFlags::Use::kTrain))),
        length_(flags.length.value_or(std::min<int64_t>(model_->max_positions(), 1024))),
        held_out_from_(split_point()),
        engine_(announced(), config, {.automatic = automatic_values(config)}) {
    model_->set_activation_checkpointing(flags.recomputes);
    // Data-parallel ranks train on different batches, so each gets its own seed for dropout. When a
    // run resumes at the same world size, each rank's saved random state replaces this seed.
    torch::manual_seed(hash_bytes(
        text("dropout ", engine_.mesh().data_rank(), resumes ? " again" : ""), flags.seed));
    // A bad token among these would otherwise end the run after its last step.
    for (int64_t i = 0; i < validation_count(); ++i) tokens_at({held_out_from_ + i * length_});
    if (resumes) resume();
    copy_companions(flags, flags.out);
  }

  void run() {
    std::optional<Metrics> metrics;
    if (rank() == 0 && !rehearsing()) metrics.emplace(flags_.out, engine_.steps());
    std::optional<double> validation_loss;
    bool stops = engine_.steps() >= flags_.steps;
    {
      ProgressDisplay display("Training", speaks());
      if (!stops) read_micro_batches();
      throw_if_data_is_bad();
      while (!stops) {
        json::object entry = step(stops);
        const int64_t done = engine_.steps();
        display(done, flags_.steps,
                text(boost::format("step %d  loss %.4f  %.0f tokens/s") % done %
                     entry["loss"].as_double() % entry["tokens_per_second"].as_double()));
        const bool due =
            done == flags_.steps || (flags_.save_every && done % *flags_.save_every == 0);
        validation_loss = due ? validate() : std::nullopt;
        if (validation_loss) entry["val_loss"] = *validation_loss;
        for (const char* key : {"tokens_per_second", "val_loss"}) {
          if (entry.contains(key)) engine_.log(key, entry[key].as_double());
        }
        if (metrics) metrics->write(std::move(entry));
        stops = stops || done == flags_.steps;
        if ((due || stops) && !rehearsing()) save();
      }
    }
    engine_.wait_for_checkpoint();
    if (engine_.steps() < flags_.steps) throw_if_data_is_bad();
    if (!speaks()) return;
    std::cout << "Memory peaked at " << in_units(peak_memory_bytes(device())) << '\n';
    if (rehearsing()) return;
    if (validation_loss) std::cout << boost::format("Validation loss %.4f\n") % *validation_loss;
    std::cout << "Step " << engine_.steps() << " is saved in " << flags_.out << '\n';
  }

 private:
  int64_t split_point() const {
    if (data_.is_text()) require_byte_vocabulary(*model_, flags_.data);
    if (length_ > model_->max_positions()) {
      fail("--seq-len is ", length_, ", but the model has ", model_->max_positions(),
           " positions. Lower it.");
    }
    const auto held_out =
        static_cast<int64_t>(static_cast<double>(data_.size()) * flags_.validation_fraction);
    const int64_t split = data_.size() - (held_out > length_ ? held_out : 0);
    if (split <= length_) {
      fail(flags_.data, " has ", split, " tokens to train on, and one sequence needs ", length_ + 1,
           ". Use more data or a lower --seq-len.");
    }
    return split;
  }

  std::shared_ptr<models::LanguageModel> announced() const {
    print_share(*model_);
    return model_;
  }

  AutoValues automatic_values(const Config& config) const {
    AutoValues values = flags_.automatic;
    values.total_steps = flags_.steps;
    values.precision = flags_.precision();
    const Settings& settings = config.settings();
    const bool mentioned = settings.batch || settings.micro_batch ||
                           settings.automatic.contains("train_batch_size") ||
                           settings.automatic.contains("train_micro_batch_size_per_gpu");
    if (!mentioned && !values.batch_size && !values.micro_batch_size) values.batch_size = 8;
    if (const int ranks = world_size() / flags_.tensor_size;
        values.batch_size.value_or(0) % ranks != 0) {
      fail("a batch of ", *values.batch_size, " sequences cannot be divided among ", ranks,
           " data-parallel ranks. Give a multiple of ", ranks, " as --batch-size.");
    }
    return values;
  }

  /// The sequences that start at these tokens, each with the token that follows it.
  at::Tensor tokens_at(const std::vector<int64_t>& starts) const {
    const at::Tensor tokens = at::empty({std::ssize(starts), length_ + 1}, at::kLong);
    for (int64_t row = 0; row < tokens.size(0); ++row) {
      data_.read(starts[row], {tokens[row].data_ptr<int64_t>(), static_cast<size_t>(length_ + 1)},
                 model_->vocabulary_size());
    }
    return tokens;
  }

  WeightedLoss loss_of(const at::Tensor& tokens) const {
    return model_->weighted_loss(tokens.slice(1, 0, -1), tokens.slice(1, 1));
  }

  /// This rank's micro-batches of the next step.
  std::vector<at::Tensor> next_micro_batches() const {
    const Mesh& mesh = engine_.mesh();
    const int64_t micro_batch = engine_.micro_batch_size().value_or(1);
    std::vector<at::Tensor> batches;
    for (int64_t micro = 0; micro < engine_.accumulation_steps(); ++micro) {
      // The start of a run's n-th sequence depends only on n and the seed, so the batches are the
      // same at any world size.
      const int64_t first =
          sequences_ + (micro * mesh.data_size() + mesh.data_rank()) * micro_batch;
      std::vector<int64_t> starts(micro_batch);
      for (int64_t i = 0; i < micro_batch; ++i)
        starts[i] = static_cast<int64_t>(hash_bytes(text(first + i), flags_.seed) %
                                         (held_out_from_ - length_));
      batches.push_back(tokens_at(starts));
    }
    return batches;
  }

  void read_micro_batches() {
    bad_data_ = failure_of([&] { micro_batches_ = next_micro_batches(); });
  }

  /// Collective. Throws if any rank has found a bad token. The steps so far must have been saved.
  void throw_if_data_is_bad() const {
    if (!engine_.mesh().any(bad_data_.has_value())) return;
    const bool saved = engine_.steps() > 0 && !rehearsing();
    fail(bad_data_.value_or(text("another rank has found a bad token in ", flags_.data, ".")),
         saved ? text(" Step ", engine_.steps(), " is saved in ", flags_.out, ".") : "");
  }

  /// Sets `stops` on all ranks if any rank has had a signal, or cannot read the next step's data.
  json::object step(bool& stops) {
    const auto began = std::chrono::steady_clock::now();
    const int64_t first_sequence = sequences_;
    StepResult result;
    const std::vector<at::Tensor> batches = std::exchange(micro_batches_, {});
    for (const at::Tensor& tokens : batches) {
      engine_.backward(loss_of(tokens));
      sequences_ += tokens.size(0) * engine_.mesh().data_size();
      if (&tokens == &batches.back()) {
        // A GPU is still busy with backward, and the update can carry the vote to stop.
        read_micro_batches();
        if (bad_data_ || stop_request() != 0) engine_.request_stop();
      }
      result = engine_.step();
    }
    stops = result.stop_requested;
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
    json::object entry{
        {"step", engine_.steps()},
        {"skipped", result.skipped},
        {"tokens_per_second",
         static_cast<double>((sequences_ - first_sequence) * length_) / took.count()}};
    for (const auto& [name, value] : step_scalars(result, device())) entry[name] = value;
    return entry;
  }

  int64_t validation_count() const {
    return std::min(flags_.validation_sequences, (data_.size() - held_out_from_ - 1) / length_);
  }

  /// Scores consecutive sequences from the start of the held-out data.
  std::optional<double> validate() {
    const int64_t count = validation_count();
    if (count <= 0) return std::nullopt;
    const torch::NoGradGuard no_grad;
    model_->eval();
    const Mesh& mesh = engine_.mesh();
    const int64_t micro_batch = engine_.micro_batch_size().value_or(1);
    double sum = 0;
    for (int64_t round = 0; round < count; round += micro_batch * mesh.data_size()) {
      const int64_t first = round + mesh.data_rank() * micro_batch;
      const Range own = Range{first, first + micro_batch}.intersect({0, count});
      // A rank with no sequences left still runs the model, because the other ranks need to gather
      // that rank's shards.
      std::vector<int64_t> starts(own.empty() ? 1 : 0, held_out_from_);
      for (int64_t i = own.begin; i < own.end; ++i) starts.push_back(held_out_from_ + i * length_);
      sum += loss_of(tokens_at(starts)).mean.item<double>() * static_cast<double>(own.size());
    }
    model_->train();
    return mesh.mean(at::scalar_tensor(sum, at::kDouble)).item<double>() * mesh.data_size() /
           static_cast<double>(count);
  }

  json::object batch_order() const {
    return {{"seed", flags_.seed},
            {"seq_len", length_},
            {"training_tokens", held_out_from_},
            {"data", fingerprint_}};
  }

  void save() {
    json::object state = batch_order();
    state["sequences"] = sequences_;
    engine_.save_checkpoint(flags_.out, {.user_state = json::serialize(state),
                                         .model_config = model_->config().json(),
                                         .keep_last = flags_.keep_last,
                                         .asynchronous = flags_.asynchronous});
  }

  void resume() {
    const fs::path checkpoint = checkpoint_to_resume(flags_.out);
    if (const std::string saved = read_model_config(checkpoint); !saved.empty()) {
      require_same_architecture(parse_relaxed_json(saved, checkpoint.string()),
                                json::parse(model_->config().json()).as_object(), checkpoint);
    }
    ProgressDisplay display("Loading", speaks());
    const LoadedCheckpoint loaded = engine_.load_checkpoint(
        checkpoint, {.progress = [&](int64_t done, int64_t total) { display(done, total); }});
    const json::value parsed = parse_json(loaded.user_state, loaded.path.string());
    const json::object state = parsed.is_object() ? parsed.get_object() : json::object();
    for (const auto& [key, value] : batch_order()) {
      if (!state.contains(key) || state.at(key) == value) continue;
      fail(loaded.path, " was trained with ", key, " ", state.at(key), ", and this run has ", value,
           ". Resume with the same data and flags, or start a new run from it with --model.");
    }
    if (const json::value* sequences = state.if_contains("sequences"))
      sequences_ = sequences->to_number<int64_t>();
    if (speaks()) std::cout << "Resuming after step " << loaded.steps << '\n';
  }

  const TrainFlags& flags_;
  const TokenFile& data_;
  std::shared_ptr<models::LanguageModel> model_;
  int64_t length_;
  int64_t held_out_from_;
  Engine engine_;
  std::string fingerprint_ = data_.fingerprint();
  int64_t sequences_ = 0;
  std::vector<at::Tensor> micro_batches_;  // For the next step.
  std::optional<std::string> bad_data_;    // The error with which reading those failed.
};

void run_train(const TrainFlags& flags) {
  const TokenFile data(flags.data);
  const bool has_checkpoint =
      !list_checkpoints(flags.out).empty() || fs::exists(fs::path(flags.out) / "latest");
  if (has_checkpoint && !flags.resume && !flags.rehearsed_rank && !rehearsing()) {
    fail(flags.out,
         " already holds a run. Pass --resume to go on with it, or choose another --out.");
  }
  const Config config = flags.start();
  const auto claim = claim_folder(flags.out);
  defer_stop_signals();
  Trainer(flags, config, data, Mesh().any(has_checkpoint && flags.resume)).run();
  // SIGTERM is how a scheduler ends a job in good order, so only Ctrl-C shows in the exit code.
  if (stop_request() == SIGINT) throw_if_asked_to_stop();
}

}  // namespace

void add_train(CLI::App& app) {
  auto* command = app.add_subcommand("train", "Train a language model on text or tokens");
  command->footer(
      "Example: zeroshard train -n 2 --model gpt2-tiny --data book.txt --steps 500 --out run");
  const auto flags = std::make_shared<TrainFlags>();
  const CLI::Validator whole = number<int64_t>();
  const CLI::Validator positive = at_least<int64_t>(1);
  AutoValues& automatic = flags->automatic;
  flags->add_to(*command);
  command
      ->add_option("--data", flags->data,
                   "Text, or tokens in a .npy file or a .bin file (uint16, or llm.c's)")
      ->required();
  command->add_option("--steps", flags->steps, "Train up to this step")
      ->required()
      ->transform(positive);
  command->add_option("--out", flags->out, "The folder for checkpoints and metrics.jsonl")
      ->required();
  command
      ->add_option("--seq-len", flags->length,
                   "Tokens in a sequence (default: the model's limit, up to 1024)")
      ->transform(positive);
  command
      ->add_option("--batch-size", automatic.batch_size,
                   "Sequences in a step, over all ranks (default: 8)")
      ->transform(whole);
  command
      ->add_option("--micro-batch-size", automatic.micro_batch_size,
                   "Sequences that a rank takes at once")
      ->transform(whole);
  command->add_option("--lr", automatic.learning_rate, "The learning rate (default: 0.001)")
      ->transform(number<double>());
  command->add_option("--warmup-steps", automatic.warmup_steps, "For the config's scheduler")
      ->transform(whole);
  command
      ->add_option("--val-fraction", flags->validation_fraction,
                   "The end of the data that is held out")
      ->capture_default_str()
      ->transform(
          number<double>("from 0 to below 1", [](double part) { return part >= 0 && part < 1; }));
  command
      ->add_option("--val-sequences", flags->validation_sequences,
                   "The most held-out sequences to score")
      ->capture_default_str()
      ->transform(positive);
  command->add_option("--save-every", flags->save_every, "Also save after every so many steps")
      ->transform(positive);
  command->add_option("--keep-last", flags->keep_last, "Delete older checkpoints than these")
      ->transform(at_least(1));
  command->add_flag("--async-save", flags->asynchronous,
                    "Write checkpoints while training goes on");
  command->add_flag("--activation-checkpointing", flags->recomputes,
                    "Recompute each block in backward");
  command->add_flag("--resume", flags->resume,
                    "Go on from the latest checkpoint in --out, if there is one");
  command->callback([flags] { run_train(*flags); });
}

}  // namespace zeroshard::cli
