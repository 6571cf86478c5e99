#include "hub/publish/deriver.h"

#include "base/text.h"
#include "codec/gradual.h"
#include "delivery/joining.h"

#include <inttypes.h>
#include <stdlib.h>

#define REST_AFTER_FAILURE_MS 60000

typedef struct derivation {
    deriver *owner;
    uint64_t serial;
    parcel *parcel; /* NULL for a hash */
    gradual_config config;
    blob_path base;
    buffer chosen;
    bool is_open, is_abandoned;

    /* The worker's, during a slice. */
    gradual_writer *writer;
    strong_hasher hasher;
    uint64_t written;
    bool finished;
    spw_error failure;
} derivation;

static loop *loop_of(const deriver *d) {
    return d->storage->loop;
}

bool deriver_is_working(const deriver *d) {
    return loop_of(d)->now >= d->failed_until;
}

/* ---- On the worker --------------------------------------------------------------------------- */

static spw_status append(void *context, slice record, spw_error *err) {
    derivation *j = context;
    storage *s = j->owner->storage;
    loop_lock(s->loop);
    const spw_status status = storage_grow_derived(s, j->parcel, j->written + record.size, err);
    loop_unlock_unchanged(s->loop);
    TRY(status);
    TRY(file_write(&j->parcel->file, j->written, record.data, record.size, err));
    j->written += record.size;
    return SPW_OK;
}

static spw_status continue_work(derivation *j, spw_error *err) {
    if (!j->parcel)
        return strong_hasher_continue(&j->hasher, &j->finished, err);
    if (!j->written) {
        file empty = j->parcel->file;
        TRY(delta_file_start(&empty, err));
        j->written = empty.size;
    }
    return gradual_continue(j->writer, &j->finished, err);
}

static void close_work(derivation *j) {
    gradual_close(j->writer);
    j->writer = NULL;
    strong_hasher_close(&j->hasher);
}

static bool has_ended(const derivation *j) {
    return j->finished || j->failure.status != SPW_OK;
}

void deriver_run_slice(deriver *d) {
    derivation *j = d->queue[0];
    if (!has_ended(j))
        j->failure.status = continue_work(j, &j->failure);
    if (has_ended(j))
        close_work(j);
}

/* ---- The queue ------------------------------------------------------------------------------- */

static void free_derivation(derivation *j) {
    parcel_release(&j->parcel);
    buffer_free(&j->chosen);
    free(j);
}

static void note_hash(deriver *d, const derivation *j) {
    version_hash *h = (version_hash *)deriver_find_hash(d, j->serial);
    if (h && j->finished)
        *h = (version_hash){h->serial, h->number, true, j->hasher.hash};
    else if (h)
        h->serial = 0;
}

static void note_file(deriver *d, const derivation *j) {
    if (j->finished && !j->config.is_excerpt) {
        d->cumulative_bytes = j->written;
        log_line(d->log, "made a cumulative delta of %s from the base model",
                 human_bytes(j->written).text);
    }
    if (j->finished || j->is_abandoned)
        return;
    log_line(d->log, "joiners cannot start from the base model for now: %s", j->failure.message);
    parcel_fail(j->parcel, &j->failure);
    d->failed_until = loop_of(d)->now + REST_AFTER_FAILURE_MS;
    if (j->failure.status == SPW_FORMAT)
        storage_doubt_base(d->storage, &j->failure);
}

/* Takes the first off the queue. */
static derivation *pop(deriver *d) {
    derivation *first = d->queue[0];
    d->count--;
    for (size_t i = 0; i < d->count; i++)
        d->queue[i] = d->queue[i + 1];
    return first;
}

void deriver_end_slice(deriver *d) {
    derivation *j = pop(d);
    if (j->parcel && j->failure.status == SPW_OK)
        parcel_scan(j->parcel, j->written, j->finished);
    if (!has_ended(j)) {
        d->queue[d->count++] = j;
        return;
    }
    (j->parcel ? note_file : note_hash)(d, j);
    free_derivation(j);
}

/* This derivation has one reference, the storage another, and a task that hashes the file a third.
 */
static bool has_readers(const parcel *p) {
    return p->references > 2U + parcel_waits_for_disk(p);
}

bool deriver_prepare(deriver *d, bool upload_waits) {
    for (size_t i = 0; i < d->count; i++) {
        derivation *j = d->queue[i];
        if (!j->is_open)
            j->failure.status = j->parcel ? gradual_open(&j->config, &j->writer, &j->failure)
                                          : strong_hasher_open(&j->hasher, d->replica, &j->failure);
        j->is_open = true;
        if (j->parcel && !parcel_failed(j->parcel) && (j->is_abandoned = !has_readers(j->parcel)))
            parcel_fail(j->parcel, &(spw_error){SPW_CANCELLED, "nobody needs it any more"});
        if (j->parcel && parcel_failed(j->parcel))
            j->failure = j->parcel->failure;
    }
    if (!d->count || (upload_waits && !history_is_full(&d->replica->history)))
        return false;
    const derivation *next = d->queue[0];
    return has_ended(next) || !next->parcel || next->parcel->opened;
}

/* While an upload is under way, the copy of the weights is no longer the newest version's. */
static derivation *enqueue(deriver *d) {
    derivation *j =
        d->count < MAX_DERIVATIONS && !upload_under_way(d->upload) ? calloc(1, sizeof *j) : NULL;
    if (!j)
        return NULL;
    *j = (derivation){.owner = d, .serial = ++d->serial};
    d->queue[d->count++] = j;
    return j;
}

/* ---- Requests -------------------------------------------------------------------------------- */

/* An excerpt leads to the base itself. */
static const derived_file *start_file(deriver *d, derived_file *out, uint64_t id,
                                      const spw_version *to, slice chosen) {
    const spw_version *base = &catalog_base(&d->storage->catalog)->version;
    derivation *j = enqueue(d);
    if (!j)
        return NULL;
    buffer_put(&j->chosen, chosen.data, chosen.size);
    j->base = store_path(&d->storage->blobs, key_of_anchor(base));
    j->config = (gradual_config){d->replica,
                                 j->base.text,
                                 base->digest,
                                 to->number == 0,
                                 buffer_slice(&j->chosen),
                                 {append, j},
                                 catalog_head(&d->storage->catalog)->has_integers};
    const file_key key = {{0, base->digest}, {to->number, to->digest}};
    if (j->chosen.failed || storage_open_derived(d->storage, id, key, &j->parcel, NULL) != SPW_OK) {
        free_derivation(d->queue[--d->count]);
        return NULL;
    }
    parcel_release(&out->parcel);
    *out = (derived_file){parcel_retain(j->parcel), *to};
    return out;
}

static bool is_usable(const derived_file *f) {
    return f->parcel && !parcel_failed(f->parcel);
}

const derived_file *deriver_get_cumulative(deriver *d) {
    if (is_usable(&d->cumulative))
        return &d->cumulative;
    const catalog_entry *head = catalog_head(&d->storage->catalog);
    const uint64_t id = (uint64_t)hash_bytes(&d->serial, sizeof d->serial, head->upload);
    return start_file(d, &d->cumulative, id, &head->version, (slice){0});
}

const derived_file *deriver_get_excerpt(deriver *d, slice tensors) {
    const catalog_entry *base = catalog_base(&d->storage->catalog);
    const uint64_t id = (uint64_t)hash_bytes(tensors.data, tensors.size, base->upload);
    if (is_usable(&d->excerpt) && d->excerpt.parcel->id == id)
        return &d->excerpt;
    return start_file(d, &d->excerpt, id, &base->version, tensors);
}

const version_hash *deriver_get_hash(deriver *d) {
    const int64_t newest = storage_newest(d->storage);
    version_hash *h = &d->hashes[(uint64_t)newest % KEPT_HASHES];
    if (h->serial && h->number == newest)
        return upload_under_way(d->upload) ? NULL : h;
    const derivation *j = enqueue(d);
    if (j)
        *h = (version_hash){.serial = j->serial, .number = newest};
    return j ? h : NULL;
}

const version_hash *deriver_find_hash(const deriver *d, uint64_t serial) {
    for (size_t i = 0; i < KEPT_HASHES; i++)
        if (d->hashes[i].serial == serial)
            return &d->hashes[i];
    return NULL;
}

void deriver_distrust(deriver *d, const parcel *p) {
    if (d->cumulative.parcel == p)
        parcel_release(&d->cumulative.parcel);
    if (d->excerpt.parcel == p)
        parcel_release(&d->excerpt.parcel);
}

void deriver_tick(deriver *d) {
    const parcel *p = d->cumulative.parcel;
    if (p && parcel_failed(p))
        d->failed_until = loop_of(d)->now + REST_AFTER_FAILURE_MS;
    if (p && (parcel_failed(p) ||
              (p->sealed &&
               !joining_cumulative_is_fresh(&d->storage->catalog, d->cumulative.leads_to.number,
                                            p->size, d->has_bucket))))
        parcel_release(&d->cumulative.parcel);
    if (!is_usable(&d->excerpt))
        parcel_release(&d->excerpt.parcel);
}

void deriver_close(deriver *d) {
    while (d->count) {
        close_work(d->queue[0]);
        free_derivation(pop(d));
    }
    parcel_release(&d->cumulative.parcel);
    parcel_release(&d->excerpt.parcel);
}
