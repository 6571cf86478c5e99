#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

bool text_ends_with(const char *text, const char *suffix);
bool text_starts_with(const char *text, const char *prefix);

/* True for well-formed UTF-8 without NUL. */
bool text_is_utf8(const char *text, size_t length);

/* Replaces control characters and broken UTF-8 with '?', so that names which came from a file or
 * a peer cannot drive a terminal or forge a log line. */
void text_make_printable(char *text);

/* `out` takes 2 * size + 1 characters. */
void hex_encode(const uint8_t *bytes, size_t size, char *out);

/* Reads exactly 2 * size digits. */
bool hex_decode(const char *hex, size_t size, uint8_t *out);

/* Accepts only decimal digits. False for a sign, a space or an overflow. */
bool text_to_u64(const char *text, uint64_t *value);

/* Returned by value, so that `human_bytes(n).text` can be an argument. */
typedef struct {
    char text[24];
} bytes_text;

bytes_text human_bytes(uint64_t bytes);

typedef struct {
    char text[64];
} time_left_text;

/* As in "at 12.5 MB a second, with about 3 min left". */
time_left_text human_time_left(uint64_t bytes, uint64_t bytes_per_second);
