#include "hub/storage/scrubber.h"

#define BYTES_PER_SECOND (16 * MIB)
#define BYTES_PER_TASK (2 * MIB)
/* A small file costs a seek, so it counts as this much. */
#define LEAST_BYTES_PER_TASK (64 * KIB)
#define LEAST_REST_MS 2000
/* How often it looks for a request while it rests, or tries again to write a record. */
#define POLL_MS 1000

static void next_stage(scrubber *s) {
    if (s->stage == SCRUB_ANCHOR)
        s->number = entry_parent_number(&s->entry);
    s->stage = s->stage == SCRUB_ANCHOR ? SCRUB_RECORD : s->stage + 1;
    s->scan = (file_scan){0};
}

static void submit(scrubber *s, worker_kind kind, void (*run)(task *t), void (*done)(task *t)) {
    s->busy = true;
    s->task = (task){.run = run, .done = done};
    loop_submit(s->storage->loop, kind, &s->task);
}

/* ---- Records --------------------------------------------------------------------------------- */

static blob_path record_path(const scrubber *s) {
    return store_record_path(&s->storage->blobs, s->entry.version.number);
}

static bool entries_agree(const catalog_entry *a, const catalog_entry *b) {
    const spw_version *v = &a->version, *w = &b->version;
    return a->upload == b->upload && a->skipped == b->skipped &&
           a->has_integers == b->has_integers && v->step == w->step && v->elements == w->elements &&
           v->changed == w->changed && v->dense_bytes == w->dense_bytes &&
           v->delta_bytes == w->delta_bytes && digest_equal(&v->digest, &w->digest) &&
           digest_equal(&v->parent, &w->parent) &&
           memcmp(&a->origin, &b->origin, sizeof a->origin) == 0;
}

static void check_record(scrubber *s) {
    catalog_entry stored;
    spw_error why;
    const spw_status status = version_record_read(record_path(s).text, s->entry.version.number,
                                                  &stored, &s->record, &why);
    /* A file that is there and cannot be opened says nothing: descriptors may have run out. */
    if (status != SPW_OK)
        s->record = status == SPW_FORMAT || !path_exists(record_path(s).text)
                        ? VERSION_RECORD_LOST
                        : VERSION_RECORD_SOUND;
    else if (s->record != VERSION_RECORD_LOST && !entries_agree(&stored, &s->entry))
        s->record = VERSION_RECORD_LOST;
}

static void write_record(task *t) {
    scrubber *s = CONTAINER_OF(t, scrubber, task);
    s->status = version_record_write(record_path(s).text, &s->entry, NULL);
}

static void on_record_written(task *t) {
    scrubber *s = CONTAINER_OF(t, scrubber, task);
    s->busy = false;
    if (s->record_is_damaged && s->status != SPW_OK) {
        s->due_at = s->storage->loop->now + POLL_MS;
        return;
    }
    if (s->record_is_damaged)
        damage_mended(&s->storage->damage, DAMAGE_RECORD, "wrote %s again", record_path(s).text);
    s->record_is_damaged = false;
    next_stage(s);
}

/* A record of the first release is written again too, to give it a checksum. */
static void on_record_checked(scrubber *s) {
    if (s->record == VERSION_RECORD_SOUND && !s->record_is_damaged) {
        next_stage(s);
        return;
    }
    if (s->record != VERSION_RECORD_UNSEALED && !s->record_is_damaged) {
        s->record_is_damaged = true;
        damage_found(&s->storage->damage, DAMAGE_RECORD, "%s is not as it was written",
                     record_path(s).text);
    }
    /* This worker also deletes records, so one that is about to go is not brought back. */
    submit(s, WORKER_FILES, write_record, on_record_written);
}

/* ---- A pass ---------------------------------------------------------------------------------- */

static void check(task *t) {
    scrubber *s = CONTAINER_OF(t, scrubber, task);
    const blobs *b = &s->storage->blobs;
    const uint64_t before = s->scan.offset;
    s->requested = scan_take_request(b);
    if (s->stage == SCRUB_RECORD)
        check_record(s);
    else if (s->stage != SCRUB_RESTING)
        s->status = scan_continue(b, &s->scan, BYTES_PER_TASK, NULL);
    s->read_bytes = s->scan.offset - before;
}

static void heed_request(const scrubber *s) {
    const catalog *c = &s->storage->catalog;
    const catalog_entry *entry = catalog_find(c, s->requested);
    if (!entry)
        return;
    const file_key anchor = key_of_anchor(&entry->version);
    storage_suspect(s->storage,
                    catalog_find_file(c, anchor) ? anchor : key_of_step(&entry->version));
}

static void on_checked(task *t) {
    scrubber *s = CONTAINER_OF(t, scrubber, task);
    storage *st = s->storage;
    const uint64_t cost = max_u64(s->read_bytes, LEAST_BYTES_PER_TASK);
    s->busy = false;
    s->due_at = st->loop->now +
                (s->stage == SCRUB_RESTING ? POLL_MS : (int64_t)(cost * 1000 / BYTES_PER_SECOND));
    st->checked_bytes += s->read_bytes;
    heed_request(s);
    if (s->stage == SCRUB_RESTING || !catalog_find(&st->catalog, s->number))
        return;
    if (s->stage == SCRUB_RECORD) {
        on_record_checked(s);
    } else if (s->status != SPW_OK && st->has_suspect) {
        s->scan = (file_scan){0}; /* The mark is taken, so this file is read again later. */
    } else if (s->status != SPW_OK) {
        storage_suspect(st, s->scan.key);
        next_stage(s);
    } else if (s->scan.finished) {
        next_stage(s);
    }
}

/* Resting for as long as the pass took halves the load on a large store. */
static void end_pass(scrubber *s, int64_t now) {
    if (s->record_is_damaged)
        damage_mended(&s->storage->damage, DAMAGE_RECORD, "%s is no longer needed",
                      record_path(s).text);
    s->record_is_damaged = false;
    s->stage = SCRUB_RESTING;
    s->scan = (file_scan){0};
    s->next_pass_at = now + (int64_t)max_u64((uint64_t)(now - s->pass_began_at), LEAST_REST_MS);
}

/* Moves on to the next thing that the catalog has. False if there is none. */
static bool find_work(scrubber *s) {
    const catalog *c = &s->storage->catalog;
    for (const catalog_entry *entry; (entry = catalog_find(c, s->number)); next_stage(s)) {
        const spw_version *v = &entry->version;
        s->entry = *entry;
        s->scan.key = s->stage == SCRUB_ANCHOR ? key_of_anchor(v) : key_of_step(v);
        const bool repeats_anchor = s->stage == SCRUB_DELTA && key_is_anchor(&s->scan.key);
        if (s->stage == SCRUB_RECORD || (!repeats_anchor && catalog_find_file(c, s->scan.key)))
            return true;
    }
    return false;
}

void scrubber_tick(scrubber *s) {
    const int64_t now = s->storage->loop->now;
    if (s->busy || now < s->due_at || s->storage->has_suspect)
        return;
    if (s->stage == SCRUB_RESTING && now >= s->next_pass_at) {
        s->stage = SCRUB_RECORD;
        s->number = storage_newest(s->storage);
        s->pass_began_at = now;
    }
    if (s->stage != SCRUB_RESTING && !find_work(s))
        end_pass(s, now);
    submit(s, WORKER_CHECKS, check, on_checked);
}
