/* Where a run's base model can be had: a Hugging Face repository, at one commit. */
#pragma once

#include "base/bytes.h"

#define MAX_REPOSITORY 199
#define REVISION_DIGITS 40

/* All zeros is a base that has no repository. */
typedef struct {
    char repository[MAX_REPOSITORY + 1], revision[REVISION_DIGITS + 1];
} base_origin;

/* Fails for any text that is not NAME or OWNER/NAME and a commit's hash, so that none can be taken
 * for a path or a URL. */
spw_status origin_set(base_origin *out, const char *repository, const char *revision,
                      spw_error *err);
