// Open MPI's configuration, which may name a type that only its own compiler has.
#pragma once

#if defined(__clang__) && !defined(__FLT16_MAX__)
#define _Float16 \
  short  // NOLINT(bugprone-reserved-identifier,readability-identifier-naming): only its size counts.
#endif
#include <ompi_config.h>
