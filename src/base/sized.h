/* Public structs carry their size, so that programs built against any release keep working. */
#pragma once

#include "base/bytes.h"

/* Copies the caller's struct into `ours`. Fields that the caller does not know become zero. */
spw_status sized_read(void *ours, size_t our_size, const void *theirs, spw_error *err);

/* Fills as much of the caller's struct, if there is one, as its size covers. */
void sized_write(void *theirs, const void *ours, size_t our_size);
