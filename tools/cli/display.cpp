#include "display.h"

#include <unistd.h>

#include <array>
#include <iostream>

#include <boost/format.hpp>
#include <indicators/progress_bar.hpp>

#include "base/fail.h"

namespace zeroshard::cli {

using namespace std::chrono_literals;
namespace option = indicators::option;

ProgressDisplay::ProgressDisplay(std::string title, bool shown)
    : title_(std::move(title)), shown_(shown) {}

ProgressDisplay::~ProgressDisplay() {
  if (bar_ && !bar_->is_completed()) std::cerr << '\n';
}

void ProgressDisplay::operator()(int64_t done, int64_t total, const std::string& status) {
  if (!shown_ || total <= 0) return;
  const auto now = std::chrono::steady_clock::now();
  if (::isatty(STDERR_FILENO) == 0) {
    if (done * 10 / total == tenth_ || (status.empty() && now - drawn_ < 1s)) return;
    tenth_ = done * 10 / total;
    std::cerr << text(title_, ' ', done * 100 / total, "%  ", status, '\n');
  } else if (done >= total || now - drawn_ >= 100ms) {
    if (!bar_) {
      bar_ = std::make_unique<indicators::ProgressBar>(
          option::BarWidth{16}, option::PrefixText{title_ + " "}, option::ShowPercentage{true},
          option::Stream{std::cerr});
    }
    bar_->set_option(option::PostfixText{status});
    bar_->set_progress(done * 100 / total);
  } else {
    return;
  }
  drawn_ = now;
  shown_ = done < total;
}

std::string in_units(int64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return (boost::format("%.2f %s") % amount % kUnits.at(unit)).str();
}

}  // namespace zeroshard::cli
