#include "store/stored_json.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>

#define MAX_HEX_BYTES 32

/* The seal takes the place of the object's closing line. */
#define CLOSING "\n}"
#define SEAL_START ",\n \"check\": \""
#define SEAL_END "\"" CLOSING "\n"
#define SEAL_BYTES (sizeof SEAL_START - 1 + 2 * sizeof(uint64_t) + sizeof SEAL_END - 1)

typedef struct {
    char text[SEAL_BYTES + 1];
} seal;

static seal seal_of(const uint8_t *data, size_t size) {
    seal s;
    snprintf(s.text, sizeof s.text, SEAL_START "%016" PRIx64 SEAL_END,
             (uint64_t)hash_bytes(data, size, 0));
    return s;
}

static bool has_seal(slice text) {
    return text.size > SEAL_BYTES &&
           memcmp(text.data + text.size - SEAL_BYTES, SEAL_START, sizeof SEAL_START - 1) == 0;
}

bool stored_json_is_sealed(slice text) {
    if (!has_seal(text))
        return false;
    const size_t body = text.size - SEAL_BYTES;
    return memcmp(text.data + body, seal_of(text.data, body).text, SEAL_BYTES) == 0;
}

bool stored_json_undo_flip(buffer *text) {
    if (stored_json_is_sealed(buffer_slice(text)))
        return false;
    for (size_t bit = 0; bit < 8 * text->size; bit++) {
        text->data[bit / 8] ^= (uint8_t)(1U << bit % 8);
        if (stored_json_is_sealed(buffer_slice(text)))
            return true;
        text->data[bit / 8] ^= (uint8_t)(1U << bit % 8);
    }
    return false;
}

static json_int_t format_of(const json_t *object) {
    return json_integer_value(json_object_get(object, "format"));
}

bool stored_json_is_newer(slice text) {
    json_t *object;
    if (json_parse_object(text, &object, NULL) != SPW_OK)
        return false;
    const bool newer = format_of(object) > STORE_FORMAT;
    json_decref(object);
    return newer;
}

spw_status stored_json_parse(slice text, const char *path, json_t **out, spw_error *err) {
    const spw_status status = json_parse_object(text, out, err);
    if (status != SPW_OK) {
        error_prefix(err, "%s is damaged", path);
        return status;
    }
    const json_int_t format = format_of(*out);
    json_object_del(*out, "check");
    if (format == STORE_FORMAT && (!has_seal(text) || stored_json_is_sealed(text)))
        return SPW_OK;
    json_decref(*out);
    if (format == STORE_FORMAT)
        return FAIL(err, SPW_FORMAT, "%s is damaged: its checksum is wrong", path);
    return FAIL(err, SPW_FORMAT,
                "%s has format %lld, and Sparrow %s reads format %d: it needs a newer Sparrow, or "
                "is damaged",
                path, format, spw_release(), STORE_FORMAT);
}

spw_status stored_json_load(const char *path, json_t **out, spw_error *err) {
    buffer text = {0};
    spw_status status = file_load(path, MAX_STORED_JSON, &text, err);
    if (status == SPW_OK)
        status = stored_json_parse(buffer_slice(&text), path, out, err);
    buffer_free(&text);
    return status;
}

spw_status stored_json_write(json_t *value, buffer *text, spw_error *err) {
    const size_t start = text->size;
    text->failed |= json_object_set_new(value, "format", json_integer(STORE_FORMAT)) != 0;
    json_append(text, value, JSON_INDENT(1) | JSON_SORT_KEYS);
    json_decref(value);
    TRY(buffer_status(text, err));
    text->size -= sizeof CLOSING - 1;
    buffer_put(text, seal_of(text->data + start, text->size - start).text, SEAL_BYTES);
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
