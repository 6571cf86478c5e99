/* The commands that work on a run's bucket, with no hub. */
#pragma once

#include "base/output.h"
#include "cli/args.h"

/* `number` is SPW_NO_VERSION for the newest. */
spw_status bucket_export(const arguments *args, int64_t number, pending_output *out,
                         spw_error *err);
