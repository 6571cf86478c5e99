#include "store/retention.h"

#include <inttypes.h>

#define DEFAULT_MODELS 4
#define LEAST_DEFAULT_LIMIT (64 * MIB)
/* A record is small, but takes a block of the file system. */
#define RECORD_BYTES (4 * KIB)
/* A dense delta can be as large as an anchor, so wait for a few before writing the next anchor. */
#define LEAST_CHAIN 4

/* The records and files of this version, which is in the catalog, and of all later ones. */
static uint64_t bytes_from(const catalog *c, int64_t number) {
    uint64_t bytes = RECORD_BYTES * (uint64_t)(catalog_head_number(c) + 1 - number);
    for (size_t i = catalog_first_file(c, number); i < c->file_count; i++)
        bytes += c->files[i].bytes;
    return bytes;
}

uint64_t retention_used_bytes(const catalog *c) {
    return c->count ? bytes_from(c, c->entries[0].version.number) : 0;
}

uint64_t retention_limit_bytes(const catalog *c, uint64_t incoming) {
    uint64_t model_bytes = max_u64(c->count ? catalog_head(c)->version.dense_bytes : 0, incoming);
    return c->limit ? c->limit : max_u64(DEFAULT_MODELS * model_bytes, LEAST_DEFAULT_LIMIT);
}

uint64_t retention_anchor_estimate(const catalog *c) {
    const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c));
    uint64_t dense = catalog_head(c)->version.dense_bytes;
    if (anchor && catalog_find(c, anchor->key.to.number)->version.dense_bytes == dense)
        return anchor->bytes + anchor->bytes / 64;
    return dense;
}

anchor_need retention_anchor_need(const catalog *c) {
    const int64_t head = catalog_head_number(c);
    const catalog_file *anchor = catalog_anchor_for(c, head);
    if (!anchor)
        return c->count ? ANCHOR_URGENT : ANCHOR_NOT_DUE;
    const int64_t chain = head - anchor->key.to.number;
    const uint64_t chain_bytes = bytes_from(c, anchor->key.to.number + 1);
    /* The new anchor must fit beside the old chain, so it cannot wait for the disk to fill. */
    bool last_chance =
        anchor->bytes + chain_bytes + retention_anchor_estimate(c) + 3 * bytes_from(c, head) >
        retention_limit_bytes(c, 0);
    if (chain >= MAX_CHAIN || (chain > 0 && last_chance))
        return ANCHOR_URGENT;
    return chain >= LEAST_CHAIN && chain_bytes >= anchor->bytes ? ANCHOR_DUE : ANCHOR_NOT_DUE;
}

void retention_pin(catalog *c, file_key fetched) {
    const catalog_file *f = catalog_find_file(c, fetched);
    if (f)
        c->files[f - c->files].pinned = true;
    const uint64_t next = (uint64_t)fetched.to.number + 1;
    c->first_pinned_step = c->first_pinned_step ? min_u64(c->first_pinned_step, next) : next;
}

void retention_unpin_all(catalog *c) {
    c->first_pinned_step = 0;
    for (size_t i = 0; i < c->file_count; i++)
        c->files[i].pinned = false;
}

static bool is_pinned(const catalog *c, const catalog_file *f) {
    return f->pinned || (c->first_pinned_step && !key_is_anchor(&f->key) &&
                         (uint64_t)f->key.to.number >= c->first_pinned_step);
}

/* The newest version needs its anchor and what follows it, so only the files before may go. */
static size_t count_old_files(const catalog *c) {
    const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c));
    return anchor ? (size_t)(anchor - c->files) : 0;
}

static uint64_t deletable_bytes(const catalog *c, bool pinned_too) {
    const size_t old = count_old_files(c);
    if (old == 0)
        return 0;
    uint64_t bytes = 0;
    size_t first_kept = old;
    for (size_t i = old; i-- > 0;) {
        if (pinned_too || !is_pinned(c, &c->files[i]))
            bytes += c->files[i].bytes;
        else
            first_kept = i;
    }
    /* Records are deleted only from the oldest end, so versions stay consecutive. */
    const int64_t records = c->files[first_kept].key.to.number - c->entries[0].version.number;
    return bytes + RECORD_BYTES * (uint64_t)records;
}

static void note_removal(buffer *removals, file_key key, bool is_record) {
    if (removals)
        buffer_put(removals, &(removal){key, is_record}, sizeof(removal));
}

static void remove_oldest(catalog *c, bool pinned_too, uint64_t target, buffer *removals) {
    const size_t old = count_old_files(c);
    const int64_t head = catalog_head_number(c);
    uint64_t used = retention_used_bytes(c);
    size_t kept = 0, gone = 0;
    for (size_t i = 0; i < c->file_count; i++) {
        const catalog_file f = c->files[i];
        for (; kept == 0 && c->entries[gone].version.number < f.key.to.number; gone++) {
            note_removal(removals, key_of_step(&c->entries[gone].version), true);
            used -= RECORD_BYTES;
        }
        if (i < old && (used > target || head - f.key.to.number >= MAX_RETAINED) &&
            (pinned_too || !is_pinned(c, &f))) {
            note_removal(removals, f.key, false);
            used -= f.bytes;
        } else {
            c->files[kept++] = f;
        }
    }
    c->file_count = kept;
    c->count -= gone;
    if (gone)
        memmove(c->entries, c->entries + gone, c->count * sizeof *c->entries);
}

spw_status retention_make_room(catalog *c, uint64_t extra, bool urgent, buffer *removals,
                               spw_error *err) {
    uint64_t limit = retention_limit_bytes(c, extra), used = retention_used_bytes(c);
    extra += RECORD_BYTES;
    if (used + extra <= limit && c->count <= MAX_RETAINED)
        return SPW_OK;
    uint64_t kept = used - deletable_bytes(c, urgent);
    if (kept + extra > limit)
        return FAIL(err, SPW_REFUSED,
                    "the hub's disk limit of %" PRIu64 " bytes is too small: %" PRIu64
                    " are in use, and %" PRIu64 " more are needed. Raise --max-disk",
                    limit, kept, extra);
    remove_oldest(c, false, limit - extra, removals);
    if (urgent)
        remove_oldest(c, true, limit - extra, removals);
    return SPW_OK;
}
