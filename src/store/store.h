/* Versions as blobs. A version has a record, and a delta, an anchor or both. It exists from the
 * moment its record does.
 *
 * Every call here can block. Only those that take a catalog touch one, so the rest need no lock. */
#pragma once

#include "codec/replica.h"
#include "store/blobs.h"
#include "store/damage.h"
#include "store/retention.h"

/* Rebuilds the newest version in RAM, if there is one. If an anchor is damaged and an older one
 * works, the damaged one is deleted. */
spw_status store_load_head(const blobs *b, catalog *c, replica *r, damage_log *damage,
                           spw_error *err);

blob_path store_path(const blobs *b, file_key key);
blob_path store_record_path(const blobs *b, int64_t number);
/* The file that receives an upload until it is committed. */
blob_path store_incoming_path(const blobs *b);
/* Zero if the file is not there. */
uint64_t store_size(const blobs *b, file_key key);
/* False unless it is the name of a version's record, delta or anchor. */
bool store_parse_name(const char *name, int64_t *number, bool *is_record);

static inline damage_kind damage_kind_of(const file_key *key) {
    return key_is_anchor(key) ? DAMAGE_ANCHOR : DAMAGE_DELTA;
}

/* Commits the incoming file, which must have been synced, as a new version. */
spw_status store_commit(const blobs *b, const catalog_entry *entry, spw_error *err);

/* Called before an anchor grows to this many bytes. A failure abandons the anchor. */
typedef spw_status (*room_request)(void *owner, uint64_t bytes, spw_error *err);

/* SPW_MISMATCH means that the replica no longer has the weights that its digest names. */
spw_status store_write_anchor(const blobs *b, replica *r, const spw_version *v, room_request ask,
                              void *owner, uint64_t *bytes, spw_error *err);

/* Reads a whole file. SPW_FORMAT means that it is damaged or gone. */
spw_status store_check(const blobs *b, file_key key, spw_error *err);

/* Deletes what retention_make_room() has listed. */
void store_remove(const blobs *b, const removal *removals, size_t count);

/* Reads the header of the version's anchor, or else that of its delta. */
spw_status store_read_header(const blobs *b, int64_t number, delta_header *out, spw_error *err);
