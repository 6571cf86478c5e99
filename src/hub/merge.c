/* The keeper's half of an upload in parts: makes one ordinary delta of the parts' portions while
 * they arrive, and applies it to the hub's copy, which alone can tell the whole digest. */
#include "codec/recode.h"
#include "codec/survey.h"
#include "hub/state.h"
#include "sync/arrival.h"

#include <stdlib.h>

#define BATCH_SEGMENTS 16
#define BATCH_BYTES (32 * MIB)

typedef struct {
    hub *hub;
    replica *replica;
    arrival *portions;
    size_t count;
    size_t turn; /* the portion that is read next */

    buffer taken[BATCH_SEGMENTS], recoded[BATCH_SEGMENTS];
    slice batch[BATCH_SEGMENTS];
    size_t batch_count;
} merger;

static spw_status append(merger *m, slice record, spw_error *err) {
    hub *h = m->hub;
    intake *in = &h->intake;
    TRY(file_write(&in->parcel->file, in->merged_bytes, record.data, record.size, err));
    monitor_lock(&h->loop.lock);
    in->merged_bytes += record.size;
    spw_status status = parcel_failed(in->parcel) ? error_copy(err, &in->parcel->failure)
                                                  : delivery_make_room(h, true, err);
    monitor_unlock(&h->loop.lock);
    loop_wake(&h->loop);
    return status;
}

static spw_status read_manifest(merger *m, size_t part, manifest *out, spw_error *err) {
    arrival *portion = &m->portions[part];
    delta_header header;
    TRY(arrival_start(portion, &m->hub->loop, m->hub->intake.portions[part].parcel, err));
    TRY(delta_read_header(&portion->reader, &header, err));
    *out = header.manifest;
    return SPW_OK;
}

static const tensor_info *first_unmatched(const manifest *m, const manifest *other) {
    for (size_t i = 0; i < m->tensor_count; i++)
        if (!manifest_tensor_like(other, &m->tensors[i]))
            return &m->tensors[i];
    return NULL;
}

static spw_status check_agreement(merger *m, size_t part, const manifest *next, spw_error *err) {
    manifest own;
    TRY(read_manifest(m, part, &own, err));
    const tensor_info *odd = first_unmatched(&own, next);
    odd = odd ? odd : first_unmatched(next, &own);
    spw_status status =
        odd ? FAIL(err, SPW_INVALID,
                   "parts 0 and %zu disagree about tensor \"%s\": each must list the same names, "
                   "dtypes and whole shapes",
                   part, odd->name)
            : SPW_OK;
    manifest_free(&own);
    return status;
}

static spw_status begin_delta(merger *m, manifest *next, buffer *header, spw_error *err) {
    replica *r = m->replica;
    intake *in = &m->hub->intake;
    const manifest *base = r->holds_weights ? &r->weights.manifest : NULL;
    TRY(read_manifest(m, 0, next, err));
    for (size_t part = 1; part < m->count; part++)
        TRY(check_agreement(m, part, next, err));
    if (!in->taken.allow_removal)
        TRY(manifest_check_nothing_is_lost(&r->weights.manifest, next, err));
    TRY(manifest_inherit_files(next, base, err));
    TRY(header_write(header, next, base, base ? &r->digest : NULL, err));
    TRY(replica_begin_applying(r, buffer_slice(header), err));
    return append(m, buffer_slice(header), err);
}

static bool has_ended(const arrival *portion) {
    return parcel_complete(portion->parcel) && portion->reader.offset == portion->parcel->size;
}

/* With the lock. A complete portion is read even if its last record is cut short, to say so. */
static bool has_record(arrival *portion) {
    portion->reader.file.size = parcel_ready_bytes(portion->parcel);
    return parcel_complete(portion->parcel) ? !has_ended(portion)
                                            : portion->reader.file.size > portion->reader.offset &&
                                                  delta_reader_is_ready(&portion->reader);
}

/* With the lock. Gives NULL at the end of all portions, or if `patient` is false and none is ready.
 * The wait is bounded by the loop, which fails every portion once a part has gone or stalled. */
static spw_status choose_portion(merger *m, bool patient, arrival **out, spw_error *err) {
    loop *l = &m->hub->loop;
    for (*out = NULL; !l->stopping; monitor_wait(&l->lock)) {
        bool all_ended = true;
        for (size_t tried = 0; tried < m->count; tried++) {
            arrival *portion = &m->portions[m->turn++ % m->count];
            if (parcel_failed(portion->parcel))
                return error_copy(err, &portion->parcel->failure);
            if (has_record(portion)) {
                *out = portion;
                return SPW_OK;
            }
            all_ended &= has_ended(portion);
        }
        if (all_ended || !patient)
            return SPW_OK;
    }
    return FAIL(err, SPW_CANCELLED, "shutting down");
}

/* Takes the segments at hand, from each portion in turn. None means that all have ended. */
static spw_status take_batch(merger *m, spw_error *err) {
    monitor *lock = &m->hub->loop.lock;
    m->batch_count = 0;
    for (size_t bytes = 0; m->batch_count < BATCH_SEGMENTS && bytes < BATCH_BYTES;) {
        arrival *portion;
        monitor_lock(lock);
        spw_status status = choose_portion(m, m->batch_count == 0, &portion, err);
        monitor_unlock(lock);
        if (status != SPW_OK || !portion)
            return status;
        buffer *record = &m->taken[m->batch_count];
        record_kind kind;
        buffer_clear(record);
        TRY(delta_reader_next(&portion->reader, record, &kind, err));
        file_discard_start(&portion->reader.file, portion->reader.offset);
        m->batch[m->batch_count++] = buffer_slice(record);
        bytes += record->size;
    }
    return SPW_OK;
}

static spw_status recode_task(void *context, size_t index, unsigned worker, spw_error *err) {
    merger *m = context;
    replica *r = m->replica;
    TRY(segment_recode(&r->codec.coders[worker], &r->next.manifest, &r->weights,
                       m->hub->intake.taken.encoding, m->batch[index], &m->recoded[index], err));
    m->batch[index] = buffer_slice(&m->recoded[index]);
    return SPW_OK;
}

static spw_status merge_segments(merger *m, spw_error *err) {
    replica *r = m->replica;
    for (;;) {
        TRY(take_batch(m, err));
        if (m->batch_count == 0)
            return SPW_OK;
        if (r->holds_weights)
            TRY(pool_run(r->codec.workers, m->batch_count, recode_task, m, err));
        for (size_t i = 0; i < m->batch_count; i++)
            TRY(append(m, m->batch[i], err));
        TRY(applier_feed(r->applier, m->batch, m->batch_count, err));
    }
}

static spw_status merge(merger *m, buffer *record, spw_error *err) {
    manifest next = {0};
    spw_status status = begin_delta(m, &next, record, err);
    manifest_free(&next);
    TRY(status);
    TRY(merge_segments(m, err));
    TRY(replica_check_applied(m->replica, NULL, err));
    TRY(trailer_write(record, &m->replica->stats.digest, err));
    return append(m, buffer_slice(record), err);
}

spw_status merge_portions(hub *h, spw_error *err) {
    merger m = {.hub = h, .replica = &h->keeper.replica, .count = h->intake.portion_count};
    m.portions = calloc(m.count, sizeof *m.portions);
    buffer record = {0};
    spw_status status = m.portions ? merge(&m, &record, err) : FAIL_MEMORY(err);
    for (size_t i = 0; i < BATCH_SEGMENTS; i++) {
        buffer_free(&m.taken[i]);
        buffer_free(&m.recoded[i]);
    }
    buffer_free(&record);
    free(m.portions);
    return status;
}
