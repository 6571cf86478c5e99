#include "hub/mirror/restore.h"

#include "base/text.h"
#include "base/thread.h"
#include "store/version_record.h"

#define KEPT_STEPS 8
#define KEPT_SHARE 4 /* and no more than this share of the model, or twice that by the end */
#define LOG_EVERY_MS 10000

static int log_progress(void *user, uint64_t done, uint64_t total) {
    restore *r = user;
    const int64_t now = clock_ms();
    if (now - r->logged_at >= LOG_EVERY_MS) {
        r->logged_at = now;
        log_line(r->log, "resuming: %s of %s from the bucket, %s", human_bytes(done).text,
                 human_bytes(total).text,
                 human_time_left(total - done, done * 1000 / (uint64_t)(now - r->began_at)).text);
    }
    return 0;
}

static spw_status keep_if_base(void *owner, const bucket_file *f, spw_error *err) {
    restore *r = owner;
    if (f->entry.version.number != 0)
        return SPW_OK;
    r->has_base = true;
    return store_commit(&r->store, &f->entry, err);
}

spw_status restore_open(restore *r, const s3_session *s, const char *versions, uint32_t threads,
                        const logger *log, spw_error *err) {
    *r = (restore){.log = log,
                   .work = {log_progress, r},
                   .began_at = clock_ms(),
                   .logged_at = clock_ms(),
                   .newest = SPW_NO_VERSION};
    TRY(blobs_open(&r->store, versions, err));
    r->incoming = store_incoming_path(&r->store);
    r->rebuilder =
        (rebuilder){s, &r->replica, r->incoming.text, &r->work, keep_if_base, .owner = r};
    return replica_open(&r->replica, threads, r->store.folder, err);
}

void restore_close(restore *r) {
    replica_close(&r->replica);
}

/* Goes back from the newest version by at most so many deltas and bytes, and not past `until`. */
static int64_t go_back(const bucket_contents *c, int64_t until, size_t steps, uint64_t bytes) {
    int64_t number = contents_newest(c);
    for (const bucket_file *f; steps-- && number > until &&
                               (f = contents_find(c, PARCEL_DELTA, number)) && f->bytes <= bytes;
         number = bucket_file_needs(f))
        bytes -= f->bytes;
    return number;
}

static spw_status store_file(restore *r, const bucket_file *f, spw_error *err) {
    TRY(rebuild_download(r->rebuilder.session, f, r->incoming.text, err));
    return store_commit(&r->store, &f->entry, err);
}

static spw_status check_cancel(void *owner, uint64_t bytes, spw_error *err) {
    (void)bytes;
    const restore *r = owner;
    return cancel_is_set(r->rebuilder.session->client->cancel)
               ? FAIL(err, SPW_CANCELLED, "interrupted")
               : SPW_OK;
}

static spw_status remove_unless_base(void *context, const char *name, spw_error *err) {
    (void)err;
    int64_t number;
    bool is_record;
    if (store_parse_name(name, &number, &is_record) && number > 0)
        blobs_remove(context, name);
    return SPW_OK;
}

static spw_status store_anchor(restore *r, const bucket_contents *c, int64_t number,
                               spw_error *err) {
    const bucket_file *base = contents_find(c, PARCEL_ANCHOR, 0);
    const catalog_entry *held = &r->rebuilder.held;
    uint64_t bytes;
    TRY(blobs_visit(&r->store, remove_unless_base, &r->store, err));
    TRY(rebuild_version(&r->rebuilder, c, number, err));
    if (base && !r->has_base)
        TRY(store_file(r, base, err));
    r->has_base |= base != NULL;
    r->newest = number;
    r->delta_bytes = 0;
    if (number == 0)
        return SPW_OK;
    TRY(store_write_anchor(&r->store, &r->replica, &held->version, check_cancel, r, &bytes, err));
    return version_record_write(store_record_path(&r->store, number).text, held, err);
}

spw_status restore_update(restore *r, const bucket_contents *c, spw_error *err) {
    const int64_t newest = contents_newest(c);
    if (newest == SPW_NO_VERSION)
        return SPW_OK;
    const uint64_t room = contents_last_step(c, newest)->entry.version.dense_bytes / KEPT_SHARE;
    const int64_t start = contents_chain(c, newest).start->entry.version.number;
    if (r->newest == SPW_NO_VERSION ||
        go_back(c, r->newest, MAX_CHAIN, 2 * room - min_u64(2 * room, r->delta_bytes)) != r->newest)
        TRY(store_anchor(r, c, go_back(c, start, KEPT_STEPS, room), err));
    for (const bucket_file *f = c->files; f < c->files + c->count && r->newest < newest; f++) {
        if (f->kind != PARCEL_DELTA || bucket_file_needs(f) != r->newest)
            continue;
        TRY(store_file(r, f, err));
        r->newest = f->entry.version.number;
        r->delta_bytes += f->bytes;
    }
    return SPW_OK;
}
