/* Holds a kernel against a naive model. It needs only libc, so that it can be cross-compiled. */
#pragma once

#include "codec/kernels/kernel.h"

/* Returns NULL, or a description of the first case that came out wrong. */
const char *kernel_first_fault(const kernel *k);
