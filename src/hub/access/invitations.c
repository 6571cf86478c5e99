#include "hub/access/invitations.h"

#include "base/text.h"
#include "base/thread.h"
#include "store/stored_json.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define MAX_FILE_BYTES MIB
#define LOCK_FILE "invitations.lock"
#define LOCK_PATIENCE_MS 10000
#define LOCK_POLL_US 5000

static bool is_valid_name(const char *name) {
    char shown[MAX_NAME + 1];
    snprintf(shown, sizeof shown, "%s", name);
    text_make_printable(shown);
    return name[0] && strcmp(name, shown) == 0;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(a, b);
}

const invitation *invitations_find_name(const invitation_list *list, const char *name) {
    return list->count ? bsearch(name, list->items, list->count, sizeof(invitation), compare_names)
                       : NULL;
}

const invitation *invitations_find_token(const invitation_list *list, const token *shown) {
    for (size_t i = 0; i < list->count; i++)
        if (token_equal(&list->items[i].token, shown))
            return &list->items[i];
    return NULL;
}

void invitations_free(invitation_list *list) {
    free(list->items);
    *list = (invitation_list){0};
}

/* ---- The file -------------------------------------------------------------------------------- */

static spw_status read_list(const json_t *record, invitation_list *out, spw_error *err) {
    json_t *tokens = json_object_get(record, "tokens");
    if (!json_is_object(tokens) || json_object_size(tokens) > MAX_INVITATIONS)
        return SPW_FORMAT;
    out->items = calloc(json_object_size(tokens) + 1, sizeof *out->items);
    if (!out->items)
        return FAIL_MEMORY(err);
    for (void *at = json_object_iter(tokens); at; at = json_object_iter_next(tokens, at)) {
        const char *name = json_object_iter_key(at);
        invitation *next = &out->items[out->count++];
        if (!is_valid_name(name) || !stored_json_hex(tokens, name, &next->token, sizeof(token)))
            return SPW_FORMAT;
        memcpy(next->name, name, strlen(name) + 1);
    }
    qsort(out->items, out->count, sizeof *out->items, compare_names);
    return SPW_OK;
}

spw_status invitations_load(const char *run, invitation_list *out, spw_error *err) {
    char path[PATH_MAX];
    *out = (invitation_list){0};
    TRY(path_join(path, run, INVITATIONS_FILE, err));
    if (access(path, F_OK) != 0 && errno == ENOENT)
        return SPW_OK;
    buffer text = {0};
    json_t *record;
    spw_status status = file_load(path, MAX_FILE_BYTES, &text, err);
    /* A parser's message would quote the file, and so a token. */
    if (status == SPW_OK &&
        !(status = stored_json_parse(buffer_slice(&text), path, &record, NULL))) {
        status = read_list(record, out, err);
        json_decref(record);
    }
    buffer_free(&text);
    if (status == SPW_OK)
        return SPW_OK;
    invitations_free(out);
    if (status == SPW_IO)
        return status;
    if (status == SPW_NO_MEMORY)
        return FAIL_MEMORY(err);
    return FAIL(err, SPW_FORMAT,
                "%s is damaged, or from a newer Sparrow: deleting it revokes every invitation",
                path);
}

/* Saves the list with `name` set to `given`, or without it if that is NULL. */
static spw_status save_with(const char *run, const invitation_list *list, const char *name,
                            const token *given, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, INVITATIONS_FILE, err));
    json_t *tokens = json_object();
    bool failed = given && json_object_set_new(tokens, name, json_hex(given, sizeof *given));
    for (size_t i = 0; i < list->count; i++) {
        const invitation *kept = &list->items[i];
        if (strcmp(kept->name, name) != 0)
            failed |=
                json_object_set_new(tokens, kept->name, json_hex(&kept->token, sizeof(token))) != 0;
    }
    if (!failed)
        return identity_save_private(path, json_pack("{s:o}", "tokens", tokens), err);
    json_decref(tokens);
    return FAIL_MEMORY(err);
}

/* ---- Changes --------------------------------------------------------------------------------- */

/* Without the lock, an invitation made at the same moment could undo a revocation. */
static spw_status begin_change(const char *run, const char *name, file *lock, invitation_list *list,
                               spw_error *err) {
    if (!is_valid_name(name))
        return FAIL(err, SPW_INVALID, "an invitation's name is 1 to %d bytes of printable UTF-8",
                    MAX_NAME);
    /* Loading the tokens checks that this is a run's folder. */
    TRY(identity_load_tokens(run, &(role_tokens){0}, err));
    char path[PATH_MAX];
    TRY(path_join(path, run, LOCK_FILE, err));
    TRY(file_reopen(lock, path, err));
    const int64_t deadline = clock_ms() + LOCK_PATIENCE_MS;
    while (flock(lock->fd, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return FAIL_ERRNO(err, SPW_IO, "cannot lock %s", path);
        if (clock_ms() > deadline)
            return FAIL(err, SPW_TIMEOUT, "another invite or revoke has held %s for %d seconds",
                        path, LOCK_PATIENCE_MS / 1000);
        usleep(LOCK_POLL_US);
    }
    return invitations_load(run, list, err);
}

static spw_status add(const char *run, const invitation_list *list, const char *name, url *out,
                      spw_error *err) {
    if (identity_load_url(run, ROLE_ACTOR, out, err) != SPW_OK) {
        error_prefix(err, "the hub's address is not known until it has started on this folder");
        return SPW_IO;
    }
    const invitation *known = invitations_find_name(list, name);
    if (known) {
        out->token = known->token;
        return SPW_OK;
    }
    if (list->count == MAX_INVITATIONS)
        return FAIL(err, SPW_REFUSED, "the run has its limit of %d invitations: revoke some",
                    MAX_INVITATIONS);
    TRY(random_fill(&out->token, sizeof out->token, err));
    return save_with(run, list, name, &out->token, err);
}

spw_status invitations_add(const char *run, const char *name, url *out, spw_error *err) {
    file lock = {0};
    invitation_list list = {0};
    spw_status status = begin_change(run, name, &lock, &list, err);
    if (status == SPW_OK)
        status = add(run, &list, name, out, err);
    invitations_free(&list);
    file_close(&lock);
    return status;
}

spw_status invitations_remove(const char *run, const char *name, spw_error *err) {
    file lock = {0};
    invitation_list list = {0};
    spw_status status = begin_change(run, name, &lock, &list, err);
    if (status == SPW_OK && !invitations_find_name(&list, name))
        status =
            FAIL(err, SPW_INVALID,
                 "there is no invitation \"%s\": `sparrow status` shows each follower's", name);
    if (status == SPW_OK)
        status = save_with(run, &list, name, NULL, err);
    invitations_free(&list);
    file_close(&lock);
    return status;
}
