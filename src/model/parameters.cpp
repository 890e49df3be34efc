#include <zeroshard/parameters.h>

#include "base/fail.h"
#include "base/plain_tensors.h"
#include "dispatch/scope.h"
#include "model/shard_model.h"
#include "parameter/materialize.h"

namespace zeroshard {

std::optional<ShardInfo> info(const at::Tensor& tensor) {
  if (Page* page = Page::of(tensor)) notice(tensor, *page);
  const Page* page = Page::sharded_of(tensor);
  if (page == nullptr) return std::nullopt;
  return ShardInfo{.id = page->id,
                   .offset = page->range().begin,
                   .numel = page->range().size(),
                   .unsplit_shape = page->split().shape};
}

at::Tensor local_shard(const at::Tensor& parameter) {
  if (!info(parameter)) {
    fail(
        "zs::local_shard needs a sharded parameter, but this tensor is ordinary. Build it under "
        "zs::ZeroInit, or call zs::shard(module).");
  }
  const PagePtr page = Page::of(parameter)->share();
  settle(std::array{page});
  const PlainTensors plain;
  return page->local();
}

void shard(ModuleRef module) { shard_module(module.get()); }

}  // namespace zeroshard
