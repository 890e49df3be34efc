// libFuzzer targets, chosen by ZEROSHARD_FUZZ_TARGET. A reader may throw our error and nothing
// else.

#include <cstdlib>

#include <zeroshard/error.h>

#include "base/hash.h"
#include "checkpoint/manifest.h"
#include "formats/pickle.h"
#include "formats/safetensors.h"

namespace zeroshard {
namespace {

void fuzz_pickle(const std::string& bytes) { Pickle(bytes, "input").root().find("state_dict"); }

void fuzz_safetensors(const std::string& bytes) {
  if (bytes.size() < sizeof(uint64_t)) return;
  const size_t end = std::max(sizeof(uint64_t), bytes.find("} ") + 1);
  SafetensorsHeader::parse(std::string_view(bytes).substr(0, end), 0, "input").encode();
}

void fuzz_manifest(std::string bytes) {
  // With a true checksum, so that the fuzzer gets past it.
  const std::string key = "\"checksum\": \"";
  if (const size_t found = bytes.find(key); found != std::string::npos) {
    bytes.replace(found + key.size(), 16, to_hex(0));
    bytes.replace(found + key.size(), 16, to_hex(hash_bytes(bytes)));
  }
  Manifest::parse(bytes, "input").encode();
}

}  // namespace
}  // namespace zeroshard

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::string kTarget = std::getenv("ZEROSHARD_FUZZ_TARGET");
  const std::string bytes(data, data + size);
  try {
    if (kTarget == "pickle") zeroshard::fuzz_pickle(bytes);
    if (kTarget == "safetensors") zeroshard::fuzz_safetensors(bytes);
    if (kTarget == "manifest") zeroshard::fuzz_manifest(bytes);
  } catch (const zeroshard::Error&) {
    return 0;
  }
  return 0;
}
