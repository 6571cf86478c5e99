#include "hub/mirror/uploads.h"

#include "net/tls.h"

#include <stdlib.h>

/* Older files leave the other writers free for the newest version, and get one while it goes up. */
#define COLD_WRITERS 4

struct file_upload {
    bucket_file file;
    parcel *parcel;
    bool knows_entry, is_repair, is_dropped;
    uint64_t next_part, end_part;

    /* A file from the disk is checked first, so that no damage is backed up. */
    bool is_verified, is_checking;
    task check;
    storage *storage;
    spw_status verdict;
};

static file_key stored_key(const file_upload *u) {
    const spw_version *v = &u->file.entry.version;
    return u->file.kind == PARCEL_ANCHOR ? key_of_anchor(v) : key_of_step(v);
}

static void check_file(task *t) {
    file_upload *u = CONTAINER_OF(t, file_upload, check);
    u->verdict = store_check(&u->storage->blobs, stored_key(u), &(spw_error){0});
}

static void on_checked(task *t) {
    file_upload *u = CONTAINER_OF(t, file_upload, check);
    u->is_checking = false;
    u->is_verified = u->verdict == SPW_OK;
    u->is_dropped |= !u->is_verified;
    if (u->verdict == SPW_FORMAT)
        storage_suspect(u->storage, stored_key(u));
}

/* A version that is arriving has no entry until it is committed. */
static void learn_entry(const upload_list *l, file_upload *u) {
    const catalog_entry *entry =
        catalog_find_stored(&l->state->storage->catalog, u->file.entry.version.number);
    if (u->knows_entry || !entry || parcel_failed(u->parcel))
        return;
    u->file.entry = *entry;
    u->knows_entry = true;
}

static file_upload *add(upload_list *l, parcel *p, upload_name name, bool is_verified) {
    file_upload *u = l->count < MAX_UPLOADS ? calloc(1, sizeof *u) : NULL;
    if (!u)
        return NULL;
    *u = (file_upload){.file = {.kind = name.kind, .entry.version.number = name.number},
                       .parcel = parcel_retain(p),
                       .end_part = MAX_FILE_PARTS,
                       .is_verified = is_verified,
                       .storage = l->state->storage,
                       .check = {.run = check_file, .done = on_checked}};
    l->items[l->count++] = u;
    learn_entry(l, u);
    u->is_checking = !is_verified && u->knows_entry;
    /* The version of a cumulative delta may have left the catalog. */
    u->is_dropped = !u->knows_entry && (!is_verified || name.kind == PARCEL_CUMULATIVE);
    if (u->is_checking)
        loop_submit(l->state->loop, WORKER_CHECKS, &u->check);
    return u;
}

uint64_t uploads_add(upload_list *l, parcel *p, upload_name name, bool is_verified) {
    uint64_t id;
    file_upload *u =
        random_fill(&id, sizeof id, NULL) == SPW_OK && id ? add(l, p, name, is_verified) : NULL;
    return u ? u->file.id = id : 0;
}

void uploads_repair(upload_list *l, parcel *p, upload_name name, bool is_verified, uint64_t id,
                    uint64_t part) {
    for (size_t i = 0; i < l->count; i++)
        if (l->items[i]->file.id == id && l->items[i]->end_part == part + 1)
            return;
    file_upload *u = add(l, p, name, is_verified);
    if (!u)
        return;
    u->file.id = id;
    u->is_repair = true;
    u->next_part = part;
    u->end_part = part + 1;
}

static bool is_on_its_way(const file_upload *u) {
    return !u->is_repair && !u->is_dropped;
}

uint64_t uploads_find_parcel(const upload_list *l, const parcel *p) {
    for (size_t i = 0; i < l->count; i++)
        if (l->items[i]->parcel == p && is_on_its_way(l->items[i]))
            return l->items[i]->file.id;
    return 0;
}

static uint64_t stored_parts(const upload_list *l, const file_upload *u) {
    uint64_t parts = u->next_part;
    for (const part_writer *w = l->writers; w < l->writers + PART_WRITERS; w++)
        parts = w->upload == u ? min_u64(parts, w->part) : parts;
    return parts;
}

bool uploads_progress(const upload_list *l, uint64_t id, uint64_t *parts) {
    for (size_t i = 0; i < l->count; i++) {
        if (l->items[i]->file.id == id && is_on_its_way(l->items[i])) {
            *parts = stored_parts(l, l->items[i]);
            return true;
        }
    }
    return false;
}

size_t uploads_list_names(const upload_list *l, upload_name *out) {
    size_t count = 0;
    for (size_t i = 0; i < l->count; i++)
        if (is_on_its_way(l->items[i]))
            out[count++] =
                (upload_name){l->items[i]->file.kind, l->items[i]->file.entry.version.number};
    return count;
}

/* ---- Parts ----------------------------------------------------------------------------------- */

static spw_status put_part(part_writer *w, uint8_t *data, spw_error *err) {
    const s3_session session = {&w->settings, &w->worker.client, 0};
    TRY(file_read(&w->upload->parcel->file, w->part * PART_BYTES, data, w->size, err));
    /* While the bucket is down, hours may pass between the file's check and this read. */
    for (size_t at = 0; at < w->size; at += PIECE_BYTES) {
        const sha256 found = sha256_of((slice){data + at, min_u64(PIECE_BYTES, w->size - at)});
        if (!sha256_equal(&found, &w->hashes[at / PIECE_BYTES]))
            return FAIL(err, SPW_IO, "the file has changed");
    }
    return s3_put(&session, part_key(w->upload->file.id, w->part).text, (slice){data, w->size},
                  NULL, NULL, err);
}

static void write_part(task *t) {
    part_writer *w = CONTAINER_OF(t, part_writer, worker.task);
    uint8_t *data = malloc(w->size);
    w->failure.status = data ? put_part(w, data, &w->failure) : FAIL_MEMORY(&w->failure);
    free(data);
}

static void on_written(task *t) {
    part_writer *w = CONTAINER_OF(t, part_writer, worker.task);
    upload_list *l = w->list;
    mirror_state *s = l->state;
    /* This is the hub's own disk. */
    if (w->failure.status == SPW_IO) {
        w->upload->is_dropped = true;
        if (w->upload->knows_entry && w->upload->file.kind != PARCEL_CUMULATIVE)
            storage_suspect(s->storage, stored_key(w->upload));
        return;
    }
    mirror_note_outcome(s, &s->health.parts, &w->failure);
    if (w->failure.status != SPW_OK)
        return;
    w->upload = NULL;
    l->sent_bytes += w->size;
    health_note_rate(&s->health, l->sent_bytes - l->sent_before_busy, s->loop->now - l->busy_since);
}

static bool is_live(const upload_list *l, const file_upload *u) {
    const int64_t number = u->file.entry.version.number;
    return u->is_repair || ((u->file.kind == PARCEL_DELTA || number == 0) &&
                            number >= storage_newest(l->state->storage));
}

static bool has_part_ready(const file_upload *u) {
    const uint64_t bytes = parcel_ready_bytes(u->parcel);
    const uint64_t ready = parcel_complete(u->parcel) ? parts_in(bytes) : bytes / PART_BYTES;
    return u->is_verified && !u->is_dropped && u->next_part < min_u64(ready, u->end_part);
}

/* The oldest upload of that sort with a part to send. Steps go before starts. */
static file_upload *find_ready(const upload_list *l, bool live) {
    file_upload *found = NULL;
    for (size_t i = 0; i < l->count; i++) {
        file_upload *u = l->items[i];
        if (is_live(l, u) == live && has_part_ready(u) &&
            (!found || (u->file.kind == PARCEL_DELTA && found->file.kind != PARCEL_DELTA)))
            found = u;
    }
    return found;
}

static file_upload *choose_upload(const upload_list *l) {
    size_t cold = 0, live = 0;
    for (const part_writer *w = l->writers; w < l->writers + PART_WRITERS; w++)
        if (w->upload)
            ++*(is_live(l, w->upload) ? &live : &cold);
    file_upload *newest = find_ready(l, true), *older = find_ready(l, false);
    return older && cold < (newest || live ? 1 : COLD_WRITERS) ? older : newest;
}

static void start_part(upload_list *l, part_writer *w) {
    if (!w->upload && (w->upload = choose_upload(l)))
        w->part = w->upload->next_part++;
    if (!w->upload)
        return;
    if (!l->busy_since) {
        l->busy_since = l->state->loop->now;
        l->sent_before_busy = l->sent_bytes;
    }
    w->list = l;
    w->settings = l->state->settings;
    w->size = min_u64(PART_BYTES, parcel_ready_bytes(w->upload->parcel) - w->part * PART_BYTES);
    for (size_t i = 0; i * PIECE_BYTES < w->size; i++)
        w->hashes[i] = parcel_piece_hash(w->upload->parcel, w->part * PART_PIECES + i);
    https_worker_submit(&w->worker, l->state->loop, write_part, on_written);
}

/* ---- Files ----------------------------------------------------------------------------------- */

/* Returns whether no task uses the upload any more. */
static bool let_go(upload_list *l, const file_upload *u) {
    bool is_free = !u->is_checking;
    for (part_writer *w = l->writers; w < l->writers + PART_WRITERS; w++) {
        if (w->upload != u)
            continue;
        https_worker_cancel(&w->worker);
        is_free &= !w->worker.busy;
        w->upload = w->worker.busy ? w->upload : NULL;
    }
    return is_free;
}

static bool is_stored(const upload_list *l, const file_upload *u) {
    return !u->is_dropped && u->knows_entry && parcel_complete(u->parcel) &&
           stored_parts(l, u) >= min_u64(parts_in(u->parcel->size), u->end_part);
}

/* Returns whether the upload has ended. */
static bool tend(upload_list *l, file_upload *u) {
    mirror_state *s = l->state;
    learn_entry(l, u);
    if (is_stored(l, u)) {
        u->file.bytes = u->parcel->size;
        u->is_dropped =
            !u->is_repair && contents_add(&s->contents, &u->file, &s->last_failure) != SPW_OK;
        s->is_unrecorded |= !u->is_repair;
        if (!u->is_dropped)
            return true;
    }
    u->is_dropped |= parcel_failed(u->parcel);
    if (!u->is_dropped || !let_go(l, u))
        return false;
    l->dropped_at = s->loop->now;
    s->wants_sweep |= u->next_part > 0;
    return true;
}

static void free_upload(file_upload *u) {
    parcel_release(&u->parcel);
    free(u);
}

void uploads_tick(upload_list *l, bool yields) {
    mirror_state *s = l->state;
    for (part_writer *w = l->writers; w < l->writers + PART_WRITERS; w++)
        https_worker_tick(&w->worker);
    size_t kept = 0;
    for (size_t i = 0; i < l->count; i++) {
        if (tend(l, l->items[i]))
            free_upload(l->items[i]);
        else
            l->items[kept++] = l->items[i];
    }
    l->count = kept;
    bool any_busy = false;
    for (part_writer *w = l->writers; w < l->writers + PART_WRITERS; w++) {
        /* A bucket that is failing is tried with one part at a time. */
        const bool may_start =
            !yields && s->loop->now >= s->health.parts.retry_at &&
            !(any_busy && health_state(&s->health, s->loop->now) == BUCKET_FAILING);
        if (!w->worker.busy && may_start)
            start_part(l, w);
        any_busy |= w->worker.busy;
    }
    l->busy_since = any_busy ? l->busy_since : 0;
    if (!l->count)
        s->health.parts = (failure_streak){0};
}

void uploads_close(upload_list *l) {
    for (part_writer *w = l->writers; w < l->writers + PART_WRITERS; w++)
        https_worker_cancel(&w->worker);
    for (part_writer *w = l->writers; w < l->writers + PART_WRITERS; w++)
        https_worker_close(&w->worker);
    while (l->count)
        free_upload(l->items[--l->count]);
}
