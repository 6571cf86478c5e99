/* Jansson, with limits on what it is given. */
#pragma once

#include "base/bytes.h"

#include <jansson.h>

/* Jansson spends about 100 bytes on a value, so this bounds its memory. */
#define MAX_JSON_VALUES 2000000
#define MAX_JSON_DEPTH 128

spw_status json_check_limits(slice text, spw_error *err);

/* Parses an object, refusing duplicate keys. The caller owns the reference. */
spw_status json_parse_object(slice text, json_t **out, spw_error *err);

/* The string, or NULL if `value` is not one or holds a NUL. */
const char *json_plain_string(const json_t *value);

/* Appends the JSON text of `value`, which may be NULL after a failed allocation. */
void json_append(buffer *out, const json_t *value, size_t flags);
