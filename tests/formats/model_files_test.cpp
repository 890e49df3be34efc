#include "formats/model_files.h"

#include "support/common.h"

namespace zeroshard::test {
namespace {

RANKS_TEST(Models, TheCacheIsWhereHuggingFaceHubPutsIt, 1) {
  ::setenv("HOME", scratch().c_str(), 1);
  ::setenv("PLACE", "c", 1);
  for (const char* name : {"XDG_CACHE_HOME", "HF_HOME", "HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE"})
    ::unsetenv(name);
  // Each variable takes precedence over those before it.
  for (const auto& [name, value, cache] : {std::tuple{"XDG_CACHE_HOME", "~/a", "a/huggingface/hub"},
                                           {"HF_HOME", "$HOME/b", "b/hub"},
                                           {"HUGGINGFACE_HUB_CACHE", "~/${PLACE}d", "cd"},
                                           {"HF_HUB_CACHE", "~/$ABSENT/$(x)", "$ABSENT/$(x)"}}) {
    ::setenv(name, value, 1);
    const fs::path entry = fs::path(cache) / "models--team--tiny";
    write(entry / "refs/main", "abc");
    EXPECT_EQ(locate_model("team/tiny"), scratch() / entry / "snapshots/abc") << name;
  }
}

}  // namespace
}  // namespace zeroshard::test
