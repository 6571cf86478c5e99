#include "checkpoint/json.h"

static spw_status check_limits(slice text, spw_error *err) {
    size_t values = 0;
    long depth = 0;
    bool quoted = false;
    for (size_t i = 0; i < text.size; i++) {
        uint8_t c = text.data[i];
        if (quoted && c == '\\')
            i++;
        else if (c == '"')
            quoted = !quoted;
        else if (!quoted) {
            bool opens = c == '[' || c == '{';
            values += opens || c == ',';
            depth += opens - (c == ']' || c == '}');
            if (depth > MAX_JSON_DEPTH || values > MAX_JSON_VALUES)
                return FAIL(err, SPW_FORMAT,
                            "the JSON is above the limit of %d values or %d levels",
                            MAX_JSON_VALUES, MAX_JSON_DEPTH);
        }
    }
    return SPW_OK;
}

spw_status json_parse_object(slice text, json_t **out, spw_error *err) {
    TRY(check_limits(text, err));
    json_error_t problem;
    *out = json_loadb(text.size ? (const char *)text.data : "", text.size,
                      JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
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
