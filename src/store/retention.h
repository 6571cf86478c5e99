/* When to write an anchor, and what to delete. */
#pragma once

#include "store/store.h"

/* The most deltas that a restart or a cold join replays. */
#define MAX_CHAIN 128
#define MAX_RETAINED 4096

uint64_t store_used_bytes(const store *s);

/* By default: room for four models of the newest version's size, or of `incoming` bytes. */
uint64_t store_limit_bytes(const store *s, uint64_t incoming);

typedef enum {
    ANCHOR_NOT_DUE,
    ANCHOR_DUE,   /* but it can wait for a slow reader */
    ANCHOR_URGENT /* the chain is at its limit, or a later anchor might not fit */
} anchor_need;

anchor_need store_anchor_need(const store *s);

/* About what an anchor of the newest version would take. */
uint64_t store_anchor_estimate(const store *s);

/* Deletes the oldest files until `extra` more bytes fit, sparing what the newest version needs.
 * Pinned files go last, and only if `urgent`. Deletes nothing if that would not be enough. */
spw_status store_make_room(store *s, uint64_t extra, bool urgent, spw_error *err);
