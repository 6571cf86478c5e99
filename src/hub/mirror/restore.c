#include "hub/mirror/restore.h"

#include "base/text.h"
#include "base/thread.h"
#include "store/version_record.h"

#define KEPT_STEPS 8
#define KEPT_SHARE 4 /* and no more than this share of the model */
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
    *r = (restore){
        .log = log, .work = {log_progress, r}, .began_at = clock_ms(), .logged_at = clock_ms()};
    TRY(blobs_open(&r->store, versions, err));
    r->incoming = store_incoming_path(&r->store);
    r->rebuilder =
        (rebuilder){s, &r->replica, r->incoming.text, &r->work, keep_if_base, .owner = r};
    return replica_open(&r->replica, threads, r->store.folder, err);
}

void restore_close(restore *r) {
    replica_close(&r->replica);
}

/* The version that gets the anchor. `kept` gets the deltas after it, the newest first. */
static int64_t choose_anchor(const bucket_contents *c, const bucket_file *kept[KEPT_STEPS],
                             size_t *count) {
    int64_t number = contents_newest(c);
    uint64_t bytes = 0;
    for (*count = 0; *count < KEPT_STEPS; ++*count) {
        const bucket_file *f = contents_last_step(c, number);
        if (f->kind != PARCEL_DELTA ||
            (bytes += f->bytes) > f->entry.version.dense_bytes / KEPT_SHARE)
            break;
        kept[*count] = f;
        number = bucket_file_needs(f);
    }
    return number;
}

static spw_status store_file(restore *r, const bucket_file *f, spw_error *err) {
    TRY(rebuild_download(r->rebuilder.session, f, r->incoming.text, err));
    r->has_base |= f->entry.version.number == 0;
    return store_commit(&r->store, &f->entry, err);
}

spw_status restore_prepare(restore *r, const bucket_contents *c, spw_error *err) {
    const bucket_file *kept[KEPT_STEPS], *base = contents_find(c, PARCEL_ANCHOR, 0);
    size_t count;
    if (contents_newest(c) == SPW_NO_VERSION)
        return SPW_OK;
    TRY(rebuild_version(&r->rebuilder, c, choose_anchor(c, kept, &count), err));
    return base && !r->has_base ? store_file(r, base, err) : SPW_OK;
}

static spw_status check_cancel(void *owner, uint64_t bytes, spw_error *err) {
    (void)bytes;
    const restore *r = owner;
    return cancel_is_set(r->rebuilder.session->client->cancel)
               ? FAIL(err, SPW_CANCELLED, "interrupted")
               : SPW_OK;
}

spw_status restore_finish(restore *r, const bucket_contents *c, spw_error *err) {
    const bucket_file *kept[KEPT_STEPS];
    size_t count;
    uint64_t bytes;
    if (contents_newest(c) == SPW_NO_VERSION)
        return SPW_OK;
    TRY(restore_prepare(r, c, err));
    const int64_t number = choose_anchor(c, kept, &count);
    const catalog_entry *held = &r->rebuilder.held;
    if (number) {
        TRY(store_write_anchor(&r->store, &r->replica, &held->version, check_cancel, r, &bytes,
                               err));
        TRY(version_record_write(store_record_path(&r->store, number).text, held, err));
    }
    while (count)
        TRY(store_file(r, kept[--count], err));
    return SPW_OK;
}
