#include "hub/mirror/claim.h"

#include "base/output.h"
#include "delivery/offload.h"
#include "hub/access/identity.h"
#include "hub/mirror/restore.h"
#include "hub/mirror/secrets.h"
#include "store/stored_json.h"

#include <inttypes.h>

#define PROBE_KEY "probe"
/* A live hub writes the index for each version, and so may get in between a read and a write. */
#define MOST_CONFLICTS 100

/* ---- The folder ------------------------------------------------------------------------------ */

static spw_status save_note(const bucket_claim *c, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, c->run, CLAIM_FILE, err));
    return identity_save_private(path,
                                 json_pack("{s:o,s:b}", "folder",
                                           json_hex(&c->folder, sizeof c->folder), "restoring",
                                           c->is_restoring),
                                 err);
}

static spw_status load_note(bucket_claim *c, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, c->run, CLAIM_FILE, err));
    c->is_new = !path_exists(path);
    if (c->is_new)
        return random_fill(&c->folder, sizeof c->folder, err);
    buffer text = {0};
    json_t *note = NULL;
    spw_status status = file_load(path, MAX_STORED_JSON, &text, err);
    if (status == SPW_OK) {
        stored_json_undo_flip(&text);
        status = stored_json_parse(buffer_slice(&text), path, &note, err);
    }
    buffer_free(&text);
    if (status == SPW_OK) {
        c->is_restoring = json_is_true(json_object_get(note, "restoring"));
        status = stored_json_hex(note, "folder", &c->folder, sizeof c->folder)
                     ? SPW_OK
                     : FAIL(err, SPW_FORMAT, "%s is damaged", path);
        json_decref(note);
    }
    if (status == SPW_FORMAT)
        error_prefix(err, "start the hub on an empty folder, to resume from the bucket");
    return status;
}

static bool has_file(const bucket_claim *c, const char *name) {
    char path[PATH_MAX];
    return path_join(path, c->run, name, NULL) == SPW_OK && path_exists(path);
}

static bool holds_run(const bucket_claim *c) {
    char versions[PATH_MAX];
    return !c->is_restoring && (has_file(c, IDENTITY_FILE) || has_file(c, TOKENS_FILE) ||
                                (path_join(versions, c->run, VERSIONS_FOLDER, NULL) == SPW_OK &&
                                 folder_check_vacant(versions, NULL) != SPW_OK));
}

/* ---- The bucket ------------------------------------------------------------------------------ */

/* Nothing deletes the probe, so hubs that start together do not disturb each other's. */
static spw_status check_conditional_writes(const s3_session *s, spw_error *err) {
    static const s3_tag absent = {""}, wrong = {"\"00000000000000000000000000000000\""};
    static const struct {
        const s3_tag *condition;
        const char *header;
    } tries[] = {{&absent, "If-None-Match"}, {&wrong, "If-Match"}};
    const slice body = {(const uint8_t *)"\n", 1};
    TRY(s3_put(s, PROBE_KEY, body, NULL, NULL, err));
    for (size_t i = 0; i < COUNT_OF(tries); i++) {
        const spw_status status = s3_put(s, PROBE_KEY, body, tries[i].condition, NULL, err);
        if (status == SPW_OK)
            return FAIL(err, SPW_REFUSED,
                        "it does not honour conditional writes (%s), so it could not keep a second "
                        "hub out: use a store that does",
                        tries[i].header);
        if (status != SPW_MISMATCH)
            return status;
    }
    return SPW_OK;
}

static spw_status check_owner(const bucket_claim *c, const bucket_index *index, spw_error *err) {
    if (!index->tag.text[0] || index->owner.folder == c->folder)
        return SPW_OK;
    return FAIL(
        err, SPW_REFUSED,
        "%s. To take its run over, start the hub on an empty folder. To keep the run in "
        "%s, give it another prefix",
        c->is_new ? "it holds a run that this folder's hub did not put there"
                  : "another hub has taken the run over, or this folder began with another prefix",
        c->run);
}

static void drop_files_after(bucket_contents *c, int64_t number) {
    while (c->count && c->files[c->count - 1].entry.version.number > number)
        c->count--;
}

/* ---- Taking over ----------------------------------------------------------------------------- */

static spw_status check_whole(const bucket_index *index, spw_error *err) {
    if (contents_newest(&index->contents) != SPW_NO_VERSION || index->owner.newest <= 0)
        return SPW_OK;
    return FAIL(err, SPW_REFUSED,
                "its run had reached version %" PRId64
                ", but no whole version came here. Start the run's own hub, or begin a new run "
                "under another prefix",
                index->owner.newest);
}

/* The last hub may have used every number that it reserved, while the bucket was out of its reach.
 */
static spw_status write_takeover(const bucket_claim *c, bucket_index *index, spw_error *err) {
    TRY(rebuild_read_index(&c->session, index, err));
    TRY(check_whole(index, err));
    bucket_owner *o = &index->owner;
    const int64_t newest = contents_newest(&index->contents);
    if (o->folder == c->folder)
        return SPW_OK;
    const int64_t first_free = newest == SPW_NO_VERSION ? 0 : o->last_reserved + 1;
    *o = (bucket_owner){o->epoch + 1, 0, c->folder, first_free, first_free - 1, o->newest};
    drop_files_after(&index->contents, newest);
    return index_write(&c->session, index, err);
}

static spw_status too_many_conflicts(spw_error *err) {
    return FAIL(err, SPW_REFUSED,
                "another hub wrote " INDEX_KEY " first, %d times in a row: stop that hub",
                MOST_CONFLICTS);
}

/* The last hub goes on until the download is done, and so also if that fails. */
static spw_status take_over(bucket_claim *c, restore *r, bucket_index *index, spw_error *err) {
    TRY(restore_update(r, &index->contents, err));
    spw_status status = SPW_MISMATCH;
    for (int tries = 0; status == SPW_MISMATCH && tries < MOST_CONFLICTS; tries++)
        status = write_takeover(c, index, err);
    TRY(status == SPW_MISMATCH ? too_many_conflicts(err) : status);
    TRY(restore_update(r, &index->contents, err));
    TRY(secrets_write(c->run, index->secrets, err));
    const int64_t newest = contents_newest(&index->contents);
    if (index->owner.newest > newest && newest != SPW_NO_VERSION)
        log_line(c->log,
                 "the last hub had reached version %" PRId64
                 ", but the bucket has only version %" PRId64,
                 index->owner.newest, newest);
    log_line(c->log, "took the run over from %s; its next version is number %" PRId64,
             c->session.settings->url, index->owner.first_free);
    c->is_restoring = c->is_new = false;
    return save_note(c, err);
}

static spw_status restore_run(bucket_claim *c, bucket_index *index, spw_error *err) {
    char versions[PATH_MAX];
    TRY(check_whole(index, err));
    TRY(path_join(versions, c->run, VERSIONS_FOLDER, err));
    /* A folder that was emptied has lost what it knew of the numbers that it gave. */
    if (!c->is_restoring)
        TRY(random_fill(&c->folder, sizeof c->folder, err));
    c->is_restoring = true;
    TRY(save_note(c, err));
    path_remove(versions);
    TRY(folder_create(versions, 0777, err));
    log_line(c->log, "resuming the run in %s", c->session.settings->url);
    restore r;
    spw_status status = restore_open(&r, &c->session, versions, c->threads, c->log, err);
    if (status == SPW_OK)
        status = take_over(c, &r, index, err);
    restore_close(&r);
    return status;
}

static spw_status prepare(bucket_claim *c, bucket_index *index, spw_error *err) {
    TRY(load_note(c, err));
    TRY(check_conditional_writes(&c->session, err));
    TRY(index_read(&c->session, NULL, index, err));
    if (!index->tag.text[0] && c->is_restoring)
        return FAIL(err, SPW_REFUSED,
                    "it holds no run, and %s has only a part of one: delete that folder", c->run);
    if (!index->tag.text[0] && !holds_run(c))
        log_line(c->log, "%s holds no run, so a new one begins", c->session.settings->url);
    return index->tag.text[0] && !holds_run(c) ? restore_run(c, index, err)
                                               : check_owner(c, index, err);
}

spw_status claim_prepare(bucket_claim *c, spw_error *err) {
    bucket_index index = {0};
    const spw_status status = prepare(c, &index, err);
    index_free(&index);
    return status;
}

/* ---- Going on -------------------------------------------------------------------------------- */

static spw_status write_start(const bucket_claim *c, storage *s, bucket_index *index,
                              spw_error *err) {
    TRY(index_read(&c->session, NULL, index, err));
    TRY(check_owner(c, index, err));
    if (contents_newest(&index->contents) > storage_newest(s))
        return FAIL(err, SPW_REFUSED,
                    "it has version %" PRId64
                    ", which %s lacks. Start the hub on an empty folder, to resume from the bucket",
                    contents_newest(&index->contents), c->run);
    drop_files_after(&index->contents, storage_newest(s));
    bucket_owner *o = &index->owner;
    /* An older copy of the folder does not know which numbers the original went on to use. */
    const bool is_older =
        index->tag.text[0] && o->newest > storage_newest(s) && storage_newest(s) != SPW_NO_VERSION;
    s->first_free = is_older ? o->last_reserved + 1 : o->first_free;
    *o = (bucket_owner){o->epoch + 1,
                        0,
                        c->folder,
                        s->first_free,
                        offload_last_reserved(&index->contents, storage_next_number(s)),
                        storage_newest(s)};
    TRY(random_fill(&o->process, sizeof o->process, err));
    json_decref(index->secrets);
    index->secrets = secrets_read(c->run, NULL);
    return index_write(&c->session, index, err);
}

spw_status claim_confirm(bucket_claim *c, storage *s, bucket_index *out, spw_error *err) {
    if (c->is_new)
        TRY(save_note(c, err));
    spw_status status = SPW_MISMATCH;
    for (int tries = 0; status == SPW_MISMATCH && tries < MOST_CONFLICTS; tries++)
        status = write_start(c, s, out, err);
    return status == SPW_MISMATCH ? too_many_conflicts(err) : status;
}
