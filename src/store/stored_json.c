#include "store/stored_json.h"

#include "base/file.h"
#include "base/text.h"

#define MAX_STORED_JSON (64 * KIB)
#define MAX_HEX_BYTES 32

spw_status stored_json_load(const char *path, json_t **out, spw_error *err) {
    buffer text = {0};
    spw_status status = file_load(path, MAX_STORED_JSON, &text, err);
    if (status == SPW_OK && (status = json_parse_object(buffer_slice(&text), out, err)))
        error_prefix(err, "%s is damaged", path);
    buffer_free(&text);
    TRY(status);
    json_int_t format = json_integer_value(json_object_get(*out, "format"));
    if (format == STORE_FORMAT)
        return SPW_OK;
    json_decref(*out);
    return FAIL(err, SPW_FORMAT,
                "%s has format %lld, and Sparrow %s reads format %d: it needs a newer Sparrow, or "
                "is damaged",
                path, format, spw_release(), STORE_FORMAT);
}

spw_status stored_json_write(json_t *value, buffer *text, spw_error *err) {
    text->failed |= json_object_set_new(value, "format", json_integer(STORE_FORMAT)) != 0;
    json_append(text, value, JSON_INDENT(1) | JSON_SORT_KEYS);
    buffer_put_u8(text, '\n');
    json_decref(value);
    return buffer_status(text, err);
}

bool stored_json_hex(const json_t *object, const char *key, void *out, size_t size) {
    const char *hex = json_plain_string(json_object_get(object, key));
    return hex && strlen(hex) == 2 * size && hex_decode(hex, size, out);
}

json_t *json_hex(const void *bytes, size_t size) {
    char hex[2 * MAX_HEX_BYTES + 1];
    hex_encode(bytes, min_u64(size, MAX_HEX_BYTES), hex);
    return json_string(hex);
}
