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
    uint64_t bytes = RECORD_BYTES * catalog_count_since(c, number - 1);
    for (size_t i = catalog_first_file(c, number); i < c->file_count; i++)
        bytes += c->files[i].bytes;
    return bytes;
}

static uint64_t retired_bytes(const catalog *c) {
    return c->base_bytes ? c->base_bytes + RECORD_BYTES : 0;
}

uint64_t retention_used_bytes(const catalog *c) {
    return (c->count ? bytes_from(c, c->entries[0].version.number) : 0) + retired_bytes(c) +
           c->derived_bytes;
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

/* The limit must also hold an anchor, a chain of deltas, and the next anchor. */
static bool has_room_for_base(const catalog *c) {
    const uint64_t bytes = catalog_base_bytes(c);
    return bytes && bytes + retention_anchor_estimate(c) / 4 * 9 <= retention_limit_bytes(c, 0);
}

/* Anchors come sooner to leave the base its room, unless steps are so dense that it is no help. */
static uint64_t bytes_set_aside(const catalog *c, const catalog_file *anchor) {
    const bool helps = has_room_for_base(c) && anchor->key.to.number > 0 &&
                       catalog_head(c)->version.delta_bytes < anchor->bytes / 16;
    return helps ? catalog_base_bytes(c) + c->derived_bytes : 0;
}

anchor_need retention_anchor_need(const catalog *c) {
    const int64_t head = catalog_head_number(c);
    const catalog_file *anchor = catalog_anchor_for(c, head);
    if (!anchor)
        return c->count ? ANCHOR_URGENT : ANCHOR_NOT_DUE;
    const size_t chain = catalog_count_since(c, anchor->key.to.number);
    const uint64_t chain_bytes = bytes_from(c, anchor->key.to.number + 1);
    /* The new anchor must fit beside the old chain, so it cannot wait for the disk to fill. */
    bool last_chance = anchor->bytes + chain_bytes + retention_anchor_estimate(c) +
                           3 * bytes_from(c, head) + bytes_set_aside(c, anchor) >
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

void retention_unpin_steps(catalog *c) {
    c->first_pinned_step = 0;
}

void retention_unpin_all(catalog *c) {
    retention_unpin_steps(c);
    for (size_t i = 0; i < c->file_count; i++)
        c->files[i].pinned = false;
}

/* What may be deleted. Each allows all that the ones before it do. */
typedef enum {
    DELETE_UNUSED,
    DELETE_PINNED_STEPS,
    DELETE_BASE,
    DELETE_FETCHED
} pressure;

static bool may_go(const catalog *c, const catalog_file *f, pressure p) {
    const bool is_needed_later = c->first_pinned_step && !key_is_anchor(&f->key) &&
                                 (uint64_t)f->key.to.number >= c->first_pinned_step;
    return p >= (f->pinned         ? DELETE_FETCHED
                 : is_needed_later ? DELETE_PINNED_STEPS
                                   : DELETE_UNUSED);
}

static bool spares_base(const catalog *c, pressure p) {
    return p < DELETE_BASE && has_room_for_base(c);
}

/* The newest version needs its anchor and what follows it, so only the files before may go. */
static size_t count_old_files(const catalog *c) {
    const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c));
    return anchor ? (size_t)(anchor - c->files) : 0;
}

static uint64_t deletable_bytes(const catalog *c, pressure p) {
    const size_t old = count_old_files(c);
    const bool spares = spares_base(c, p);
    uint64_t bytes = spares ? 0 : retired_bytes(c);
    if (old == 0)
        return bytes;
    size_t first_kept = old;
    for (size_t i = old; i-- > 0;) {
        if (may_go(c, &c->files[i], p))
            bytes += c->files[i].bytes;
        else
            first_kept = i;
    }
    /* Records are deleted only from the oldest end, so the versions stay one chain. */
    const size_t records = catalog_first_entry(c, c->files[first_kept].key.to.number);
    const bool retires = spares && !c->base_bytes && first_kept > 0;
    return bytes + RECORD_BYTES * records - (retires ? c->files[0].bytes + RECORD_BYTES : 0);
}

static void note_removal(buffer *removals, file_key key, bool is_record) {
    if (removals)
        buffer_put(removals, &(removal){key, is_record}, sizeof(removal));
}

void retention_drop_base(catalog *c, buffer *removals) {
    if (!c->base_bytes)
        return;
    note_removal(removals, key_of_anchor(&c->base.version), false);
    note_removal(removals, key_of_anchor(&c->base.version), true);
    c->base_bytes = 0;
}

static void remove_oldest(catalog *c, pressure p, uint64_t target, buffer *removals) {
    const bool spares = spares_base(c, p);
    if (!spares && retention_used_bytes(c) > target)
        retention_drop_base(c, removals);
    const size_t old = count_old_files(c);
    uint64_t used = retention_used_bytes(c);
    size_t kept = 0, gone = 0;
    for (size_t i = 0; i < c->file_count; i++) {
        const catalog_file f = c->files[i];
        for (; kept == 0 && c->entries[gone].version.number < f.key.to.number; gone++) {
            note_removal(removals, key_of_step(&c->entries[gone].version), true);
            used -= RECORD_BYTES;
        }
        if (i >= old ||
            (used <= target && catalog_count_since(c, f.key.to.number) < MAX_RETAINED) ||
            !may_go(c, &f, p)) {
            c->files[kept++] = f;
        } else if (spares && f.key.to.number == 0) {
            c->base = c->entries[gone++];
            c->base_bytes = f.bytes;
        } else {
            note_removal(removals, f.key, false);
            used -= f.bytes;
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
    const pressure most = urgent ? DELETE_FETCHED : DELETE_UNUSED;
    uint64_t kept = used - deletable_bytes(c, most);
    if (kept + extra > limit)
        return FAIL(err, SPW_REFUSED,
                    "the hub's disk limit of %" PRIu64 " bytes is too small: %" PRIu64
                    " are in use, and %" PRIu64 " more are needed. Raise --max-disk",
                    limit, kept, extra);
    for (pressure p = DELETE_UNUSED; p <= most; p++)
        remove_oldest(c, p, limit - extra, removals);
    return SPW_OK;
}
