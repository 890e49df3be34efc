#include "run_folder.h"

#include <regex>
#include <set>

#include <boost/algorithm/string/trim.hpp>

#include "base/file_kinds.h"
#include "base/notice.h"
#include "comm/environment.h"
#include "formats/model_files.h"

namespace zeroshard::cli {

std::unique_ptr<FolderLock> claim_folder(const fs::path& folder) {
  if (rank() != 0 || rehearsing()) return nullptr;
  auto claim = std::make_unique<FolderLock>(folder, Environment::read().job_name());
  require_safe_saves(folder);
  return claim;
}

void copy_companions(const ModelFlags& flags, const fs::path& folder) {
  const auto source = flags.model_folder();
  if (rank() != 0 || rehearsing() || !source) return;
  for (const auto& [name, bytes] : read_companions(*source)) {
    if (!fs::exists(folder / name)) {
      fs::create_directories((folder / name).parent_path());
      replace_file(folder / name, bytes);
    } else if (!holds_bytes(folder / name, bytes)) {
      print_notice(folder / name, " is kept, although it differs from ", *source / name,
                   ". Delete it if it belongs to another model.");
    }
  }
}

fs::path checkpoint_to_resume(const fs::path& folder) {
  const std::vector<fs::path> all = list_checkpoints(folder);
  const fs::path pointer = folder / "latest";
  if (all.empty() || !fs::is_regular_file(pointer)) return folder;
  const std::string tag =
      boost::trim_copy(std::string(utf8_text(read_file(pointer, 1024), pointer.string())));
  check_file_name(tag, text("the tag in ", pointer));
  fs::path named = folder / tag;
  if (!fs::exists(named / "manifest.json")) {
    if (speaks())
      print_notice(pointer, " names ", tag, ", which is gone, so the run goes on from ", all.back(),
                   ".");
    return all.back();
  }
  if (speaks() && !fs::equivalent(named, all.back()))
    print_notice("the run goes on from ", named, ", which ", pointer,
                 " names, and not from the newest checkpoint, ", all.back(),
                 ". To use that one, delete ", pointer, ".");
  return named;
}

void require_same_architecture(const json::object& saved, const json::object& given,
                               const fs::path& checkpoint) {
  const std::regex free_to_change(
      R"(.*(drop|dropout|_token_id|dtype)|_.*|use_cache|initializer_range|transformers_version|task_specific_params|summary_.*)");
  std::set<std::string> keys;
  for (const json::object* config : {&saved, &given}) {
    for (const auto& [key, value] : *config) keys.emplace(key);
  }
  std::vector<std::string> differences;
  for (const std::string& key : keys) {
    const auto value_in = [&](const json::object& config) {
      return config.contains(key) ? config.at(key) : json::value();
    };
    const json::value before = value_in(saved);
    const json::value now = value_in(given);
    const bool same = before.is_number() && now.is_number()
                          ? before.to_number<double>() == now.to_number<double>()
                          : before == now;
    if (!same && !std::regex_match(key, free_to_change))
      differences.push_back(text('"', key, "\" is ", before, " there and ", now, " in --model"));
  }
  if (differences.empty()) return;
  fail(checkpoint, " is another model than --model: ", listing(differences),
       ". Resume with the same config, or start a new run in another --out.");
}

}  // namespace zeroshard::cli
