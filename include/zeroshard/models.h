#pragma once

#include <zeroshard/models/language.h>
#include <zeroshard/models/model.h>
#include <zeroshard/models/vision.h>
