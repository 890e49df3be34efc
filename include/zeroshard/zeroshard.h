#pragma once

#include <zeroshard/checkpoint.h>
#include <zeroshard/config.h>
#include <zeroshard/engine.h>
#include <zeroshard/error.h>
#include <zeroshard/experts.h>
#include <zeroshard/long_sequences.h>
#include <zeroshard/lora.h>
#include <zeroshard/mesh.h>
#include <zeroshard/optimizer.h>
#include <zeroshard/parameters.h>
#include <zeroshard/recompute.h>
#include <zeroshard/tensor_parallel.h>
#include <zeroshard/weights.h>
#include <zeroshard/zero_init.h>
