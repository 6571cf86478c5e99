/* The versions that the hub has on disk: their catalog, the files that are open for serving, the
 * disk's limit, and the file that is suspected of damage. All calls need the loop's lock. */
#pragma once

#include "net/parcel.h"
#include "store/store.h"

/* What is being written, and is not in the catalog yet. */
typedef enum {
    WRITING_UPLOAD,
    WRITING_ANCHOR,
    WRITING_KINDS
} writing_kind;

typedef struct {
    loop *loop;
    blobs blobs; /* never changes, so workers may use it */
    catalog catalog;
    int64_t first_free; /* no new version gets a lower number; set it before the loop starts */

    struct open_file **open_files;
    size_t open_count, open_capacity;
    uint64_t reserved[WRITING_KINDS];
    size_t deletions; /* tasks that have yet to free their space */
    bool has_suspect;
    file_key suspect;
    damage_log damage;      /* of the whole folder; set its logger before opening */
    uint64_t checked_bytes; /* by the scrubber */
} storage;

static inline parcel_kind parcel_kind_of(const file_key *key) {
    return key_is_anchor(key) ? PARCEL_ANCHOR : key_is_layout(key) ? PARCEL_LAYOUT : PARCEL_DELTA;
}

static inline int64_t storage_newest(const storage *s) {
    return catalog_head_number(&s->catalog);
}

static inline int64_t storage_next_number(const storage *s) {
    return storage_newest(s) < s->first_free ? s->first_free : storage_newest(s) + 1;
}

/* Whether the hub has taken the run over and made no version since. Its clients may then have
 * versions that were lost with the last hub. */
static inline bool storage_is_successor(const storage *s) {
    return storage_next_number(s) > storage_newest(s) + 1;
}

/* These two block, and are for before the loop starts. The second rebuilds the newest version. */
spw_status storage_open(storage *s, loop *l, const char *folder, uint64_t limit, spw_error *err);
spw_status storage_load_head(storage *s, replica *r, spw_error *err);
void storage_tick(storage *s);
void storage_close(storage *s);

/* Gives a reference to the parcel of a stored file or a layout, which all who fetch it share. It
 * may not be open yet. For as long as it is held, the file and the deltas after it are pinned. */
spw_status storage_fetch(storage *s, file_key key, parcel **out, spw_error *err);

/* A derived file is made for joiners, has no name, and lasts for as long as its parcel is held. Its
 * parcel fails if a version needs the room. `key` says which deltas it pins. */
spw_status storage_open_derived(storage *s, uint64_t id, file_key key, parcel **out,
                                spw_error *err);
/* Call it before the file grows to this size. It displaces only files that nobody needs. */
spw_status storage_grow_derived(storage *s, const parcel *p, uint64_t bytes, spw_error *err);
/* Whether this is the base's anchor, and the base has left the catalog's list. */
bool storage_is_retired_base(const storage *s, file_key key);
/* Does without the base, whose anchor could not be read. */
void storage_doubt_base(storage *s, const spw_error *why);

/* Each records a file that is already on disk, and stops the loop if memory runs out. */
void storage_add_version(storage *s, const catalog_entry *entry, parcel *uploaded);
void storage_add_anchor(storage *s, const spw_version *v, uint64_t bytes);
void storage_discard(storage *s, file_key key);

/* Reserves this many bytes, and deletes old files to make room as retention_make_room() does. */
spw_status storage_reserve(storage *s, writing_kind kind, uint64_t bytes, bool urgent,
                           spw_error *err);
void storage_end_reservation(storage *s, writing_kind kind);

/* Opens a parcel for an upload. Unless it is `fresh`, it keeps what a failed one left. */
spw_status storage_open_incoming(storage *s, uint64_t id, bool fresh, parcel **out, spw_error *err);
void storage_discard_incoming(storage *s);

/* Marks a file for the verifier to check. Further reports are ignored until the mark is cleared. */
void storage_suspect(storage *s, file_key key);
void storage_clear_suspect(storage *s);
