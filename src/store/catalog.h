/* Which versions a run has, and which files lead to them. A catalog does no I/O. */
#pragma once

#include "checkpoint/digest.h"
#include "protocol/origin.h"

/* A file takes a client from one set of weights to another, and is known by their digests. Each
 * digest comes with its version's number, since two versions may have the same weights and
 * different side files.
 *
 * An anchor leads from nothing. A layout, which is made on demand and not stored, leads from a
 * version's weights to that same version. */
typedef struct {
    spw_version_id from, to;
} file_key;

static inline file_key key_of_anchor(const spw_version *v) {
    return (file_key){{.number = SPW_NO_VERSION}, {v->number, v->digest}};
}

/* What was uploaded for the version: a delta from its parent, or an anchor for version 0. A step's
 * key always has the number before its own, even if that one was skipped. */
static inline file_key key_of_step(const spw_version *v) {
    return v->number ? (file_key){{v->number - 1, v->parent}, {v->number, v->digest}}
                     : key_of_anchor(v);
}

static inline file_key key_of_layout(const spw_version *v) {
    return (file_key){{v->number, v->digest}, {v->number, v->digest}};
}

static inline bool key_is_anchor(const file_key *key) {
    return key->from.number == SPW_NO_VERSION;
}

static inline bool key_is_layout(const file_key *key) {
    return key->from.number == key->to.number;
}

static inline bool key_equal(const file_key *a, const file_key *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

typedef struct {
    spw_version version;
    uint64_t upload;    /* the upload's id, which identifies a repeated upload */
    base_origin origin; /* only version 0 can have one */
    uint64_t skipped; /* numbers between its parent's and its own, which a lost hub may have used */
    bool has_integers; /* its delta may have blocks in that encoding */
} catalog_entry;

/* SPW_NO_VERSION for version 0. */
static inline int64_t entry_parent_number(const catalog_entry *entry) {
    return entry->version.number - 1 - (int64_t)entry->skipped;
}

typedef struct {
    file_key key;
    uint64_t bytes;
    bool pinned; /* a client is fetching it */
} catalog_file;

/* All zeros is an empty catalog. Pointers into it are valid until it next changes. */
typedef struct {
    catalog_entry *entries; /* each is the parent of the next */
    size_t count, capacity;
    catalog_file *files; /* by the version that they lead to, and then the shortest step first */
    size_t file_count, file_capacity;
    uint64_t limit;             /* in bytes, or zero for the default */
    uint64_t first_pinned_step; /* clients will need each delta from this version on; or zero */

    /* Version 0 is the run's base. It stays here, with its anchor, once the list has moved on. */
    catalog_entry base;
    uint64_t base_bytes;    /* zero unless it is here */
    uint64_t derived_bytes; /* of files that were made for joiners, and have no name */
} catalog;

void catalog_free(catalog *c);

/* If the entry does not follow the newest one, all earlier entries but the base are dropped. */
spw_status catalog_add(catalog *c, const catalog_entry *entry, spw_error *err);
/* Replaces a file that has the same key. */
spw_status catalog_add_file(catalog *c, file_key key, uint64_t bytes, spw_error *err);
void catalog_remove_file(catalog *c, file_key key);

/* Each gives NULL if there is none. */
const catalog_entry *catalog_find(const catalog *c, int64_t number);
const catalog_entry *catalog_head(const catalog *c);
/* The version whose parent has this number. The parent need not be in the catalog. */
const catalog_entry *catalog_child(const catalog *c, int64_t number);
const catalog_file *catalog_find_file(const catalog *c, file_key key);
/* The newest anchor from which the deltas lead to that version. */
const catalog_file *catalog_anchor_for(const catalog *c, int64_t number);

/* Version 0, if its anchor is stored, and that anchor's size. Otherwise NULL and zero. */
const catalog_entry *catalog_base(const catalog *c);
uint64_t catalog_base_bytes(const catalog *c);

/* Like catalog_find(), but it also finds a base that has left the list. */
static inline const catalog_entry *catalog_find_stored(const catalog *c, int64_t number) {
    return number == 0 && c->base_bytes ? &c->base : catalog_find(c, number);
}

static inline int64_t catalog_head_number(const catalog *c) {
    return c->count ? c->entries[c->count - 1].version.number : SPW_NO_VERSION;
}

/* The index in `entries` of the first version with this number or a later one. */
size_t catalog_first_entry(const catalog *c, int64_t number);

/* How many of its versions are later than this one. */
static inline size_t catalog_count_since(const catalog *c, int64_t number) {
    return number < INT64_MAX ? c->count - catalog_first_entry(c, number + 1) : 0;
}

/* The index in `files` of the first file that leads to this version or a later one. */
size_t catalog_first_file(const catalog *c, int64_t number);

/* The size of the steps that lead from this version to the newest. UINT64_MAX if one is missing. */
uint64_t catalog_bytes_since(const catalog *c, int64_t number);

/* The oldest version such that it and all later ones can be rebuilt, or SPW_NO_VERSION. */
int64_t catalog_oldest_whole(const catalog *c);
