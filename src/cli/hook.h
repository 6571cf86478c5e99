/* The command that `follow --exec` runs after each switch. */
#pragma once

#include "base/error.h"

#define HOOK_LIMIT_MS 1800000

/* Runs `script` in sh and waits for it. What it needs comes in its environment, never in its
 * text. At Ctrl-C or the limit, it is ended with all that it started. */
spw_status hook_run(const char *script, const char *model_path, const spw_version *version,
                    spw_error *err);
