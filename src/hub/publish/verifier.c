#include "hub/publish/verifier.h"

#include "hub/publish/merge.h"
#include "net/arrival.h"

#include <assert.h>
#include <inttypes.h>

#define REPAIR_RETRY_MS 2000

spw_status verifier_open(verifier *v, storage *s, const incoming_upload *u, const logger *log,
                         uint32_t threads, spw_error *err) {
    *v = (verifier){
        .loop = s->loop, .log = log, .storage = s, .last_anchor_attempt = SPW_NO_VERSION};
    v->deriver = (deriver){.storage = s, .log = log, .upload = u, .replica = &v->replica};
    TRY(replica_open(&v->replica, threads, s->blobs.folder, err));
    return storage_load_head(s, &v->replica, err);
}

void verifier_close(verifier *v) {
    deriver_close(&v->deriver);
    replica_close(&v->replica);
}

static void request(verifier *v, void (*run)(task *t), void (*done)(task *t)) {
    assert(!v->busy);
    v->busy = true;
    v->failure.status = SPW_OK;
    v->task = (task){.run = run, .done = done};
    loop_submit(v->loop, WORKER_WEIGHTS, &v->task);
}

static verifier *finish(task *t) {
    verifier *v = CONTAINER_OF(t, verifier, task);
    v->busy = false;
    return v;
}

static void end_suspicion(verifier *v, const char *remedy) {
    storage *s = v->storage;
    if (v->damage_counted)
        damage_mended(&s->damage, damage_kind_of(&v->checked), "%s %s",
                      store_path(&s->blobs, v->checked).text, remedy);
    v->damage_counted = false;
    storage_clear_suspect(s);
}

/* ---- Uploads --------------------------------------------------------------------------------- */

static spw_status apply_upload(verifier *v, uint64_t *bytes, spw_error *err) {
    if (v->upload->portions) {
        TRY(merge_portions(v->upload, v->storage, &v->replica, err));
        *bytes = v->upload->merged_bytes;
        return SPW_OK;
    }
    arrival in;
    TRY(arrival_start(&in, v->loop, v->upload->parcel, err));
    TRY(replica_apply_records(&v->replica, &in.reader, err));
    *bytes = in.reader.file.size;
    return SPW_OK;
}

static spw_status check_and_write(verifier *v, spw_error *err) {
    const replica *r = &v->replica;
    spw_version *version = &v->entry.version;
    if (r->holds_weights)
        version->parent = r->digest;
    TRY(apply_upload(v, &version->delta_bytes, err));
    version->digest = r->stats.digest;
    version->elements = r->stats.elements;
    version->changed = r->stats.changed;
    version->dense_bytes = r->stats.dense_bytes;
    TRY(file_truncate(&v->upload->parcel->file, version->delta_bytes, err));
    TRY(file_sync(&v->upload->parcel->file, err));
    return store_commit(&v->storage->blobs, &v->entry, err);
}

static void commit_upload(task *t) {
    verifier *v = CONTAINER_OF(t, verifier, task);
    spw_error why;
    if (check_and_write(v, &why) == SPW_OK)
        replica_commit(&v->replica);
    else
        v->failure = why;
    replica_abort(&v->replica);
}

static void on_upload_done(task *t) {
    verifier *v = finish(t);
    v->upload_ended = true;
    if (v->failure.status == SPW_OK) {
        storage_add_version(v->storage, &v->entry, v->upload->parcel);
        return;
    }
    parcel_fail(v->upload->parcel, &v->failure);
    if (storage_newest(v->storage) != SPW_NO_VERSION && !v->replica.holds_weights) {
        error_prefix(&v->failure, "cannot undo a failed upload, and must be started again");
        loop_fail(v->loop, &v->failure);
    }
}

static void request_commit(verifier *v, incoming_upload *u) {
    if (!u->parcel->opened) {
        v->upload_ended = parcel_failed(u->parcel);
        v->loop->busy |= v->upload_ended;
        return;
    }
    v->upload = u;
    v->entry =
        (catalog_entry){{.size = sizeof(spw_version), .number = u->number, .step = u->offer.step},
                        u->parcel->id,
                        u->origin,
                        (uint64_t)(u->number - 1 - storage_newest(v->storage)),
                        u->offer.has_integers};
    request(v, commit_upload, on_upload_done);
}

bool verifier_take_ended_upload(verifier *v) {
    const bool ended = v->upload_ended;
    v->upload_ended = false;
    return ended;
}

/* ---- Anchors --------------------------------------------------------------------------------- */

/* Runs on the worker. Reserves room for the anchor, and waits until deletions have freed it. */
static spw_status wait_for_room(void *owner, uint64_t bytes, spw_error *err) {
    verifier *v = owner;
    storage *s = v->storage;
    spw_status status = SPW_OK;
    loop_lock(v->loop);
    if (bytes > s->reserved[WRITING_ANCHOR])
        status = storage_reserve(s, WRITING_ANCHOR, bytes, v->urgent, err);
    while (s->deletions && !v->loop->stopping)
        monitor_wait(&v->loop->lock);
    if (v->loop->stopping)
        status = FAIL(err, SPW_CANCELLED, "shutting down");
    loop_unlock_unchanged(v->loop);
    return status;
}

static void write_anchor(task *t) {
    verifier *v = CONTAINER_OF(t, verifier, task);
    spw_error why;
    if (store_write_anchor(&v->storage->blobs, &v->replica, &v->entry.version, wait_for_room, v,
                           &v->anchor_bytes, &why) != SPW_OK)
        v->failure = why;
}

static void on_anchor_done(task *t) {
    verifier *v = finish(t);
    const spw_version *head = &v->entry.version;
    const spw_status status = v->failure.status;
    storage_end_reservation(v->storage, WRITING_ANCHOR);
    if (status == SPW_OK)
        storage_add_anchor(v->storage, head, v->anchor_bytes);
    else if (status == SPW_MISMATCH)
        loop_fail(v->loop, &v->failure);
    else if (status != SPW_CANCELLED)
        log_line(v->log, "no anchor for version %" PRId64 ": %s", head->number, v->failure.message);
    if (!v->repairs)
        return;
    /* If the repair fails the hub retries later, since stopping would lose the only good copy. */
    if (status != SPW_OK) {
        v->check_at = v->loop->now + REPAIR_RETRY_MS;
        return;
    }
    const file_key written = key_of_anchor(head);
    if (!key_equal(&v->checked, &written))
        storage_discard(v->storage, v->checked);
    end_suspicion(v, "is replaced by an anchor of the weights in RAM");
}

static void request_anchor(verifier *v, bool urgent, bool repairs) {
    const catalog *c = &v->storage->catalog;
    v->entry = *catalog_head(c);
    v->last_anchor_attempt = v->entry.version.number;
    v->urgent = urgent;
    v->repairs = repairs;
    if (storage_reserve(v->storage, WRITING_ANCHOR, retention_anchor_estimate(c), urgent,
                        &v->failure) == SPW_OK)
        request(v, write_anchor, on_anchor_done);
    else
        on_anchor_done(&v->task);
}

/* ---- Damage ---------------------------------------------------------------------------------- */

static void check_file(task *t) {
    verifier *v = CONTAINER_OF(t, verifier, task);
    const spw_status status = store_check(&v->storage->blobs, v->checked, &v->failure);
    v->failure.status = status;
}

static bool head_depends_on(const catalog *c, const file_key *key) {
    const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c));
    return !anchor || key->to.number > anchor->key.to.number || key_equal(key, &anchor->key);
}

/* The weights in RAM are correct, so a new anchor can replace any damaged file. */
static void on_check_done(task *t) {
    verifier *v = finish(t);
    storage *s = v->storage;
    if (v->failure.status == SPW_FORMAT && storage_is_retired_base(s, v->checked))
        storage_doubt_base(s, &v->failure);
    /* Retention may have deleted the file while it was being read. */
    if (v->failure.status == SPW_OK || !catalog_find_file(&s->catalog, v->checked)) {
        end_suspicion(v, "is sound again, or is no longer needed");
        return;
    }
    if (v->failure.status != SPW_FORMAT) {
        v->check_at = v->loop->now + REPAIR_RETRY_MS;
        return;
    }
    if (!v->damage_counted)
        damage_found(&s->damage, damage_kind_of(&v->checked), "%s", v->failure.message);
    v->damage_counted = true;
    if (head_depends_on(&s->catalog, &v->checked)) {
        log_line(v->log, "writing an anchor from RAM: keep the hub running until it is mended");
        request_anchor(v, true, true);
        return;
    }
    storage_discard(s, v->checked);
    end_suspicion(v, "is deleted, as only older versions needed it");
}

static void derive_slice(task *t) {
    deriver_run_slice(&CONTAINER_OF(t, verifier, task)->deriver);
}

static void on_slice_done(task *t) {
    deriver_end_slice(&finish(t)->deriver);
}

void verifier_tick(verifier *v, incoming_upload *u) {
    storage *s = v->storage;
    const bool upload_waits = u->parcel && !v->upload_ended;
    deriver_tick(&v->deriver);
    if (!v->busy && s->has_suspect && v->loop->now >= v->check_at) {
        v->checked = s->suspect;
        if (catalog_find_file(&s->catalog, s->suspect) || storage_is_retired_base(s, s->suspect))
            request(v, check_file, on_check_done);
        else
            end_suspicion(v, "is no longer needed");
    }
    if (!v->busy && v->last_anchor_attempt != storage_newest(s)) {
        v->last_anchor_attempt = storage_newest(s);
        const anchor_need due = retention_anchor_need(&s->catalog);
        if (due != ANCHOR_NOT_DUE)
            request_anchor(v, due == ANCHOR_URGENT, false);
    }
    if (!v->busy && deriver_prepare(&v->deriver, upload_waits))
        request(v, derive_slice, on_slice_done);
    if (!v->busy && upload_waits && !history_is_full(&v->replica.history))
        request_commit(v, u);
}
