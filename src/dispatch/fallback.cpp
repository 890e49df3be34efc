// The one dispatcher fallback. It sees every operation on a paged tensor, and every operation on a
// thread inside a scope. It sits above autograd, so it sees `linear` or `lstm` whole.

#include <ATen/ATen.h>
#include <torch/library.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/record.h"
#include "dispatch/scope.h"
#include "parameter/init_ops.h"
#include "parameter/unshard.h"

namespace zeroshard {
namespace {

using Kind = Operator::Kind;

void check_write(const Call& call, const Call::Paged& target) {
  Page& page = *target.page;
  const std::string& op = call.op.schema().name();
  if (page.writable_guards > 0) return;
  if (page.guards > 0) {
    page.write_refused = true;
    refuse_guarded_write(page.label());
  }
  if (page.owner != nullptr) {
    fail(op, " writes to ", page.label(),
         ", which an engine owns. The engine replaces torch::optim "
         "optimizers. For other changes, use a writable zs::GatheredParameters guard.");
  }
  // Optimizers may write through `data()`, which has no gradient of its own.
  const at::Tensor leaf(page.first_tensor.lock());
  if (leaf.defined() && leaf.is_leaf() && leaf.grad().defined()) {
    fail(op, " writes to ", page.label(),
         ", which is sharded and has a gradient that was not "
         "averaged over the ranks. Train with zs::Engine, and not with a torch::optim optimizer. "
         "To re-initialize it, reset its gradient first.");
  }
}

/// Gives every paged argument its data, runs the operator, and keeps what it wrote.
void run_with_data(const Call& call) {
  c10::SmallVector<PagePtr, 4> parameters;
  c10::SmallVector<PagePtr, 1> written;
  for (const auto& [tensor, page, argument] : call.paged) {
    if (page->kind() == Page::Kind::kDeferred) page->make_ordinary();
    if (!page->sharded()) {
      if (Scope::enclosing() == nullptr) page->undecided = false;
      continue;
    }
    parameters.push_back(page);
    if (page->guards == 0 && call.writes(argument)) written.push_back(page);
  }
  if (parameters.empty()) return call.run();
  for (const PagePtr& page : written) {
    if (!page->home.split) continue;
    fail(call.op.schema().name(), " would write to one slice of ", page->label(),
         " as if it were the whole. Initialize it before it is split, or write the slice inside a "
         "writable zs::GatheredParameters guard.");
  }
  if (!written.empty() && !written.front()->device().is_cpu()) {
    // A constructor written for the CPU goes on making its other tensors there.
    const PlainTensors plain;
    for (c10::IValue& value : call.arguments()) {
      if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_cpu() &&
          value.toTensor().dim() > 0 && Scope::current() != nullptr) {
        value = value.toTensor().to(written.front()->device());
      }
    }
  }
  {
    const UnshardGuard lease = UnshardGuard::for_operation(parameters);
    call.run();
    const PlainTensors plain;
    for (const PagePtr& page : written) {
      page->recipe =
          Recipe(page->dtype(), page->numel(), values_op(page->whole.narrow(0, 0, page->numel())));
      page->agreed = false;
    }
  }
  settle(written);
}

/// `parameter.set_data(replacement)` is about to happen: keep the parameter sharded through it.
void before_set_data(const at::Tensor& parameter, const at::Tensor& replacement) {
  const Page* old = Page::sharded_of(parameter);
  if (old == nullptr || Page::of(replacement) == old) return;
  if (old->owner != nullptr || old->is_open()) {
    fail("set_data or Module::to would replace ", old->label(),
         " while an engine or a guard holds "
         "it. Convert the model first, or choose the precision in the config.");
  }
  if (!replacement.is_floating_point() ||
      (replacement.device() != old->device() && !replacement.is_cpu())) {
    fail(old->label(), " is sharded on ", old->device(), " and cannot become a ",
         replacement.scalar_type(), " tensor on ", replacement.device(),
         ". Choose the device when you open the zs::ZeroInit scope.");
  }
  if (old->home.split && replacement.sizes() != old->shape) {
    fail(old->label(), " is split, and set_data cannot give it another shape. Do that first.");
  }
  ShardingSpec home = old->home;
  home.dtype = replacement.scalar_type();
  const PagePtr page = adopt(replacement, home, old->id);
  if (page->id == old->id) page->first_tensor = parameter.getIntrusivePtr();
}

/// `set_` would swap the storage of a parameter, as `torch::load` does, or alias one with no data.
bool set_as_copy(const Call& call) {
  const at::Tensor self = call.named("self").toTensor();
  const c10::IValue& source = call.named("source");
  const bool whole_tensor = source.isTensor() && call.arguments().size() == 2;
  if (whole_tensor && Page::sharded_of(source.toTensor()) != nullptr) {
    self.set_data(source.toTensor());
  } else if (const Page* page = Page::sharded_of(self)) {
    if (!whole_tensor || source.toTensor().sizes() != self.sizes()) {
      fail("set_ cannot give ", page->label(), ", of shape ", self.sizes(),
           ", another shape or a raw storage. Use copy_ with a tensor of the same shape.");
    }
    self.copy_(source.toTensor());
  } else {
    return false;
  }
  call.finish(self);
  return true;
}

void refuse_reshaping(const Call& call) {
  const at::Tensor& self = call.named("self").toTensor();
  const Page* page = Page::sharded_of(self);
  if (page == nullptr) return;
  const c10::IValue& size = call.named("size");
  if (size.isList() && size.toIntVector() == self.sizes()) return;
  fail(call.op.schema().name(), " cannot change the size or element type of ", page->label(),
       ", which is sharded. Apply it to a clone.");
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call(op, keys, *stack);
  for (const Call::Paged& paged : call.paged) notice(paged.tensor, *paged.page);

  const Kind kind = call.traits.kind;
  if (kind == Kind::kFactory) {
    const ShardingSpec* home = Scope::current();
    if (home == nullptr || !defer_factory(call, *home)) call.run();
    return;
  }
  if (call.paged.empty() || kind == Kind::kIgnoresData) {
    call.run();
    return watch_result(call);
  }
  if (kind == Kind::kDecomposes) return call.decompose();
  if (kind == Kind::kSetData) {
    before_set_data(call.arguments()[0].toTensor(), call.arguments()[1].toTensor());
    return call.run();
  }
  // cuDNN would flatten a recurrent module's weights into one whole buffer.
  if (kind == Kind::kCudnnProbe && call.paged.front().page->sharded()) return call.finish(false);
  if (kind == Kind::kSet && set_as_copy(call)) return;
  if (kind == Kind::kResize || kind == Kind::kReinterpret) refuse_reshaping(call);

  for (const Call::Paged& paged : call.paged) {
    if (paged.page->kind() == Page::Kind::kWithheld) {
      fail(op.schema().name(), " uses the gradient of ", paged.page->name,
           ", which an engine holds in shards. The engine replaces torch::optim optimizers and "
           "clip_grad_norm_. Call engine.backward(loss), and read it with engine.gradient().");
    }
    if (paged.page->sharded() && call.writes(paged.argument)) check_write(call, paged);
  }
  if (record_write(call) || derive(call)) return;
  run_with_data(call);
  watch_result(call);
}

// Never unregistered, so that paged tensors work until the process has exited.
[[maybe_unused]] const torch::Library* const kRegistration = [] {
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kDispatchKey)) {
    fail("the dispatch key ", kDispatchKey,
         " is taken, by a second copy of zeroshard or by torchdistx. "
         "Link one shared libzeroshard.");
  }
  auto* library = new torch::Library(torch::Library::IMPL, "_", kDispatchKey, __FILE__, __LINE__);
  library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
  return library;
}();

}  // namespace
}  // namespace zeroshard
