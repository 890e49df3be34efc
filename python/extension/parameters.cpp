// Scopes, guards and questions about single tensors.

#include <c10/util/ScopeExit.h>

#include <zeroshard/zero_init.h>

#include "adapters/lora.h"
#include "base/plain_tensors.h"
#include "binding/binding.h"
#include "extension.h"
#include "model/direct_access.h"

namespace zeroshard::python {
namespace {

/// Holds an object whose lifetime is a C++ scope, and ends it where a `with` block ends. Python
/// destroys its own objects too late for that.
class Block {
 public:
  template <typename T, typename... Arguments>
  static std::unique_ptr<Block> of(const Arguments&... arguments) {
    auto block = std::make_unique<Block>();
    // No smart pointer may hold the object, because a guard's destructor can throw.
    block->end_ = [object = new T(arguments...)] { delete object; };
    return block;
  }

  /// If the block has `failed`, the object ends as it would while a C++ exception unwinds.
  void end(bool failed) {
    const std::function<void()> destroy = std::exchange(end_, nullptr);
    if (!destroy) return;
    if (!failed) return destroy();
    struct Unwinding {};
    try {
      const auto at_exit = c10::make_scope_exit(destroy);
      throw Unwinding();          // NOLINT(hicpp-exception-baseclass)
    } catch (const Unwinding&) {  // NOLINT(bugprone-empty-catch): Python has the real exception.
    }
  }

 private:
  std::function<void()> end_;
};

std::unique_ptr<Block> open_scope(const std::optional<Config>& config, std::optional<Mesh> mesh,
                                  std::optional<at::Device> device,
                                  std::optional<at::ScalarType> dtype, bool follows_rank_0) {
  return Block::of<binding::DeclaringScope>(config, InitOptions{std::move(mesh), device, dtype},
                                            follows_rank_0);
}

}  // namespace

void bind_parameters(py::module_& module) {
  using Tensors = std::vector<at::Tensor>;
  using Lister = std::function<NamedTensors()>;
  py::class_<LinearLayer>(module, "LinearLayer")
      .def(py::init<std::string, at::Tensor, bool, bool, decltype(LinearLayer::add_weight),
                    decltype(LinearLayer::is_training), decltype(LinearLayer::is_read_directly)>());
  module.def("names_a_head", &names_a_head);
  py::class_<Published>(module, "Published")
      .def(py::init<std::string, decltype(Published::files), decltype(Published::tokenizer),
                    decltype(Published::call)>());
  py::class_<ModelLibrary>(module, "ModelLibrary")
      .def(py::init<decltype(ModelLibrary::publish), decltype(ModelLibrary::convert),
                    decltype(ModelLibrary::origins), bool>());
  py::class_<ModelView>(module, "ModelView")
      .def(py::init<Lister, Lister, Lister, decltype(ModelView::linear_layers),
                    decltype(ModelView::kept_in_fp32), Lister, decltype(ModelView::set_extra_state),
                    ModelLibrary, std::string>());
  py::class_<LoraOptions>(module, "LoraOptions")
      .def(py::init<int64_t, std::optional<double>, double, std::vector<std::string>>());
  module.def("add_lora", py::overload_cast<const ModelView&, const LoraOptions&>(add_lora),
             Blocks());
  module.def("load_lora",
             py::overload_cast<const ModelView&, const std::filesystem::path&>(load_lora),
             Blocks());

  py::class_<Block>(module, "Block").def("end", &Block::end, Blocks());
  module.def("open_scope", open_scope, Blocks());
  module.def("pause", &Block::of<ZeroInit::Pause>);
  module.def("gather", &Block::of<GatheredParameters, Tensors, std::optional<int>>, Blocks());
  module.def("hold_weights", &Block::of<HoldWeights, Tensors>, Blocks());
  module.def("keep_weights", &Block::of<KeepWeights>, Blocks());
  module.def("one_operation", &Block::of<OneOperation, Tensors>, Blocks());
  module.def("current_mesh", ZeroInit::current_mesh, Blocks());
  module.def("in_scope", binding::in_scope);
  module.def("is_paused", binding::is_paused);

  py::class_<ShardInfo>(module, "ShardInfo")
      .def_readonly("id", &ShardInfo::id)
      .def_readonly("offset", &ShardInfo::offset)
      .def_readonly("numel", &ShardInfo::numel)
      .def_readonly("unsplit_shape", &ShardInfo::unsplit_shape)
      .def_readonly("bytes", &ShardInfo::bytes);
  module.def("info", info, Blocks());
  module.def("local_shard", local_shard, Blocks());
  module.def("is_quantized", binding::is_quantized);
  module.def("whole_master", binding::whole_master, Blocks());
  module.def("shard", binding::shard, Blocks());
  module.def("declare_parameter", binding::declare_parameter, Blocks());
  py::class_<binding::MappedFiles>(module, "MappedFiles")
      .def(py::init<std::vector<std::filesystem::path>>())
      .def("read_later", &binding::MappedFiles::read_later, Blocks());
  module.def("holds_codes", binding::holds_codes, Blocks());
  module.def("names_decoded_format", binding::names_decoded_format);
  module.def("read_quantized_later", binding::read_quantized_later, Blocks());
  module.def("finish_loading", binding::finish_loading, Blocks());

  py::class_<RoutedTokens>(module, "RoutedTokens")
      .def("rows", &RoutedTokens::rows)
      .def("experts", &RoutedTokens::experts, Blocks())
      .def("linear", &RoutedTokens::linear, Blocks());
  module.def("run_experts", run_experts, Blocks());
  module.def("suits_run_experts", binding::suits_run_experts);

  py::enum_<DataAccess>(module, "Access")
      .value("ORDINARY", DataAccess::kOrdinary)
      .value("GATHERED", DataAccess::kGathered)
      .value("SHARDED", DataAccess::kSharded)
      .value("GRADIENT", DataAccess::kGradient);
  module.def("prepare_access", prepare_access, Blocks());
  module.def("is_intercepted", [](py::handle tensor) {
    return tensor.cast<at::Tensor>().key_set().has(kDispatchKey);
  });
}

}  // namespace zeroshard::python
