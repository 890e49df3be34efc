#include "formats/event_file.h"

#include <bit>
#include <chrono>

#include <boost/crc.hpp>

#include "base/fail.h"

namespace zeroshard {
namespace {

// These are the protobuf tags of the fields of TensorFlow's `Event` message that logging scalars
// needs. Each tag is one byte that holds the field's number and wire type.
constexpr char kWallTime = 0x09;
constexpr char kStep = 0x10;
constexpr char kFileVersion = 0x1a;
constexpr char kSummary = 0x2a;
constexpr char kSessionLog = 0x3a;
constexpr char kSummaryValue = 0x0a;
constexpr char kValueTag = 0x0a;
constexpr char kSimpleValue = 0x15;

template <typename Number>
std::string fixed_width(Number value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string nested(char field, const std::string& bytes) {
  return field + varint(bytes.size()) + bytes;
}

std::string with_masked_crc(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, UINT32_MAX, UINT32_MAX, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes + fixed_width<uint32_t>(std::rotr<uint32_t>(castagnoli.checksum(), 15) + 0xa282ead8);
}

double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

File create_in(const fs::path& folder) {
  if (std::error_code error; !fs::create_directories(folder, error) && error) {
    fail("cannot create ", folder, ": ", error.message(), ". Change \"tensorboard.output_path\".");
  }
  // Put the time in the file's name, because TensorBoard reads a folder's files in name order.
  return File::create(folder /
                      text("events.out.tfevents.", std::fixed, unix_seconds(), ".zeroshard"));
}

}  // namespace

EventFile::EventFile(const fs::path& folder) : file_(create_in(folder)) {
  append(0, nested(kFileVersion, "brain.Event:2"));
}

void EventFile::append(int64_t step, const std::string& fields) {
  const std::string event = kWallTime + fixed_width(unix_seconds()) + kStep + varint(step) + fields;
  const std::string record =
      with_masked_crc(fixed_width<uint64_t>(event.size())) + with_masked_crc(event);
  file_.write(size_, record);
  size_ += std::ssize(record);
}

void EventFile::write(int64_t step, const Scalars& scalars) {
  constexpr const char* kStatusStart = "\x08\x01";
  if (!std::exchange(started_, true)) append(step, nested(kSessionLog, kStatusStart));
  std::string summary;
  for (const auto& [name, value] : scalars) {
    summary += nested(kSummaryValue, nested(kValueTag, name) + kSimpleValue +
                                         fixed_width(static_cast<float>(value)));
  }
  append(step, nested(kSummary, summary));
}

}  // namespace zeroshard
