/* The thread that owns the hub's copy of the weights. It checks each upload against that copy
 * before committing it, and writes anchors from it. It holds the loop's lock except while it works.
 */
#include "base/draft.h"
#include "codec/survey.h"
#include "hub/state.h"
#include "store/retention.h"
#include "sync/arrival.h"

#include <inttypes.h>

#define REPAIR_RETRY_MS 2000

static void unlock(hub *h) {
    monitor_unlock(&h->loop.lock);
    loop_wake(&h->loop);
}

static spw_status apply_upload(hub *h, const parcel *upload, uint64_t *bytes, spw_error *err) {
    if (h->intake.portions) {
        TRY(merge_portions(h, err));
        *bytes = h->intake.merged_bytes;
        return SPW_OK;
    }
    arrival in;
    TRY(arrival_start(&in, &h->loop, upload, err));
    TRY(replica_apply_records(&h->keeper.replica, &in.reader, err));
    *bytes = in.reader.file.size;
    return SPW_OK;
}

static spw_status check_and_write(hub *h, const parcel *upload, store_entry *entry,
                                  spw_error *err) {
    const replica *r = &h->keeper.replica;
    spw_version *v = &entry->version;
    TRY(apply_upload(h, upload, &v->delta_bytes, err));
    v->digest = r->stats.digest;
    v->elements = r->stats.elements;
    v->changed = r->stats.changed;
    v->dense_bytes = r->stats.dense_bytes;
    entry->bytes[store_uploaded_kind(v->number)] = v->delta_bytes;
    TRY(file_truncate(&upload->file, v->delta_bytes, err));
    TRY(file_sync(&upload->file, err));
    return store_write(&h->store, entry, err);
}

static void keep_upload(hub *h) {
    intake *in = &h->intake;
    replica *r = &h->keeper.replica;
    parcel *upload = in->parcel;
    store_entry entry = {
        .upload = upload->id,
        .version = {.size = sizeof(spw_version), .number = in->number, .step = in->taken.step}};
    if (r->holds_weights)
        entry.version.parent = r->digest;
    unlock(h);
    spw_error why;
    spw_status status = check_and_write(h, upload, &entry, &why);
    if (status == SPW_OK)
        replica_commit(r);
    replica_abort(r);
    monitor_lock(&h->loop.lock);
    if (status == SPW_OK)
        store_add(&h->store, &entry);
    else if (!parcel_failed(upload))
        upload->failure = why;
    in->kept = true;
    if (h->store.count && !r->holds_weights) {
        error_prefix(&why, "cannot undo a failed upload, and must be started again");
        hub_fail(h, &why);
    }
}

typedef struct {
    hub *hub;
    bool urgent;
    file file;
} anchor_writer;

static spw_status write_anchor_record(void *context, slice record, spw_error *err) {
    anchor_writer *w = context;
    hub *h = w->hub;
    monitor_lock(&h->loop.lock);
    spw_status status = h->loop.stopping ? FAIL(err, SPW_CANCELLED, "shutting down") : SPW_OK;
    if (status == SPW_OK && w->file.size + record.size > h->keeper.anchor_bytes) {
        h->keeper.anchor_bytes = w->file.size + record.size;
        status = delivery_make_room(h, w->urgent, err);
    }
    unlock(h);
    return status == SPW_OK ? file_append(&w->file, record.data, record.size, err) : status;
}

static spw_status write_anchor(hub *h, int64_t number, bool urgent, uint64_t *bytes,
                               spw_error *err) {
    replica *r = &h->keeper.replica;
    draft d;
    anchor_writer w = {.hub = h, .urgent = urgent};
    encoder_config config = {
        .codec = &r->codec, .next = &r->weights.manifest, .sink = {write_anchor_record, &w}};
    spw_delta_stats stats;
    TRY(draft_begin(&d, store_path(&h->store, number, STORED_ANCHOR).text, err));
    spw_status status = delta_file_create(&w.file, d.path, err);
    if (status == SPW_OK)
        status = encode_model(&config, &r->weights, &stats, err);
    if (status == SPW_OK && !digest_equal(&stats.digest, &r->digest))
        status = FAIL(err, SPW_MISMATCH, "the weights in RAM have changed by themselves");
    if (status == SPW_OK)
        status = file_sync(&w.file, err);
    if (status == SPW_OK)
        status = draft_commit(&d, err);
    *bytes = w.file.size;
    file_close(&w.file);
    draft_discard(&d, err);
    return status;
}

/* An urgent anchor takes the room of files that slow readers are still fetching. */
static bool anchor_head(hub *h, bool urgent) {
    keeper *k = &h->keeper;
    int64_t number = k->anchor_tried = store_head_number(&h->store);
    spw_error why;
    uint64_t bytes = 0;
    k->anchor_bytes = store_anchor_estimate(&h->store);
    spw_status status = delivery_make_room(h, urgent, &why);
    if (status == SPW_OK) {
        unlock(h);
        status = write_anchor(h, number, urgent, &bytes, &why);
        monitor_lock(&h->loop.lock);
    }
    k->anchor_bytes = 0;
    if (status == SPW_OK) {
        shelf_withdraw(h, number, STORED_ANCHOR);
        store_head(&h->store)->bytes[STORED_ANCHOR] = bytes;
    } else if (status == SPW_MISMATCH) {
        hub_fail(h, &why);
    } else if (status != SPW_CANCELLED) {
        log_line(&h->log, "no anchor for version %" PRId64 ": %s", number, why.message);
    }
    return status == SPW_OK;
}

static spw_status check_file(const store *s, const spw_version *v, stored_kind kind,
                             spw_error *err) {
    stored_path path = store_path(s, v->number, kind);
    delta_survey survey;
    TRY(survey_delta(path.text, &survey, err));
    bool described = digest_equal(&survey.stats.digest, &v->digest);
    survey_free(&survey);
    return described
               ? SPW_OK
               : FAIL(err, SPW_FORMAT, "%s is not the file that its record describes", path.text);
}

/* The copy in RAM is sound, so a new anchor makes up for any damaged file. False if the matter
 * could not be settled now. */
static bool check_suspect(hub *h) {
    const int64_t number = h->keeper.suspect, head = store_head_number(&h->store);
    const stored_kind kind = h->keeper.suspect_kind;
    store_entry *entry = store_find(&h->store, number);
    if (!entry || !entry->bytes[kind])
        return true;
    const spw_version version = entry->version;
    unlock(h);
    spw_error why;
    spw_status status = check_file(&h->store, &version, kind, &why);
    /* With no descriptor to spare, say, every file looks unreadable. */
    bool damaged =
        status == SPW_FORMAT || (status == SPW_IO && folder_sync(h->store.folder, NULL) == SPW_OK);
    monitor_lock(&h->loop.lock);
    if (!damaged)
        return status == SPW_OK;
    log_line(&h->log, "giving up a damaged file: %s", why.message);
    int64_t anchor = store_anchor_for(&h->store, head);
    bool needed = kind == STORED_ANCHOR ? number == anchor : number > anchor;
    /* Stopping here would lose the only sound copy. */
    if (needed && !anchor_head(h, true))
        return false;
    bool rewritten = kind == STORED_ANCHOR && number == head;
    if (!rewritten && (entry = store_find(&h->store, number)))
        store_remove_file(&h->store, entry, kind);
    return true;
}

void *keeper_run(void *argument) {
    hub *h = argument;
    keeper *k = &h->keeper;
    monitor_lock(&h->loop.lock);
    while (!h->loop.stopping) {
        int64_t head = store_head_number(&h->store);
        if (k->suspect != SPW_NO_VERSION && h->loop.now >= k->check_at) {
            if (check_suspect(h))
                k->suspect = SPW_NO_VERSION;
            else
                k->check_at = clock_ms() + REPAIR_RETRY_MS;
        } else if (k->anchor_tried != head) {
            k->anchor_tried = head;
            anchor_need due = store_anchor_need(&h->store);
            if (due != ANCHOR_NOT_DUE)
                anchor_head(h, due == ANCHOR_URGENT);
        } else if (h->intake.parcel && !h->intake.kept) {
            keep_upload(h);
        } else {
            monitor_wait(&h->loop.lock);
            continue;
        }
        loop_wake(&h->loop);
    }
    unlock(h);
    return NULL;
}
