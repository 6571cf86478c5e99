#include "hub/mirror/recorder.h"

#include "hub/mirror/secrets.h"

#define READ_EVERY_MS 2000
#define LAST_WRITE_MS 3000

/* ---- On the worker --------------------------------------------------------------------------- */

static spw_status replaced(recorder *r, spw_error *err) {
    r->is_replaced = true;
    return FAIL(err, SPW_REFUSED,
                "another hub has taken the run over through %s, so this one stops. To take it "
                "back, start the hub on an empty folder",
                r->settings.url);
}

/* An index that is not the one last written is this hub's own, if the answer to a write was lost.
 * An older one is a stale read, and then the next write's condition fails. */
static spw_status compare(recorder *r, const s3_session *s, bucket_index *found, spw_error *err) {
    bucket_index *own = &r->index;
    const spw_status status = index_read(s, &own->tag, found, err);
    TRY(status == SPW_REFUSED ? replaced(r, err) : status);
    r->is_confirmed = own->tag.text[0] && strcmp(found->tag.text, own->tag.text) == 0;
    if (strcmp(found->tag.text, own->tag.text) == 0)
        return SPW_OK;
    const bool is_older = found->owner.epoch < own->owner.epoch &&
                          secrets_are_of_one_run(found->secrets, own->secrets);
    if (found->tag.text[0] && found->owner.process != own->owner.process && !is_older)
        return replaced(r, err);
    own->tag = found->tag;
    r->must_write = true;
    return SPW_OK;
}

static spw_status write_index(recorder *r, const s3_session *s, spw_error *err) {
    const bool was_missing = !r->index.tag.text[0];
    TRY(index_write(s, &r->index, err));
    r->must_write = false;
    r->was_emptied = was_missing;
    return SPW_OK;
}

static spw_status record(recorder *r, https_client *client, spw_error *err) {
    const s3_session session = {&r->settings, client, 0};
    /* The file may be caught half written, and the last keys then serve until the next round. */
    bucket_keys keys;
    if (bucket_keys_load(&keys, NULL) == SPW_OK)
        r->settings.keys = keys;
    json_t *secrets = secrets_read(r->state->run, r->index.secrets);
    if (!secrets)
        return FAIL_MEMORY(err);
    r->must_write |= !json_equal(secrets, r->index.secrets);
    json_decref(r->index.secrets);
    r->index.secrets = secrets;
    const spw_status written = r->must_write ? write_index(r, &session, err) : SPW_MISMATCH;
    if (written == SPW_OK || written == SPW_CANCELLED)
        return written;
    /* A bucket that is full still shows whether another hub has the run. */
    bucket_index found = {0};
    spw_error why;
    const spw_status status = compare(r, &session, &found, &why);
    index_free(&found);
    if (written != SPW_MISMATCH && !r->is_replaced)
        return written;
    TRY(status == SPW_OK ? SPW_OK : error_copy(err, &why));
    return r->must_write ? write_index(r, &session, err) : SPW_OK;
}

static void run_round(task *t) {
    recorder *r = CONTAINER_OF(t, recorder, worker.task);
    r->is_confirmed = false;
    r->failure.status = record(r, &r->worker.client, &r->failure);
    r->is_confirmed |= r->failure.status == SPW_OK;
}

/* ---- On the loop ----------------------------------------------------------------------------- */

static spw_status note_recorded(recorder *r) {
    r->stored = contents_newest(&r->index.contents);
    r->last_reserved = r->index.owner.last_reserved;
    contents_free(&r->written);
    return contents_copy(&r->written, &r->index.contents, NULL);
}

static void on_round(task *t) {
    recorder *r = CONTAINER_OF(t, recorder, worker.task);
    mirror_state *s = r->state;
    s->settings.keys = r->settings.keys;
    if (r->is_replaced) {
        loop_fail(s->loop, &r->failure);
        return;
    }
    mirror_note_outcome(s, &s->health.index, &r->failure);
    if (r->failure.status == SPW_OK && note_recorded(r) != SPW_OK)
        loop_fail(s->loop, &(spw_error){SPW_NO_MEMORY, "out of memory"});
    r->confirmed = r->is_confirmed ? r->started : r->confirmed;
    if (r->failure.status != SPW_OK)
        return;
    r->due_at = s->loop->now + READ_EVERY_MS;
    if (r->was_emptied)
        log_line(s->log, "%s had lost its " INDEX_KEY ", which is written again", s->settings.url);
    s->wants_sweep |= r->was_emptied;
    r->was_emptied = false;
}

spw_status recorder_open(recorder *r, mirror_state *s, bucket_index *written, spw_error *err) {
    *r = (recorder){.state = s, .settings = s->settings, .index = *written};
    *written = (bucket_index){0};
    if (note_recorded(r) != SPW_OK)
        return FAIL_MEMORY(err);
    return contents_copy(&s->contents, &r->index.contents, err);
}

/* False if memory ran out. */
static bool take_changes(recorder *r, int64_t last_reserved) {
    mirror_state *s = r->state;
    bucket_contents copy = {0};
    if (mirror_retire(s) != SPW_OK || contents_copy(&copy, &s->contents, NULL) != SPW_OK) {
        contents_free(&copy);
        return false;
    }
    contents_free(&r->index.contents);
    r->index.contents = copy;
    r->index.owner.last_reserved = last_reserved;
    r->index.owner.newest = storage_newest(s->storage);
    r->must_write = true;
    s->is_unrecorded = false;
    return true;
}

void recorder_tick(recorder *r) {
    mirror_state *s = r->state;
    https_worker_tick(&r->worker);
    if (r->worker.busy || s->loop->now < s->health.index.retry_at)
        return;
    const int64_t last_reserved =
        offload_last_reserved(&s->contents, storage_next_number(s->storage));
    const bool has_changes = s->is_unrecorded || last_reserved != r->index.owner.last_reserved;
    /* With no file to add, the newest number only has to be there by the next read. */
    const bool is_due = r->must_write || s->loop->now >= r->due_at;
    if (has_changes || (is_due && r->index.owner.newest != storage_newest(s->storage))) {
        if (!take_changes(r, last_reserved))
            return;
    } else if (!is_due) {
        return;
    }
    r->started++;
    https_worker_submit(&r->worker, s->loop, run_round, on_round);
}

static bool is_past(const void *deadline) {
    return clock_ms() > *(const int64_t *)deadline;
}

void recorder_close(recorder *r) {
    https_worker_close(&r->worker);
    const int64_t deadline = clock_ms() + LAST_WRITE_MS;
    https_client client = {.cancel = {is_past, &deadline}};
    if (r->state && !r->is_replaced && take_changes(r, storage_next_number(r->state->storage) - 1))
        record(r, &client, &r->failure);
    https_close(&client);
    index_free(&r->index);
    contents_free(&r->written);
}
