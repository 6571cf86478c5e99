#include "hub/mirror/secrets.h"

#include "base/output.h"
#include "hub/storage/credentials.h"

#define MAX_SECRET_BYTES (4 * MIB)

static const char *const names[] = {SECRET_FILES};

static json_t *read_one(const char *run, const char *name, json_t *before) {
    char path[PATH_MAX];
    if (path_join(path, run, name, NULL) != SPW_OK || !path_exists(path))
        return NULL;
    buffer text = {0};
    json_t *now = file_load(path, MAX_SECRET_BYTES, &text, NULL) == SPW_OK && text.size
                      ? json_stringn((const char *)text.data, text.size)
                      : NULL;
    buffer_free(&text);
    if (now && (json_equal(now, before) || credential_is_sound(run, name)))
        return now;
    json_decref(now);
    return json_incref(before);
}

json_t *secrets_read(const char *run, const json_t *before) {
    json_t *secrets = json_object();
    for (size_t i = 0; secrets && i < COUNT_OF(names); i++) {
        json_t *old = json_object_get(before, names[i]), *text = read_one(run, names[i], old);
        /* A running hub goes on with the key and the tokens that it has, even if they are deleted.
         */
        const bool is_needed =
            strcmp(names[i], IDENTITY_FILE) == 0 || strcmp(names[i], TOKENS_FILE) == 0;
        json_object_set_new(secrets, names[i], text || !is_needed ? text : json_incref(old));
    }
    return secrets;
}

spw_status secrets_write(const char *run, const json_t *secrets, spw_error *err) {
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *text = json_plain_string(json_object_get(secrets, names[i]));
        char path[PATH_MAX];
        TRY(path_join(path, run, names[i], err));
        if (text)
            TRY(output_replace_file(path, (slice){(const uint8_t *)text, strlen(text)}, 0600, err));
        else
            path_remove(path);
    }
    return SPW_OK;
}

bool secrets_are_of_one_run(const json_t *a, const json_t *b) {
    return json_equal(json_object_get(a, IDENTITY_FILE), json_object_get(b, IDENTITY_FILE));
}
