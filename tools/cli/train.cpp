#include <csignal>
#include <iostream>

#include <boost/format.hpp>
#include <torch/utils.h>

#include "base/failure_of.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/ranges.h"
#include "config/settings.h"
#include "corpus.h"
#include "device/out_of_memory.h"
#include "device/peak_memory.h"
#include "display.h"
#include "engine/step_scalars.h"
#include "fit.h"
#include "metrics.h"
#include "run_folder.h"
#include "stop_request.h"

namespace zeroshard::cli {
namespace {

struct TrainFlags : ModelFlags {
  AutoValues values_for(const Config& config) const {
    AutoValues values = automatic_values(config, world_size() / tensor_size);
    values.total_steps = steps;
    return values;
  }

  DataFlags data;
  std::string out;
  int64_t steps = 0;
  std::optional<int64_t> save_every;
  std::optional<int64_t> evaluate_every;
  std::optional<int> keep_last;
  bool asynchronous = false;
  bool resume = false;
};

class Trainer {
 public:
  Trainer(const TrainFlags& flags, const Config& config, Corpus& data, bool resumes)
      : flags_(flags),
        data_(data),
        model_(models::as<models::LanguageModel>(
            flags.build(config, resumes ? ModelFlags::Use::kResume : ModelFlags::Use::kTrain))),
        length_(divide(data)),
        engine_(announced(), config, {.automatic = flags.values_for(config)}) {
    model_->set_activation_checkpointing(flags.recomputes);
    // Ranks that train on different tokens get their own seeds for dropout. When a
    // run resumes at the same world size, each rank's saved random state replaces this seed.
    torch::manual_seed(hash_bytes(
        text("dropout ", rank() / flags.tensor_size, resumes ? " again" : ""), flags.seed));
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
        const int64_t before = engine_.steps();
        json::object entry = step(stops);
        const int64_t done = engine_.steps();
        // A batch whose every token is masked makes no step.
        if (done == before && !stops) continue;
        display(done, flags_.steps,
                text(boost::format("step %d  loss %.4f  %.0f tokens/s") % done %
                     entry["loss"].as_double() % entry["tokens_per_second"].as_double()));
        const bool due =
            done == flags_.steps || (flags_.save_every && done % *flags_.save_every == 0);
        const bool evaluates = flags_.evaluate_every && done % *flags_.evaluate_every == 0;
        validation_loss = due || evaluates ? validate() : std::nullopt;
        if (validation_loss) entry["val_loss"] = *validation_loss;
        for (const char* key : {"tokens_per_second", "val_loss"}) {
          if (entry.contains(key)) engine_.log(key, entry[key].as_double());
        }
        if (metrics && done > before) metrics->write(std::move(entry));
        stops = stops || done == flags_.steps;
        if (flags_.evaluate_every && validation_loss && *validation_loss < best_loss_) {
          best_loss_ = *validation_loss;
          save("best");
        }
        if (due || stops) save("");
      }
    }
    engine_.wait_for_checkpoint();
    if (engine_.steps() < flags_.steps) throw_if_data_is_bad();
    if (!speaks()) return;
    std::cout << "Memory peaked at " << in_units(peak_memory_bytes(device())) << '\n';
    if (rehearsing()) return;
    if (validation_loss) std::cout << boost::format("Validation loss %.4f\n") % *validation_loss;
    if (std::isfinite(best_loss_))
      std::cout << boost::format("The checkpoint 'best' has the lowest validation loss, %.4f\n") %
                       best_loss_;
    std::cout << "Step " << engine_.steps() << " is saved in " << flags_.out << '\n';
  }

 private:
  /// Returns the length of the sequences.
  int64_t divide(Corpus& data) const {
    if (const auto file = data.text_file()) require_byte_vocabulary(*model_, *file);
    const int64_t length = flags_.length.value_or(std::min<int64_t>(model_->max_positions(), 1024));
    if (length > model_->max_positions()) {
      fail("--seq-len is ", length, ", but the model has ", model_->max_positions(),
           " positions. Lower it.");
    }
    data.divide(length, model_->vocabulary_size());
    if (flags_.evaluate_every && data.validation_count() == 0)
      fail("--eval-every has nothing to evaluate. Give --val-data, or a larger --val-fraction.");
    return length;
  }

  std::shared_ptr<models::LanguageModel> announced() const {
    print_share(*model_);
    return model_;
  }

  /// This rank's micro-batches of the next step.
  std::vector<Batch> next_micro_batches() const {
    const Mesh& mesh = engine_.mesh();
    const int64_t micro_batch = engine_.micro_batch_size().value_or(1);
    std::vector<Batch> batches;
    for (int64_t micro = 0; micro < engine_.accumulation_steps(); ++micro) {
      const int64_t first =
          sequences_ + (micro * mesh.data_size() + mesh.data_rank()) * micro_batch;
      batches.push_back(data_.training({first, first + micro_batch}, flags_.seed));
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
    fail(bad_data_.value_or(
             text("another rank has found a bad token in ", listing(flags_.data.files), ".")),
         saved ? text(" Step ", engine_.steps(), " is saved in ", flags_.out, ".") : "");
  }

  /// Sets `stops` on all ranks if any rank has had a signal, or cannot read the next step's data.
  json::object step(bool& stops) {
    const auto began = std::chrono::steady_clock::now();
    const int64_t first_sequence = sequences_;
    StepResult result;
    const std::vector<Batch> batches = std::exchange(micro_batches_, {});
    for (const Batch& batch : batches) {
      engine_.backward(model_->weighted_loss(batch.tokens, batch.targets));
      sequences_ += batch.tokens.size(0) * engine_.mesh().data_size();
      if (&batch == &batches.back()) {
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
    if (const DiskStats disk = engine_.stats().disk; disk.bytes > 0) {
      entry.insert({{"disk_read_bytes", disk.bytes_read},
                    {"disk_written_bytes", disk.bytes_written},
                    {"disk_busy_seconds", disk.busy_seconds},
                    {"disk_waiting_seconds", disk.waiting_seconds}});
    }
    return entry;
  }

  /// Returns the mean loss of the validation sequences' targets, if there are any.
  std::optional<double> validate() {
    const int64_t count = data_.validation_count();
    const torch::NoGradGuard no_grad;
    model_->eval();
    const Mesh& mesh = engine_.mesh();
    const int64_t micro_batch = engine_.micro_batch_size().value_or(1);
    double sum = 0;
    double targets = 0;
    for (int64_t round = 0; round < count; round += micro_batch * mesh.data_size()) {
      const int64_t first = round + mesh.data_rank() * micro_batch;
      const Range own = Range{first, first + micro_batch}.intersect({0, count});
      // A rank with no sequences left still runs the model, because the other ranks need to gather
      // that rank's shards.
      const Batch batch = data_.validation(own.empty() ? Range{0, 1} : own);
      const WeightedLoss loss = model_->weighted_loss(batch.tokens, batch.targets);
      if (own.empty()) continue;
      sum += loss.mean.item<double>() * loss.weight;
      targets += loss.weight;
    }
    model_->train();
    const at::Tensor means = mesh.mean(at::tensor({sum, targets}, at::kDouble)).cpu();
    if (means[1].item<double>() == 0) return std::nullopt;
    return (means[0] / means[1]).item<double>();
  }

  json::object batch_order() const {
    return {{"seed", flags_.seed},
            {"seq_len", length_},
            {"training_tokens", data_.training_tokens()},
            {"data", fingerprint_}};
  }

  /// Only the best checkpoint has a tag of its own, and `--keep-last` spares it.
  void save(const std::string& tag) {
    if (rehearsing()) return;
    json::object state = batch_order();
    state["sequences"] = sequences_;
    if (std::isfinite(best_loss_)) state["best_val_loss"] = best_loss_;
    engine_.save_checkpoint(flags_.out, {.tag = tag,
                                         .user_state = json::serialize(state),
                                         .model_config = model_->config().json(),
                                         .keep_last = flags_.keep_last,
                                         .asynchronous = flags_.asynchronous,
                                         .permanent = !tag.empty()});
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
    if (const json::value* best = state.if_contains("best_val_loss"))
      best_loss_ = best->to_number<double>();
    if (speaks()) std::cout << "Resuming after step " << loaded.steps << '\n';
  }

  const TrainFlags& flags_;
  const Corpus& data_;
  std::shared_ptr<models::LanguageModel> model_;
  int64_t length_;
  Engine engine_;
  std::string fingerprint_ = data_.fingerprint();
  int64_t sequences_ = 0;
  double best_loss_ = INFINITY;
  std::vector<Batch> micro_batches_;     // For the next step.
  std::optional<std::string> bad_data_;  // The error with which reading those failed.
};

void run_train(const TrainFlags& flags) {
  Corpus data(flags.data);
  if (flags.quantize.value_or("none") != "none" && !flags.has_adapters())
    throw CLI::ValidationError("--quantize applies to frozen weights, so it needs --lora");
  std::error_code missing;
  if (flags.has_adapters() && fs::equivalent(flags.model, flags.out, missing)) {
    fail(
        "--out is the folder of --model, which would then stand for this run and no longer for "
        "the base of its adapters. Choose another --out.");
  }
  const bool has_checkpoint =
      !list_checkpoints(flags.out).empty() || fs::exists(fs::path(flags.out) / "latest");
  if (has_checkpoint && !flags.resume && !flags.rehearsed_rank && !rehearsing()) {
    fail(flags.out,
         " already holds a run. Pass --resume to go on with it, or choose another --out.");
  }
  const Config config = flags.start();
  const auto claim = claim_folder(flags.out);
  defer_stop_signals();
  // The rank of a folder's adapters is not known yet, and changes the total but little.
  SettingFlags counted = flags;
  if (flags.adapter_folder) counted.lora_rank = flags.lora_rank.value_or(1);
  const Census census =
      Census::take(model_config_of(flags.model), Mesh({flags.tensor_size}), device(), counted);
  const Setting setting = setting_of(flags, flags.values_for(config), census,
                                     world_size() / flags.tensor_size, device().is_cpu());
  const Peak peak = predict_peak(census, setting);
  // The prediction may be a tenth too high, so the machine's memory stops only a run that is
  // clearly too large.
  Memory memory = memory_of_rank();
  memory.device = flags.memory.value_or(memory.device);
  const bool fits_device = peak.total() <= memory.device + (flags.memory ? 0 : memory.device / 10);
  const bool fits_host = peak.host <= memory.host;
  if (Mesh().any(setting.length <= census.positions && !(fits_device && fits_host))) {
    fail("each rank would need ", peak.describe(), ", and has ", in_units(memory.device),
         fits_host ? "" : text(", with ", in_units(memory.host), " of host memory"), ". ",
         advice_for(memory, flags, setting, census),
         flags.memory || !fits_host ? "" : " To run anyway, give a larger --memory.");
  }
  try {
    Trainer(flags, config, data, Mesh().any(has_checkpoint && flags.resume)).run();
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    const int64_t reached = peak_memory_bytes(device());
    fail("rank ", rank(), " ran out of memory on ", device(), " after it had taken ",
         in_units(reached), ". This setting needs ", peak.describe(), ". ",
         advice_for({std::min(reached, peak.total() * 9 / 10), memory.host}, flags, setting,
                    census));
  }
  // SIGTERM is how a scheduler ends a job in good order, so only Ctrl-C shows in the exit code.
  if (stop_request() == SIGINT) throw_if_asked_to_stop();
}

}  // namespace

void add_train(CLI::App& app) {
  auto* command = app.add_subcommand("train", "Train a language model on text or tokens");
  command->footer(
      "Example: zeroshard train -n 2 --model gpt2-tiny --data book.txt --steps 500 --out run");
  const auto flags = std::make_shared<TrainFlags>();
  const CLI::Validator positive = at_least<int64_t>(1);
  DataFlags& data = flags->data;
  flags->add_to(*command);
  add_repeatable(*command, "--data", data.files,
                 "Text, or tokens in a .npy file or a .bin file (uint16, or llm.c's)")
      ->required();
  add_repeatable(*command, "--mask", data.masks,
                 "For each --data, a .npy file with 1 for each token to learn, and 0 for the rest");
  add_repeatable(*command, "--val-data", data.validation_files,
                 "Data to validate on, in place of --val-fraction");
  add_repeatable(*command, "--val-mask", data.validation_masks, "The mask of each --val-data");
  command->add_option("--steps", flags->steps, "Train up to this step")
      ->required()
      ->transform(positive);
  command->add_option("--out", flags->out, "The folder for checkpoints and metrics.jsonl")
      ->required();
  flags->add_training_flags(*command);
  command
      ->add_option("--val-fraction", data.validation_fraction,
                   "The end of the data that is held out")
      ->capture_default_str()
      ->transform(
          number<double>("from 0 to below 1", [](double part) { return part >= 0 && part < 1; }));
  command
      ->add_option("--val-sequences", data.validation_sequences,
                   "The most held-out sequences to score")
      ->capture_default_str()
      ->transform(positive);
  command->add_option("--save-every", flags->save_every, "Also save after every so many steps")
      ->transform(positive);
  command
      ->add_option(
          "--eval-every", flags->evaluate_every,
          "Validate after every so many steps, and keep the best checkpoint under the tag 'best'")
      ->transform(positive);
  command->add_option("--keep-last", flags->keep_last, "Delete older checkpoints than these")
      ->transform(at_least(1));
  command->add_flag("--async-save", flags->asynchronous,
                    "Write checkpoints while training goes on");
  command->add_flag("--resume", flags->resume,
                    "Go on from the latest checkpoint in --out, if there is one");
  command->callback([flags] { run_train(*flags); });
}

}  // namespace zeroshard::cli
