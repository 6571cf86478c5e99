#include "checkpoint/json.h"

#include <errno.h>
#include <stdlib.h>

#define PARSE_FLAGS (JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL)

/* The offset of the quote that ends the string opened at `at`; the text's size or more if none. */
static size_t string_end(slice text, size_t at) {
    for (at++; at < text.size && text.data[at] != '"'; at++)
        at += text.data[at] == '\\';
    return at;
}

spw_status json_check_limits(slice text, spw_error *err) {
    size_t values = 0;
    long depth = 0;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t c = text.data[i];
        if (c == '"')
            i = string_end(text, i);
        bool opens = c == '[' || c == '{';
        values += opens || c == ',';
        depth += opens - (c == ']' || c == '}');
        if (depth > MAX_JSON_DEPTH || values > MAX_JSON_VALUES)
            return FAIL(err, SPW_FORMAT, "the JSON is above the limit of %d values or %d levels",
                        MAX_JSON_VALUES, MAX_JSON_DEPTH);
    }
    return SPW_OK;
}

/* Replaces integers of 2^63 and above with null. Jansson refuses them, but an unknown field may
 * hold one, such as a 64-bit hash. No field that Sparrow reads does. `text` ends in a NUL. */
static void null_huge_integers(char *text, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '"')
            i = string_end((slice){(const uint8_t *)text, size}, i);
        size_t length = i < size ? strspn(text + i, "-+.eE0123456789") : 0;
        if (length == 0)
            continue;
        char *end;
        errno = 0;
        (void)strtoll(text + i, &end, 10);
        if (errno == ERANGE && end == text + i + length) {
            memset(text + i, ' ', length);
            for (size_t letter = 0; letter < 4; letter++)
                text[i + letter] = "null"[letter];
        }
        i += length - 1;
    }
}

static json_t *load(slice text, json_error_t *problem) {
    json_t *value =
        json_loadb(text.size ? (const char *)text.data : "", text.size, PARSE_FLAGS, problem);
    if (value || json_error_code(problem) != json_error_numeric_overflow)
        return value;
    buffer copy = {0};
    buffer_put(&copy, text.data, text.size);
    buffer_put_u8(&copy, '\0');
    if (!copy.failed) {
        null_huge_integers((char *)copy.data, text.size);
        value = json_loadb((const char *)copy.data, text.size, PARSE_FLAGS, problem);
    }
    buffer_free(&copy);
    return value;
}

spw_status json_parse_object(slice text, json_t **out, spw_error *err) {
    TRY(json_check_limits(text, err));
    json_error_t problem;
    *out = load(text, &problem);
    if (!*out)
        return FAIL(err, SPW_FORMAT, "bad JSON at byte %d: %s", problem.position, problem.text);
    if (json_is_object(*out))
        return SPW_OK;
    json_decref(*out);
    *out = NULL;
    return FAIL(err, SPW_FORMAT, "the JSON is not an object");
}

const char *json_plain_string(const json_t *value) {
    const char *text = json_string_value(value);
    return text && strlen(text) == json_string_length(value) ? text : NULL;
}

static int append_piece(const char *piece, size_t size, void *out) {
    buffer_put(out, piece, size);
    return ((buffer *)out)->failed ? -1 : 0;
}

void json_append(buffer *out, const json_t *value, size_t flags) {
    if (!value || json_dump_callback(value, append_piece, out, flags | JSON_ENCODE_ANY) != 0)
        out->failed = true;
}
