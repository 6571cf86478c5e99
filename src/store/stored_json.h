/* The small JSON files of a run's folder. Each says which format it has, and is sealed: its last
 * key is a checksum of the text before it. The first release neither writes nor reads that key. */
#pragma once

#include "checkpoint/json.h"

#define STORE_FORMAT 1
#define MAX_STORED_JSON (64 * KIB)

/* The caller owns the reference. */
spw_status stored_json_load(const char *path, json_t **out, spw_error *err);
/* The same for a file's text. The path is for messages. */
spw_status stored_json_parse(slice text, const char *path, json_t **out, spw_error *err);

/* True if the text has a checksum, and it is right. */
bool stored_json_is_sealed(slice text);
/* True if the text names a format that is later than this release's. */
bool stored_json_is_newer(slice text);
/* If flipping one bit makes the checksum right, flips it and returns true. */
bool stored_json_undo_flip(buffer *text);

/* Adds the format and the checksum, appends the text, and releases `value`, which may be NULL. */
spw_status stored_json_write(json_t *value, buffer *text, spw_error *err);

/* False unless the field is hex digits for exactly `size` bytes. */
bool stored_json_hex(const json_t *object, const char *key, void *out, size_t size);
json_t *json_hex(const void *bytes, size_t size);
