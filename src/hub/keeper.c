/* The thread that owns the hub's copy of the weights. It checks each upload against that copy
 * before committing it, and writes anchors from it. It holds the loop's lock except while it works.
 */
#include "base/draft.h"
#include "codec/survey.h"
#include "hub/state.h"
#include "store/retention.h"
#include "sync/arrival.h"

#include <inttypes.h>

static void unlock(hub *h) {
    monitor_unlock(&h->loop.lock);
    loop_wake(&h->loop);
}

static spw_status check_and_write(hub *h, const parcel *upload, store_entry *entry,
                                  spw_error *err) {
    replica *r = &h->keeper.replica;
    arrival in;
    TRY(arrival_start(&in, &h->loop, upload, err));
    TRY(replica_apply_records(r, &in.reader, err));
    spw_version *v = &entry->version;
    v->digest = r->stats.digest;
    v->elements = r->stats.elements;
    v->changed = r->stats.changed;
    v->dense_bytes = r->stats.dense_bytes;
    v->delta_bytes = entry->bytes[store_uploaded_kind(v->number)] = in.reader.file.size;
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
    file file;
} anchor_writer;

static spw_status write_anchor_record(void *context, slice record, spw_error *err) {
    anchor_writer *w = context;
    hub *h = w->hub;
    monitor_lock(&h->loop.lock);
    spw_status status = h->loop.stopping ? FAIL(err, SPW_CANCELLED, "shutting down") : SPW_OK;
    if (status == SPW_OK && w->file.size + record.size > h->keeper.anchor_bytes) {
        h->keeper.anchor_bytes = w->file.size + record.size;
        status = delivery_make_room(h, false, err);
    }
    unlock(h);
    return status == SPW_OK ? file_append(&w->file, record.data, record.size, err) : status;
}

static spw_status write_anchor(hub *h, int64_t number, uint64_t *bytes, spw_error *err) {
    replica *r = &h->keeper.replica;
    draft d;
    anchor_writer w = {.hub = h};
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

/* An anchor can wait for a slow reader, unless it is needed to replace a damaged file. */
static bool anchor_head(hub *h, bool urgent) {
    keeper *k = &h->keeper;
    int64_t number = k->anchor_tried = store_head_number(&h->store);
    spw_error why;
    uint64_t bytes = 0;
    k->anchor_bytes = store_anchor_estimate(&h->store);
    spw_status status = delivery_make_room(h, urgent, &why);
    if (status == SPW_OK) {
        unlock(h);
        status = write_anchor(h, number, &bytes, &why);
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

/* The copy in RAM is sound, so a new anchor makes up for any damaged file. */
static void check_suspect(hub *h) {
    keeper *k = &h->keeper;
    const int64_t number = k->suspect, head = store_head_number(&h->store);
    const stored_kind kind = k->suspect_kind;
    unlock(h);
    delta_survey survey;
    spw_error why;
    spw_status status = survey_delta(store_path(&h->store, number, kind).text, &survey, &why);
    if (status == SPW_OK)
        survey_free(&survey);
    monitor_lock(&h->loop.lock);
    store_entry *entry = store_find(&h->store, number);
    if ((status == SPW_FORMAT || status == SPW_IO) && entry && entry->bytes[kind]) {
        log_line(&h->log, "replacing a damaged file with a new anchor: %s", why.message);
        int64_t anchor = store_anchor_for(&h->store, head);
        bool needed = kind == STORED_ANCHOR ? number == anchor : number > anchor;
        if (needed && !anchor_head(h, true))
            hub_fail(h, &why);
        else if (!(kind == STORED_ANCHOR && number == head) &&
                 (entry = store_find(&h->store, number)))
            store_remove_file(&h->store, entry, kind);
    }
    k->suspect = SPW_NO_VERSION;
}

void *keeper_run(void *argument) {
    hub *h = argument;
    keeper *k = &h->keeper;
    monitor_lock(&h->loop.lock);
    while (!h->loop.stopping) {
        int64_t head = store_head_number(&h->store);
        if (k->suspect != SPW_NO_VERSION) {
            check_suspect(h);
        } else if (k->anchor_tried != head) {
            k->anchor_tried = head;
            if (store_wants_anchor(&h->store))
                anchor_head(h, false);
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
