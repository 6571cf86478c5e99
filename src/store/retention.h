/* When to write an anchor, and what to delete. These only read or change the catalog. */
#pragma once

#include "store/catalog.h"

/* The most deltas that a restart or a cold join replays. */
#define MAX_CHAIN 128
#define MAX_RETAINED 4096

uint64_t retention_used_bytes(const catalog *c);

/* By default: room for four models of the newest version's size, or of `incoming` bytes. */
uint64_t retention_limit_bytes(const catalog *c, uint64_t incoming);

typedef enum {
    ANCHOR_NOT_DUE,
    ANCHOR_DUE,   /* but it need not delete files that a slow client is fetching */
    ANCHOR_URGENT /* the chain is at its limit, or a later anchor might not fit */
} anchor_need;

anchor_need retention_anchor_need(const catalog *c);

/* About what an anchor of the newest version would take. */
uint64_t retention_anchor_estimate(const catalog *c);

/* A client needs the file that it is fetching, and every delta after it. */
void retention_pin(catalog *c, file_key fetched);
/* Leaves only the files that are being fetched pinned. */
void retention_unpin_steps(catalog *c);
void retention_unpin_all(catalog *c);

/* A file or record that has been removed from the catalog and is yet to be deleted. */
typedef struct {
    file_key key;
    bool is_record; /* of the version `key.to`, and not a file */
} removal;

/* Takes the oldest files out of the catalog until `extra` more bytes fit, sparing what the newest
 * version needs. Only if it is `urgent` do these go too, in this order: pinned deltas, the base,
 * and files that are being fetched. Nothing goes if that would not be enough. Each is appended to
 * `removals`, unless that is NULL. */
spw_status retention_make_room(catalog *c, uint64_t extra, bool urgent, buffer *removals,
                               spw_error *err);

/* Gives up the base, if it has left the catalog's list. */
void retention_drop_base(catalog *c, buffer *removals);
