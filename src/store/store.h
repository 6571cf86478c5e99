/* Versions on disk. A version has a record, and a delta, an anchor or both.
 *
 * Files never change once they have their names, and a version exists from the moment its record
 * does. Calls that take a const store and no entry touch only the disk, so they need no lock. */
#pragma once

#include "codec/replica.h"

typedef enum {
    STORED_DELTA,
    STORED_ANCHOR,
    STORED_KINDS
} stored_kind;

typedef struct {
    spw_version version;
    uint64_t upload;              /* the publisher's id for it, by which a repeat is known */
    uint64_t bytes[STORED_KINDS]; /* zero if there is no such file */
    bool pinned[STORED_KINDS];
} store_entry;

typedef struct {
    char folder[PATH_MAX - 32];
    store_entry *entries; /* consecutive, oldest first */
    size_t count, capacity;
    uint64_t limit; /* in bytes, or zero for the default */
} store;

/* Lists what the folder holds, and changes nothing. Call store_close() even if this fails. */
spw_status store_open(store *s, const char *folder, uint64_t limit, spw_error *err);
void store_close(store *s);

/* NULL if there is none. An entry is valid until the store is next changed. */
store_entry *store_find(const store *s, int64_t number);
store_entry *store_head(const store *s);

static inline int64_t store_head_number(const store *s) {
    return s->count ? s->entries[s->count - 1].version.number : SPW_NO_VERSION;
}

/* Whether every delta from version `from` on to version `to` is there. */
bool store_has_chain(const store *s, int64_t from, int64_t to);

/* The newest anchor from which `number` can be rebuilt, or SPW_NO_VERSION. */
int64_t store_anchor_for(const store *s, int64_t number);

/* The oldest version from which on each can be rebuilt, or SPW_NO_VERSION. */
int64_t store_oldest_whole(const store *s);

/* Returned by value, so that `store_path(...).text` can be an argument. */
typedef struct {
    char text[PATH_MAX];
} stored_path;

stored_path store_path(const store *s, int64_t number, stored_kind kind);
stored_path store_record_path(const store *s, int64_t number);
/* Where an upload gathers. */
stored_path store_incoming_path(const store *s);

/* Version 0 has no base, so what was uploaded for it is an anchor. */
static inline stored_kind store_uploaded_kind(int64_t number) {
    return number ? STORED_DELTA : STORED_ANCHOR;
}

/* Commits a version whose upload is synced. Reserve room for its entry first, and add it after. */
spw_status store_reserve(store *s, spw_error *err);
spw_status store_write(const store *s, const store_entry *entry, spw_error *err);
void store_add(store *s, const store_entry *entry);

void store_remove_file(store *s, store_entry *entry, stored_kind kind);

/* Rebuilds the newest version in RAM, if there is one. Removes damaged anchors that an older one
 * makes up for. */
spw_status store_load_head(store *s, replica *r, const logger *log, spw_error *err);

/* Writes the preamble and a header with all of a version's side files to an empty file. */
spw_status store_write_cover(const store *s, int64_t number, file *out, spw_error *err);
