#pragma once

#include <zeroshard/config.h>

#include "config/settings.h"

namespace zeroshard {

/// `settings` with every value that training needs: the three batch sizes, the rate, the schedule's
/// lengths and the precision. A config that gives no batch size leaves those two empty.
Settings resolve(Settings settings, const AutoValues& given, int data_ranks);

}  // namespace zeroshard
