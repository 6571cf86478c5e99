#include "hub/access/identity.h"

#include "base/output.h"
#include "base/text.h"
#include "net/endpoint.h"
#include "store/stored_json.h"

#include <stdio.h>
#include <sys/stat.h>

#define PRIVATE 0600
#define MAX_CERTIFICATE_BYTES (64 * KIB)

const char *role_name(role r) {
    return r == ROLE_TRAINER ? "trainer" : "actor";
}

spw_status identity_save_private(const char *path, json_t *record, spw_error *err) {
    buffer text = {0};
    spw_status status = stored_json_write(record, &text, err);
    if (status == SPW_OK)
        status = output_replace_file(path, buffer_slice(&text), PRIVATE, err);
    buffer_free(&text);
    return status;
}

static spw_status save_tokens(const char *run, const role_tokens *tokens, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, TOKENS_FILE, err));
    json_t *record = json_pack(
        "{s:o,s:o}", role_name(ROLE_TRAINER), json_hex(&tokens->of[ROLE_TRAINER], sizeof(token)),
        role_name(ROLE_ACTOR), json_hex(&tokens->of[ROLE_ACTOR], sizeof(token)));
    return identity_save_private(path, record, err);
}

spw_status identity_create(const char *run, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, TOKENS_FILE, err));
    if (!path_exists(path)) {
        role_tokens tokens;
        TRY(random_fill(&tokens, sizeof tokens, err));
        TRY(save_tokens(run, &tokens, err));
    }
    TRY(path_join(path, run, IDENTITY_FILE, err));
    if (path_exists(path))
        return SPW_OK;
    buffer pem = {0};
    spw_status status = tls_make_identity(&pem, err);
    if (status == SPW_OK)
        status = output_replace_file(path, buffer_slice(&pem), PRIVATE, err);
    buffer_free(&pem);
    return status;
}

spw_status identity_load_certificate(const char *run, buffer *pem, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, IDENTITY_FILE, err));
    return file_load(path, MAX_CERTIFICATE_BYTES, pem, err);
}

spw_status identity_load_tokens(const char *run, role_tokens *out, spw_error *err) {
    char path[PATH_MAX];
    json_t *record;
    TRY(path_join(path, run, TOKENS_FILE, err));
    /* A parser's message would quote the file, and so a token. */
    spw_status status = stored_json_load(path, &record, err);
    if (status == SPW_IO)
        return status;
    bool sound = status == SPW_OK;
    for (role r = 0; sound && r < ROLE_COUNT; r++)
        sound = stored_json_hex(record, role_name(r), &out->of[r], sizeof(token));
    if (status == SPW_OK)
        json_decref(record);
    return sound ? SPW_OK : FAIL(err, SPW_FORMAT, "%s is damaged, or from a newer Sparrow", path);
}

static spw_status url_path(char path[PATH_MAX], const char *run, role r, spw_error *err) {
    char name[32];
    snprintf(name, sizeof name, "%s.url", role_name(r));
    return path_join(path, run, name, err);
}

spw_status identity_load_url(const char *run, role r, url *out, spw_error *err) {
    char given[PATH_MAX + 1] = "@";
    TRY(url_path(given + 1, run, r, err));
    return url_load(given, out, err);
}

static spw_status write_url(const char *run, role r, const url *u, spw_error *err) {
    char path[PATH_MAX], line[sizeof(url_text) + 1];
    TRY(url_path(path, run, r, err));
    int length = snprintf(line, sizeof line, "%s\n", url_format(u).text);
    /* Not rewriting a correct file lets a hub start on a full disk. */
    buffer old = {0};
    bool same = file_load(path, sizeof line, &old, NULL) == SPW_OK && old.size == (size_t)length &&
                memcmp(old.data, line, old.size) == 0 && chmod(path, PRIVATE) == 0;
    buffer_free(&old);
    if (same)
        return SPW_OK;
    return output_replace_file(path, (slice){(const uint8_t *)line, (size_t)length}, PRIVATE, err);
}

spw_status identity_write_urls(const char *run, const address *at, const sha256 *fingerprint,
                               const role_tokens *tokens, spw_error *err) {
    for (role r = 0; r < ROLE_COUNT; r++)
        TRY(write_url(run, r, &(url){*at, tokens->of[r], *fingerprint}, err));
    return SPW_OK;
}

spw_status identity_rotate(const char *run, role r, spw_error *err) {
    role_tokens tokens;
    TRY(identity_load_tokens(run, &tokens, err));
    TRY(random_fill(&tokens.of[r], sizeof(token), err));
    TRY(save_tokens(run, &tokens, err));
    url u;
    if (identity_load_url(run, r, &u, NULL) != SPW_OK)
        return SPW_OK; /* the hub writes it when it starts */
    u.token = tokens.of[r];
    return write_url(run, r, &u, err);
}

spw_status identity_renew_status_token(const char *run, spw_error *err) {
    char path[PATH_MAX], line[2 * sizeof(token) + 1];
    token fresh;
    TRY(path_join(path, run, STATUS_TOKEN_FILE, err));
    TRY(random_fill(&fresh, sizeof fresh, err));
    hex_encode(fresh.bytes, sizeof fresh, line);
    line[sizeof line - 1] = '\n';
    return output_replace_file(path, (slice){(const uint8_t *)line, sizeof line}, PRIVATE, err);
}

spw_status identity_load_status_token(const char *run, token *out, spw_error *err) {
    char path[PATH_MAX];
    buffer line = {0};
    TRY(path_join(path, run, STATUS_TOKEN_FILE, err));
    spw_status status = file_load(path, 2 * sizeof *out + 2, &line, err);
    if (status == SPW_OK && (line.size < 2 * sizeof *out ||
                             !hex_decode((const char *)line.data, sizeof *out, out->bytes)))
        status =
            FAIL(err, SPW_FORMAT, "%s is damaged: `sparrow rotate status` makes another", path);
    buffer_free(&line);
    return status;
}

static bool read_sessions(const json_t *record, session_list *out) {
    const json_t *contenders = json_object_get(record, "contenders");
    const size_t count = json_array_size(contenders);
    if (count >= MAX_SESSIONS || !stored_json_hex(record, "client", out->items, sizeof(uint64_t)))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!stored_json_hex(json_array_get(contenders, i), "client", &out->items[1 + i],
                             sizeof(uint64_t)))
            return false;
    out->count = 1 + count;
    return true;
}

spw_status identity_load_publishers(const char *run, session_list *out, spw_error *err) {
    char path[PATH_MAX];
    json_t *record;
    *out = (session_list){0};
    TRY(path_join(path, run, PUBLISHER_FILE, err));
    if (!path_exists(path))
        return SPW_OK;
    TRY(stored_json_load(path, &record, err));
    const bool sound = read_sessions(record, out);
    json_decref(record);
    return sound ? SPW_OK : FAIL(err, SPW_FORMAT, "%s is damaged", path);
}

spw_status identity_save_publishers(const char *run, const session_list *list, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, PUBLISHER_FILE, err));
    json_t *contenders = json_array();
    for (size_t i = 1; i < list->count; i++)
        json_array_append_new(
            contenders, json_pack("{s:o}", "client", json_hex(&list->items[i], sizeof(uint64_t))));
    json_t *record = json_pack("{s:o,s:o}", "client", json_hex(list->items, sizeof(uint64_t)),
                               "contenders", contenders);
    return identity_save_private(path, record, err);
}
