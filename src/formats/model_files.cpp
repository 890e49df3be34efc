#include "formats/model_files.h"

#include <regex>

#include <boost/algorithm/string.hpp>

#include "base/fail.h"
#include "base/process.h"

namespace zeroshard {
namespace {

/// Expands a leading `~`, `$NAME` and `${NAME}` as huggingface_hub does. No shell is involved, and
/// a name that is not set stays as it is.
std::string expand_path(std::string path) {
  if (path == "~" || path.starts_with("~/")) path.replace(0, 1, variable("HOME").value_or("~"));
  const std::regex reference(R"(\$(?:(\w+)|\{([^}]*)\}))");
  std::string expanded;
  for (std::smatch match; std::regex_search(path, match, reference); path = match.suffix().str())
    expanded += match.prefix().str() +
                variable(match.str(match[1].matched ? 1 : 2).c_str()).value_or(match.str());
  return expanded + path;
}

fs::path hub_cache() {
  for (const auto& [name, below] : {std::pair{"HF_HUB_CACHE", ""},
                                    {"HUGGINGFACE_HUB_CACHE", ""},
                                    {"HF_HOME", "hub"},
                                    {"XDG_CACHE_HOME", "huggingface/hub"},
                                    {"HOME", ".cache/huggingface/hub"}}) {
    if (const auto value = variable(name)) return fs::path(expand_path(*value)) / below;
  }
  return {};
}

std::string read_companion(const fs::path& path) { return read_file(path, int64_t{1} << 30); }

bool names_own_code(const fs::path& folder) {
  return std::ranges::any_of(
      std::array{"config.json", "tokenizer_config.json", "preprocessor_config.json"},
      [&](const char* name) {
        return fs::is_regular_file(folder / name) &&
               read_companion(folder / name).find("\"auto_map\"") != std::string::npos;
      });
}

}  // namespace

fs::path locate_model(const fs::path& source) {
  if (fs::exists(source)) return source;
  const fs::path entry =
      hub_cache() / ("models--" + boost::replace_all_copy(source.string(), "/", "--"));
  if (source.is_absolute() || !fs::exists(entry / "refs/main")) {
    fail(source, " is neither a file, a folder nor a model in the Hugging Face cache at ",
         hub_cache(), ". Check the path, or download the model with `hf download`.");
  }
  const std::string commit = boost::trim_copy(read_file(entry / "refs/main", 1024));
  check_file_name(commit, text("the revision in ", entry / "refs/main"));
  return entry / "snapshots" / commit;
}

std::string model_name(const fs::path& folder) {
  std::string path = folder.string();
  std::smatch match;
  if (!std::regex_search(path, match, std::regex("/models--([^/]+)/snapshots/[^/]+/?$")))
    return path;
  return boost::replace_all_copy(match.str(1), "--", "/");
}

fs::path model_root(const fs::path& folder) {
  const bool stands_alone = !fs::is_directory(folder) || fs::exists(folder / "config.json") ||
                            fs::exists(folder / "latest") || !companion_names(folder).empty();
  return stands_alone || !fs::is_regular_file(folder / "../latest")
             ? folder
             : fs::canonical(folder).parent_path();
}

bool holds_bytes(const fs::path& file, std::string_view bytes) {
  return fs::is_regular_file(file) && fs::file_size(file) == bytes.size() &&
         read_companion(file) == bytes;
}

std::vector<std::string> companion_names(const fs::path& folder) {
  std::vector<std::string> found;
  for (const char* name : {"generation_config.json",
                           "tokenizer.json",
                           "tokenizer_config.json",
                           "tokenizer.model",
                           "special_tokens_map.json",
                           "added_tokens.json",
                           "vocab.json",
                           "vocab.txt",
                           "merges.txt",
                           "spiece.model",
                           "sentencepiece.bpe.model",
                           "chat_template.jinja",
                           "chat_template.json",
                           "preprocessor_config.json",
                           "processor_config.json",
                           "video_preprocessor_config.json",
                           "tekken.json",
                           "tiktoken.model",
                           "source.spm",
                           "target.spm",
                           "normalizer.json"}) {
    if (fs::is_regular_file(folder / name)) found.emplace_back(name);
  }
  // A tokenizer with several chat templates, such as one for tool use, keeps the others here.
  const fs::path templates = "additional_chat_templates";
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder / templates, missing)) {
    if (entry.is_regular_file() && entry.path().extension() == ".jinja")
      found.push_back(templates / entry.path().filename());
  }
  if (!names_own_code(folder)) return found;
  // The modules that `auto_map` names may import any of their neighbours.
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (entry.is_regular_file() && name.ends_with(".py") && !name.starts_with('.'))
      found.push_back(name);
  }
  return found;
}

Files read_companions(const fs::path& folder) {
  Files files;
  for (const std::string& name : companion_names(folder))
    files[name] = read_companion(folder / name);
  return files;
}

}  // namespace zeroshard
