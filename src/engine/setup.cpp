// How an engine takes a model over, and gives it back.

#include <iostream>
#include <set>

#include <torch/csrc/autograd/function_hook.h>

#include "base/plain_tensors.h"
#include "config/plan.h"
#include "device/random_state.h"
#include "dispatch/scope.h"
#include "engine/state.h"

namespace zeroshard {
namespace {

class GradientHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  GradientHook(Engine::State& engine, ParameterState& slot) : engine_(engine), slot_(slot) {}

  void operator()(const at::Tensor& leaf) override {
    at::Tensor gradient = std::exchange(leaf.mutable_grad(), {});
    if (!engine_.in_backward) {
      fail(slot_.page->label(),
           " got a gradient outside its engine's backward pass. Call "
           "engine.backward(loss) in place of loss.backward(), and freeze or detach the models of "
           "other engines.");
    }
    if (gradient.defined()) engine_.reducer.arrive(slot_, std::move(gradient));
  }

 private:
  Engine::State& engine_;
  ParameterState& slot_;
};

void print_notice(const std::string& notice) {
  static auto* const kPrinted = new std::set<std::string>;
  if (rank() == 0 && kPrinted->insert(notice).second) std::cerr << "zeroshard: " << notice << '\n';
}

void print_notices(const Settings& settings, const std::vector<Parameter>& parameters, int ranks) {
  if (!settings.ignored.empty()) {
    print_notice(text(settings.origin,
                      ": these keys only tune or log in DeepSpeed, and have no "
                      "effect here: ",
                      listing(settings.ignored, SIZE_MAX), "."));
  }
  if (settings.stage == 3 && ranks > 1 && !parameters.empty() && is_plain(parameters)) {
    print_notice(
        "this model was built outside zs::ZeroInit, so every rank held all of it until "
        "now. Build it inside a scope to avoid that.");
  }
}

std::unique_ptr<Engine::State> make_state(std::shared_ptr<torch::nn::Module> model,
                                          const Config& config, const EngineOptions& options) {
  if (!model) fail("zs::Engine was given a null model. Build the model first.");
  std::vector<Parameter> parameters = list_parameters(*model);
  const auto paged = std::ranges::find_if(
      parameters, [](const Parameter& p) { return Page::of(p.leaves.front()) != nullptr; });
  const bool stated = options.mesh && paged == parameters.end();
  ProcessGroups& present = stated ? options.mesh->impl().groups(resolve_device(options.device))
                                  : present_topology(parameters);
  const Mesh mesh = options.mesh.value_or(present.mesh.handle());
  for (const Parameter& parameter : parameters) {
    if (!parameter.page) continue;
    if (parameter.page->owner != nullptr || parameter.page->is_open()) {
      fail(parameter.names.front(),
           " is held by another engine or by a zs::GatheredParameters "
           "guard. Destroy that first.");
    }
    if (&parameter.page->home.groups->mesh != &mesh.impl()) {
      fail(parameter.names.front(),
           " was built for another mesh than the engine's. Give "
           "zs::ZeroInit and zs::Engine the same one.");
    }
  }
  Settings settings = resolve(config.settings(), options.automatic, mesh.data_size());
  // Compared first, since the config decides which groups the ranks go on to form.
  present.all.agree(settings.lines, "compare configs", "Give every rank the same config.");
  ProcessGroups& groups =
      mesh.impl().groups(options.device ? resolve_device(options.device) : present.device(),
                         settings.stage == 0 ? 1 : settings.shard_size);
  print_notices(settings, parameters, mesh.data_size());
  return std::make_unique<Engine::State>(std::move(model), std::move(parameters), mesh,
                                         std::move(settings), groups, options);
}

/// For each parameter, the index of the list that holds it, if any does.
std::vector<std::optional<size_t>> membership(const std::vector<Parameter>& parameters,
                                              const std::vector<std::vector<at::Tensor>>& lists,
                                              std::string_view option) {
  std::unordered_map<const void*, size_t> index;
  for (size_t i = 0; i < parameters.size(); ++i) {
    for (const at::Tensor& leaf : parameters[i].leaves) index[leaf.unsafeGetTensorImpl()] = i;
  }
  std::vector<std::optional<size_t>> found(parameters.size());
  for (size_t list = 0; list < lists.size(); ++list) {
    for (const at::Tensor& tensor : lists[list]) {
      if (!tensor.defined()) continue;
      const auto entry = index.find(tensor.unsafeGetTensorImpl());
      if (entry == index.end()) {
        fail("EngineOptions::", option, " lists a tensor of shape ", tensor.sizes(),
             " that is not a parameter of the model. List only its parameters.");
      }
      if (std::exchange(found[entry->second], list).value_or(list) != list) {
        fail(parameters[entry->second].names.front(),
             " is in two parameter groups. Keep it in one.");
      }
    }
  }
  return found;
}

}  // namespace

Engine::Engine(std::shared_ptr<torch::nn::Module> model, const Config& config,
               const EngineOptions& options)
    : state_(make_state(std::move(model), config, options)) {}

Engine::State::State(std::shared_ptr<torch::nn::Module> module, std::vector<Parameter> parameters,
                     Mesh mesh_of_ranks, Settings resolved, ProcessGroups& connected,
                     const EngineOptions& options)
    : model(std::move(module)),
      mesh(std::move(mesh_of_ranks)),
      settings(std::move(resolved)),
      groups(connected),
      schedule(options.schedule),
      optimizer(settings, groups, options),
      reducer(slots, groups, settings),
      loss_scale(settings.loss_scale, settings.fp16 == true),
      monitor(settings, groups) {
  try {
    take_over(parameters, options);
  } catch (...) {
    give_back();
    throw;
  }
}

Engine::State::~State() { give_back(); }

void Engine::State::take_over(std::vector<Parameter>& parameters, const EngineOptions& options) {
  for (const Parameter& parameter : parameters)
    slots.emplace_back(parameter).trainable = parameter.requires_grad();
  assign_groups(parameters, options);
  place_parameters(parameters, options);

  const PlainTensors plain;
  const NamedTensors buffers = list_buffers(*model);
  place_buffers(buffers, groups.device(), settings.buffer_dtype);
  std::vector<at::Tensor> values;
  for (const auto& [name, buffer] : buffers) values.push_back(buffer);
  groups.all.broadcast_coalesced(values, "take rank 0's buffers");

  // Ranks that take the same batch must drop out the same activations.
  RandomState random(groups.device());
  std::vector<at::Tensor> states{random.host};
  if (random.accelerator.defined()) states.push_back(random.accelerator);
  groups.tensor.broadcast_coalesced(states, "take the first tensor-parallel rank's random state");
  random.restore();

  for (ParameterState& slot : slots) {
    if (slot.trainable) optimizer.prepare(slot);
  }
  take_ownership();
  monitor.restart();
}

void Engine::State::assign_groups(const std::vector<Parameter>& parameters,
                                  const EngineOptions& options) {
  std::vector<std::vector<at::Tensor>> lists;
  lists.reserve(options.groups.size());
  for (const ParameterGroup& group : options.groups) lists.push_back(group.parameters);
  const auto found = membership(parameters, lists, "groups");
  size_t used = lists.size();
  for (size_t i = 0; i < slots.size(); ++i) {
    slots[i].group = found[i].value_or(lists.size());
    if (slots[i].trainable) used = std::max(used, slots[i].group + 1);
  }
  optimizer.groups.resize(std::max<size_t>(used, 1));
  for (const auto* rates : {&settings.schedule.min_rates, &settings.schedule.max_rates}) {
    if (rates->size() > 1 && rates->size() != optimizer.groups.size()) {
      fail(settings.origin, ": warmup_min_lr or warmup_max_lr lists ", rates->size(), " rates for ",
           optimizer.groups.size(), " parameter groups. Give one rate, or one for each.");
    }
  }
}

void Engine::State::place_parameters(std::vector<Parameter>& parameters,
                                     const EngineOptions& options) {
  const at::ScalarType precision = settings.precision().value_or(at::kFloat);
  const auto pinned = membership(parameters, {options.fp32_parameters}, "fp32_parameters");
  const auto final_home = [&](const Parameter& parameter) {
    ShardingSpec home = present_home(parameter, groups);
    home.groups = &groups;
    home.offloaded = settings.offload_parameters == true;
    if (pinned[&parameter - parameters.data()]) {
      home.dtype = at::kFloat;
      home.keeps_dtype = true;
    } else if (precision != at::kFloat && !home.keeps_dtype) {
      home.dtype = precision;
    }
    if (parameter.beside_statistics && (settings.buffer_dtype || precision != at::kFloat)) {
      home.dtype = settings.buffer_dtype.value_or(at::kFloat);
    }
    return home;
  };
  adopt_parameters(parameters, list_buffers(*model), groups.all, final_home);

  std::vector<PagePtr> paged;
  int64_t persistent = 0;
  for (size_t i = 0; i < slots.size(); ++i) {
    const PagePtr& page = slots[i].page = parameters[i].page;
    const bool mixed = precision != at::kFloat && settings.master_weights &&
                       at::isReducedFloatingType(page->dtype());
    slots[i].master_dtype = mixed ? at::kFloat : page->dtype();
    slot_index[page.get()] = &slots[i];
    const bool persists = page->numel() < settings.persistence_threshold && !page->home.offloaded &&
                          (persistent += page->numel()) <= settings.persistence_limit;
    (settings.stage < 3 || persists ? resident : paged).push_back(page);
  }
  agree_on(pages_of(parameters));
  settle(paged);
  make_resident(resident);
}

void Engine::State::take_ownership() {
  int64_t total = 0;
  for (ParameterState& slot : slots) {
    Page& page = *slot.page;
    page.owner = this;
    total += page.numel();
    if (!slot.trainable) continue;
    const auto marker =
        c10::make_intrusive<Page>(Page::Kind::kWithheld, Recipe(page.dtype(), page.numel()),
                                  page.shape, page.device(), page.home);
    marker->name = page.name;
    marker->undecided = false;
    slot.withheld = marker->make_tensor();
    for (const at::Tensor& leaf : slot.leaves) {
      leaf.mutable_grad().reset();
      torch::autograd::impl::set_post_acc_grad_hooks(leaf,
                                                     std::make_unique<GradientHook>(*this, slot));
    }
  }
  const int64_t window = settings.prefetch_elements.value_or(
      std::min<int64_t>(groups.device().is_cpu() ? 4'000'000 : 50'000'000, total / 4));
  prefetcher.emplace(settings.overlap ? window : 0, slots.size());
}

void Engine::State::give_back() {
  background.reset();
  for (ParameterState& slot : slots) {
    if (!slot.page) continue;
    Page& page = *slot.page;
    page.owner = nullptr;
    // Abandoned and not awaited, since the other ranks may have failed.
    page.arriving.reset();
    if (page.resident)
      page.end_residency(/*keep_whole=*/settings.stage < 3 && mesh.tensor_size() == 1);
    if (page.sharded()) evict(page);
    for (const at::Tensor& leaf : slot.leaves) {
      if (!slot.trainable) continue;
      leaf.mutable_grad().reset();
      torch::autograd::impl::set_post_acc_grad_hooks(leaf, nullptr);
    }
  }
  groups.pool->trim();
}

}  // namespace zeroshard
