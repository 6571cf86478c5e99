/* A run's key, tokens and publishers, as the bucket's index holds them. Each call can block. */
#pragma once

#include "checkpoint/json.h"

/* A file that is damaged keeps the text that it has in `before`, which may be NULL. The result is
 * NULL if memory ran out. */
json_t *secrets_read(const char *run, const json_t *before);
spw_status secrets_write(const char *run, const json_t *secrets, spw_error *err);
/* Whether both have the same key. */
bool secrets_are_of_one_run(const json_t *a, const json_t *b);
