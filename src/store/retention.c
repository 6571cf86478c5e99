#include "store/retention.h"

#include <inttypes.h>

#define DEFAULT_MODELS 4
#define LEAST_DEFAULT_LIMIT (64 * MIB)
/* A record is small, but takes a block of the file system. */
#define RECORD_BYTES (4 * KIB)
/* Dense steps each outweigh an anchor, and should not each cause one. */
#define LEAST_CHAIN 4

static uint64_t entry_bytes(const store_entry *entry) {
    return RECORD_BYTES + entry->bytes[STORED_DELTA] + entry->bytes[STORED_ANCHOR];
}

uint64_t store_used_bytes(const store *s) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < s->count; i++)
        bytes += entry_bytes(&s->entries[i]);
    return bytes;
}

uint64_t store_limit_bytes(const store *s, uint64_t incoming) {
    uint64_t model_bytes = max_u64(s->count ? store_head(s)->version.dense_bytes : 0, incoming);
    return s->limit ? s->limit : max_u64(DEFAULT_MODELS * model_bytes, LEAST_DEFAULT_LIMIT);
}

uint64_t store_anchor_estimate(const store *s) {
    const store_entry *anchor = store_find(s, store_anchor_for(s, store_head_number(s)));
    uint64_t dense = store_head(s)->version.dense_bytes;
    if (anchor && anchor->version.dense_bytes == dense)
        return anchor->bytes[STORED_ANCHOR] + anchor->bytes[STORED_ANCHOR] / 64;
    return dense;
}

anchor_need store_anchor_need(const store *s) {
    const store_entry *head = store_head(s);
    const store_entry *anchor = store_find(s, store_anchor_for(s, store_head_number(s)));
    if (!anchor || anchor == head)
        return anchor == head ? ANCHOR_NOT_DUE : ANCHOR_URGENT;
    uint64_t chain_bytes = 0, anchor_bytes = anchor->bytes[STORED_ANCHOR];
    for (const store_entry *entry = anchor + 1; entry <= head; entry++)
        chain_bytes += entry_bytes(entry);
    /* The new anchor must fit beside the old chain, so it cannot wait for the disk to fill. */
    bool last_chance =
        anchor_bytes + chain_bytes + store_anchor_estimate(s) + 3 * entry_bytes(head) >
        store_limit_bytes(s, 0);
    if (head - anchor >= MAX_CHAIN || last_chance)
        return ANCHOR_URGENT;
    return head - anchor >= LEAST_CHAIN && chain_bytes >= anchor_bytes ? ANCHOR_DUE
                                                                       : ANCHOR_NOT_DUE;
}

/* What one pass may delete. */
typedef struct {
    const store_entry *anchor; /* of the newest version */
    bool pinned_too;
} sweep;

static bool may_delete(const sweep *rule, const store_entry *entry, stored_kind kind) {
    bool needed =
        !rule->anchor || entry > rule->anchor || (entry == rule->anchor && kind == STORED_ANCHOR);
    return entry->bytes[kind] && !needed && (rule->pinned_too || !entry->pinned[kind]);
}

static uint64_t deletable_bytes(const store *s, const sweep *rule) {
    uint64_t bytes = 0;
    bool emptied = true; /* records go from the oldest end only */
    for (const store_entry *entry = s->entries; entry < s->entries + s->count; entry++) {
        for (stored_kind kind = 0; kind < STORED_KINDS; kind++) {
            bytes += may_delete(rule, entry, kind) ? entry->bytes[kind] : 0;
            emptied &= !entry->bytes[kind] || may_delete(rule, entry, kind);
        }
        bytes += emptied ? RECORD_BYTES : 0;
    }
    return bytes;
}

static sweep sweep_of(const store *s, bool pinned_too) {
    return (sweep){store_find(s, store_anchor_for(s, store_head_number(s))), pinned_too};
}

static void delete_oldest(store *s, bool pinned_too, uint64_t target) {
    const sweep rule = sweep_of(s, pinned_too);
    uint64_t used = store_used_bytes(s);
    size_t gone = 0;
    for (size_t i = 0; i < s->count; i++) {
        store_entry *entry = &s->entries[i];
        for (stored_kind kind = 0; kind < STORED_KINDS; kind++) {
            if ((used > target || s->count - i > MAX_RETAINED) && may_delete(&rule, entry, kind)) {
                used -= entry->bytes[kind];
                store_remove_file(s, entry, kind);
            }
        }
        if (i == gone && i + 1 < s->count && entry_bytes(entry) == RECORD_BYTES) {
            path_remove(store_record_path(s, entry->version.number).text);
            used -= RECORD_BYTES;
            gone++;
        }
    }
    s->count -= gone;
    if (gone)
        memmove(s->entries, s->entries + gone, s->count * sizeof *s->entries);
}

spw_status store_make_room(store *s, uint64_t extra, bool urgent, spw_error *err) {
    uint64_t limit = store_limit_bytes(s, extra), used = store_used_bytes(s);
    extra += RECORD_BYTES;
    if (used + extra <= limit && s->count <= MAX_RETAINED)
        return SPW_OK;
    const sweep widest = sweep_of(s, urgent);
    uint64_t kept = used - deletable_bytes(s, &widest);
    if (kept + extra > limit)
        return FAIL(err, SPW_REFUSED,
                    "the hub's disk limit of %" PRIu64 " bytes is too small: %" PRIu64
                    " are in use, and %" PRIu64 " more are needed. Raise --max-disk",
                    limit, kept, extra);
    delete_oldest(s, false, limit - extra);
    if (urgent)
        delete_oldest(s, true, limit - extra);
    return SPW_OK;
}
