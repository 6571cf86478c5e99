/* The thread that owns the hub's copy of the weights. It checks each upload against that copy
 * before committing it, and writes anchors from it. It holds the loop's lock except while it works.
 */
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

static spw_status check_and_write(hub *h, const parcel *upload, catalog_entry *entry,
                                  spw_error *err) {
    const replica *r = &h->keeper.replica;
    spw_version *v = &entry->version;
    TRY(apply_upload(h, upload, &v->delta_bytes, err));
    v->digest = r->stats.digest;
    v->elements = r->stats.elements;
    v->changed = r->stats.changed;
    v->dense_bytes = r->stats.dense_bytes;
    TRY(file_truncate(&upload->file, v->delta_bytes, err));
    TRY(file_sync(&upload->file, err));
    return store_commit(&h->store, entry, err);
}

static void keep_upload(hub *h) {
    intake *in = &h->intake;
    replica *r = &h->keeper.replica;
    parcel *upload = in->parcel;
    catalog_entry entry = {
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
    if (status == SPW_OK && (catalog_add(&h->catalog, &entry, &why) != SPW_OK ||
                             catalog_add_file(&h->catalog, key_of_step(&entry.version),
                                              entry.version.delta_bytes, &why) != SPW_OK))
        hub_fail(h, &why);
    if (status != SPW_OK && !parcel_failed(upload))
        upload->failure = why;
    in->kept = true;
    if (h->catalog.count && !r->holds_weights) {
        error_prefix(&why, "cannot undo a failed upload, and must be started again");
        hub_fail(h, &why);
    }
}

typedef struct {
    hub *hub;
    bool urgent;
} anchor_writer;

static spw_status ask_for_room(void *context, uint64_t bytes, spw_error *err) {
    anchor_writer *w = context;
    hub *h = w->hub;
    monitor_lock(&h->loop.lock);
    spw_status status = h->loop.stopping ? FAIL(err, SPW_CANCELLED, "shutting down") : SPW_OK;
    if (status == SPW_OK && bytes > h->keeper.anchor_bytes) {
        h->keeper.anchor_bytes = bytes;
        status = delivery_make_room(h, w->urgent, err);
    }
    unlock(h);
    return status;
}

/* An urgent anchor takes the room of files that slow readers are still fetching. */
static bool anchor_head(hub *h, bool urgent) {
    keeper *k = &h->keeper;
    int64_t number = k->anchor_tried = catalog_head_number(&h->catalog);
    spw_error why;
    const spw_version head = catalog_head(&h->catalog)->version;
    uint64_t bytes = 0;
    k->anchor_bytes = retention_anchor_estimate(&h->catalog);
    spw_status status = delivery_make_room(h, urgent, &why);
    if (status == SPW_OK) {
        unlock(h);
        status = store_write_anchor(&h->store, &k->replica, &head, ask_for_room,
                                    &(anchor_writer){h, urgent}, &bytes, &why);
        monitor_lock(&h->loop.lock);
    }
    k->anchor_bytes = 0;
    if (status == SPW_OK) {
        shelf_withdraw(h, key_of_anchor(&head));
        if (catalog_add_file(&h->catalog, key_of_anchor(&head), bytes, &why) != SPW_OK)
            hub_fail(h, &why);
    } else if (status == SPW_MISMATCH) {
        hub_fail(h, &why);
    } else if (status != SPW_CANCELLED) {
        log_line(&h->log, "no anchor for version %" PRId64 ": %s", number, why.message);
    }
    return status == SPW_OK;
}

/* The copy in RAM is sound, so a new anchor makes up for any damaged file. False if the matter
 * could not be settled now. */
static bool check_suspect(hub *h) {
    const file_key key = h->keeper.suspect;
    if (!catalog_find_file(&h->catalog, key))
        return true;
    unlock(h);
    spw_error why;
    spw_status status = store_check(&h->store, key, &why);
    monitor_lock(&h->loop.lock);
    if (status != SPW_FORMAT)
        return status == SPW_OK;
    log_line(&h->log, "giving up a damaged file: %s", why.message);
    const int64_t head = catalog_head_number(&h->catalog);
    const catalog_file *anchor = catalog_anchor_for(&h->catalog, head);
    bool needed = !anchor || key.to.number > anchor->key.to.number || key_equal(&key, &anchor->key);
    /* Stopping here would lose the only sound copy. */
    if (needed && !anchor_head(h, true))
        return false;
    if (!key_is_anchor(&key) || key.to.number != head) {
        catalog_remove_file(&h->catalog, key);
        store_remove(&h->store, &(removal){.key = key}, 1);
    }
    return true;
}

void *keeper_run(void *argument) {
    hub *h = argument;
    keeper *k = &h->keeper;
    monitor_lock(&h->loop.lock);
    while (!h->loop.stopping) {
        int64_t head = catalog_head_number(&h->catalog);
        if (k->has_suspect && h->loop.now >= k->check_at) {
            if (check_suspect(h))
                k->has_suspect = false;
            else
                k->check_at = clock_ms() + REPAIR_RETRY_MS;
        } else if (k->anchor_tried != head) {
            k->anchor_tried = head;
            anchor_need due = retention_anchor_need(&h->catalog);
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
