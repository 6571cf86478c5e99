#include "base/text.h"

#include <stdio.h>
#include <string.h>

bool text_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

bool text_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Returns the character's length in bytes, or 0 if it is malformed. */
static size_t read_character(const char *text, size_t left, uint32_t *code) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const uint8_t *bytes = (const uint8_t *)text;
    *code = bytes[0];
    if (bytes[0] < 0x80)
        return 1;
    size_t length = bytes[0] >= 0xF0 ? 4 : bytes[0] >= 0xE0 ? 3 : 2;
    if (bytes[0] < 0xC0 || bytes[0] > 0xF4 || length > left)
        return 0;
    *code &= 0x7FU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        *code = *code << 6 | (bytes[i] & 0x3FU);
    }
    bool surrogate = *code >= 0xD800 && *code <= 0xDFFF;
    return *code < smallest[length] || *code > 0x10FFFF || surrogate ? 0 : length;
}

bool text_is_utf8(const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        uint32_t code;
        size_t step = read_character(text + at, length - at, &code);
        if (step == 0 || code == 0)
            return false;
        at += step;
    }
    return true;
}

/* Controls, line separators, and the marks that reverse the direction of what follows. */
static bool is_control(uint32_t code) {
    return code < 0x20 || (code >= 0x7F && code < 0xA0) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2066 && code <= 0x2069);
}

void text_make_printable(char *text) {
    size_t length = strlen(text);
    for (size_t at = 0; at < length;) {
        uint32_t code;
        size_t step = read_character(text + at, length - at, &code);
        if (step == 0 || is_control(code))
            text[at++] = '?';
        else
            at += step;
    }
}

static const char hex_digits[] = "0123456789abcdef";

void hex_encode(const uint8_t *bytes, size_t size, char *out) {
    for (size_t i = 0; i < size; i++) {
        out[2 * i] = hex_digits[bytes[i] >> 4];
        out[2 * i + 1] = hex_digits[bytes[i] & 15];
    }
    out[2 * size] = '\0';
}

bool hex_decode(const char *hex, size_t size, uint8_t *out) {
    memset(out, 0, size);
    for (size_t i = 0; i < 2 * size; i++) {
        const char *digit = hex[i] ? strchr(hex_digits, hex[i]) : NULL;
        if (!digit)
            return false;
        out[i / 2] = (uint8_t)(out[i / 2] << 4 | (digit - hex_digits));
    }
    return true;
}

bool text_to_u64(const char *text, uint64_t *value) {
    *value = 0;
    for (const char *c = text; *c; c++)
        if (*c < '0' || *c > '9' || __builtin_mul_overflow(*value, 10, value) ||
            __builtin_add_overflow(*value, *c - '0', value))
            return false;
    return *text != '\0';
}

bytes_text human_bytes(uint64_t bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB"};
    double scaled = (double)bytes;
    size_t unit = 0;
    for (; scaled >= 999.5 && unit + 1 < sizeof units / sizeof *units; unit++)
        scaled /= 1000;
    bytes_text out;
    snprintf(out.text, sizeof out.text, "%.3g %s", scaled, units[unit]);
    return out;
}

time_left_text human_time_left(uint64_t bytes, uint64_t bytes_per_second) {
    time_left_text out = {"with nothing arriving at present"};
    if (!bytes_per_second)
        return out;
    const double seconds = (double)bytes / (double)bytes_per_second;
    snprintf(out.text, sizeof out.text, "at %s a second, with about %.0f %s left",
             human_bytes(bytes_per_second).text, seconds < 120 ? seconds : seconds / 60,
             seconds < 120 ? "s" : "min");
    return out;
}
