#include "hub/publish/merge.h"

#include "codec/recode.h"
#include "codec/survey.h"
#include "net/arrival.h"

#include <stdlib.h>

#define BATCH_SEGMENTS 16
#define BATCH_BYTES (32 * MIB)

typedef struct {
    arrival arrival;
    /* Copies of the parcel's state, taken under the lock. */
    uint64_t ready_bytes;
    bool complete;
} portion_reader;

typedef struct {
    incoming_upload *upload;
    storage *storage;
    loop *loop;
    replica *replica;
    portion_reader *portions;
    size_t count;
    size_t turn; /* the portion that is read next */

    buffer taken[BATCH_SEGMENTS], recoded[BATCH_SEGMENTS];
    slice batch[BATCH_SEGMENTS];
    size_t batch_count;
} merger;

static spw_status append(merger *m, slice record, spw_error *err) {
    incoming_upload *u = m->upload;
    TRY(file_write(&u->parcel->file, u->merged_bytes, record.data, record.size, err));
    loop_lock(m->loop);
    upload_note_merged(u, record.size);
    spw_status status = parcel_failed(u->parcel) ? error_copy(err, &u->parcel->failure)
                                                 : storage_reserve(m->storage, WRITING_UPLOAD,
                                                                   u->merged_bytes, true, err);
    loop_unlock(m->loop);
    return status;
}

static spw_status read_manifest(merger *m, size_t part, manifest *out, spw_error *err) {
    arrival *portion = &m->portions[part].arrival;
    delta_header header;
    TRY(arrival_start(portion, m->loop, m->upload->portions[part].parcel, err));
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
    const tensor_info *unmatched = first_unmatched(&own, next);
    unmatched = unmatched ? unmatched : first_unmatched(next, &own);
    spw_status status =
        unmatched
            ? FAIL(err, SPW_INVALID,
                   "parts 0 and %zu disagree about tensor \"%s\": each must list the same names, "
                   "dtypes and whole shapes",
                   part, unmatched->name)
            : SPW_OK;
    manifest_free(&own);
    return status;
}

static spw_status begin_delta(merger *m, manifest *next, buffer *header, spw_error *err) {
    replica *r = m->replica;
    const manifest *base = r->holds_weights ? &r->weights.manifest : NULL;
    TRY(read_manifest(m, 0, next, err));
    for (size_t part = 1; part < m->count; part++)
        TRY(check_agreement(m, part, next, err));
    if (!m->upload->offer.allow_removal)
        TRY(manifest_check_nothing_is_lost(&r->weights.manifest, next, err));
    TRY(manifest_inherit_files(next, base, err));
    TRY(header_write(header, next, base, base ? &r->digest : NULL, err));
    TRY(replica_begin_applying(r, buffer_slice(header), err));
    return append(m, buffer_slice(header), err);
}

/* Updates how much of each portion has arrived. With `may_wait`, it blocks until that changes. The
 * wait is bounded by the loop, which fails every portion once a part has gone or stalled. */
static spw_status look_at_portions(merger *m, bool may_wait, spw_error *err) {
    spw_status status = SPW_OK;
    loop_lock(m->loop);
    for (bool changed = false;; monitor_wait(&m->loop->lock)) {
        for (size_t i = 0; i < m->count && status == SPW_OK; i++) {
            portion_reader *portion = &m->portions[i];
            const parcel *p = portion->arrival.parcel;
            changed |= portion->ready_bytes != parcel_ready_bytes(p) ||
                       portion->complete != parcel_complete(p);
            portion->arrival.reader.file.size = portion->ready_bytes = parcel_ready_bytes(p);
            portion->complete = parcel_complete(p);
            status = parcel_failed(p) ? error_copy(err, &p->failure) : SPW_OK;
        }
        if (m->loop->stopping)
            status = FAIL(err, SPW_CANCELLED, "shutting down");
        if (changed || !may_wait || status != SPW_OK)
            break;
    }
    loop_unlock_unchanged(m->loop);
    return status;
}

/* Gives NULL at the end of all portions, or if none has a record ready and `may_wait` is false. */
static spw_status choose_portion(merger *m, bool may_wait, delta_reader **out, spw_error *err) {
    for (bool waits = false;; waits = true) {
        TRY(look_at_portions(m, waits, err));
        bool all_ended = true;
        for (size_t tried = 0; tried < m->count; tried++) {
            portion_reader *portion = &m->portions[m->turn++ % m->count];
            *out = &portion->arrival.reader;
            /* A complete portion is read even if its last record is cut off, to report that. */
            if ((*out)->offset < portion->ready_bytes &&
                (portion->complete || delta_reader_is_ready(*out)))
                return SPW_OK;
            all_ended &= portion->complete;
        }
        *out = NULL;
        if (all_ended || !may_wait)
            return SPW_OK;
    }
}

/* Takes the available segments from each portion in turn. An empty batch means the end. */
static spw_status take_batch(merger *m, spw_error *err) {
    m->batch_count = 0;
    for (size_t bytes = 0; m->batch_count < BATCH_SEGMENTS && bytes < BATCH_BYTES;) {
        delta_reader *portion;
        TRY(choose_portion(m, m->batch_count == 0, &portion, err));
        if (!portion)
            return SPW_OK;
        buffer *record = &m->taken[m->batch_count];
        record_kind kind;
        buffer_clear(record);
        TRY(delta_reader_next(portion, record, &kind, err));
        file_discard_start(&portion->file, portion->offset);
        m->batch[m->batch_count++] = buffer_slice(record);
        bytes += record->size;
    }
    return SPW_OK;
}

static spw_status recode_task(void *context, size_t index, unsigned thread, spw_error *err) {
    merger *m = context;
    replica *r = m->replica;
    TRY(segment_recode(&r->codec.coders[thread], &r->next.manifest, &r->weights,
                       m->upload->offer.encoding, m->upload->offer.has_integers, m->batch[index],
                       &m->recoded[index], err));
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

spw_status merge_portions(incoming_upload *u, storage *s, replica *r, spw_error *err) {
    merger m = {
        .upload = u, .storage = s, .loop = s->loop, .replica = r, .count = u->portion_count};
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
