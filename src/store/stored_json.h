/* The small JSON files of a run's folder. Each says which format it has. */
#pragma once

#include "checkpoint/json.h"

#define STORE_FORMAT 1

/* The caller owns the reference. */
spw_status stored_json_load(const char *path, json_t **out, spw_error *err);

/* Adds the format, appends the text, and releases `value`, which may be NULL. */
spw_status stored_json_write(json_t *value, buffer *text, spw_error *err);

/* False unless the field is hex digits for exactly `size` bytes. */
bool stored_json_hex(const json_t *object, const char *key, void *out, size_t size);
json_t *json_hex(const void *bytes, size_t size);
