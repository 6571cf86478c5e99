/* The command that `follow --exec` runs after each switch. */
#pragma once

#include "base/error.h"

#define HOOK_LIMIT_MS 1800000

/* Runs `script` in sh and waits for it. Values are passed in the environment, never pasted into the
 * script. On Ctrl-C or after HOOK_LIMIT_MS, its whole process group is killed. */
spw_status hook_run(const char *script, const char *model_path, const spw_version *version,
                    spw_error *err);
