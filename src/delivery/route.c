#include "delivery/route.h"

#include <math.h>
#include <stdlib.h>

#define GUESSED_BANDWIDTH 62500000 /* 500 Mbit/s */
#define GUESSED_DECODE_RATE 4000000000
/* How much slower zstd is than the sparse decoder, for the same weights. */
#define ANCHOR_SLOWDOWN 5
#define ROUND_TRIPS_PER_FILE 2

/* Decoding overlaps the transfer, so a file takes the longer of the two. */
static double seconds_for(const catalog *c, const route_request *r, const catalog_file *f) {
    double transfer = (double)f->bytes / (double)(r->bandwidth ? r->bandwidth : GUESSED_BANDWIDTH);
    double decode = (double)catalog_find(c, f->key.to.number)->version.dense_bytes *
                    (key_is_anchor(&f->key) ? ANCHOR_SLOWDOWN : 1) /
                    (double)(r->decode_rate ? r->decode_rate : GUESSED_DECODE_RATE);
    return fmax(transfer, decode) + ROUND_TRIPS_PER_FILE * r->round_trip_us / 1e6;
}

/* The shortest path of deltas from a version to the goal. Its time is infinite if there is none. */
typedef struct {
    double seconds;
    const catalog_file *first;
} path;

/* Counting versions, and not their numbers, passes over numbers that were skipped. */
static size_t steps_between(const catalog *c, int64_t from, int64_t to) {
    return catalog_count_since(c, from) - catalog_count_since(c, to);
}

/* Every delta leads to a later version, so one pass from the goal backwards finds the path. */
static path shortest_path(const catalog *c, const route_request *r, int64_t from) {
    const size_t length = steps_between(c, from, r->goal);
    path *paths =
        from <= r->goal && catalog_find(c, r->goal) ? calloc(length + 1, sizeof *paths) : NULL;
    if (!paths)
        return (path){INFINITY, NULL};
    for (size_t i = 0; i < length; i++)
        paths[i].seconds = INFINITY;
    const size_t first = catalog_first_file(c, from + 1);
    for (size_t i = catalog_first_file(c, r->goal + 1); i-- > first;) {
        const catalog_file *f = &c->files[i];
        if (f->key.from.number < from)
            continue;
        const double seconds =
            seconds_for(c, r, f) + paths[steps_between(c, from, f->key.to.number)].seconds;
        path *start = &paths[steps_between(c, from, f->key.from.number)];
        if (seconds < start->seconds)
            *start = (path){seconds, f};
    }
    const path found = paths[0];
    free(paths);
    return found;
}

/* The digest must match too: after a restore from backup, a number may name other weights. */
static bool holds_known_version(const catalog *c, const route_request *r) {
    if (!r->digest || r->number == SPW_NO_VERSION)
        return false;
    const catalog_entry *own = catalog_find(c, r->number), *child = catalog_child(c, r->number);
    return own ? digest_equal(&own->version.digest, r->digest)
               : child && digest_equal(&child->version.parent, r->digest);
}

static int64_t newest_with_digest(const catalog *c, const route_request *r) {
    for (const catalog_entry *entry = catalog_find(c, r->goal); r->digest && entry;
         entry = catalog_find(c, entry_parent_number(entry)))
        if (digest_equal(&entry->version.digest, r->digest))
            return entry->version.number;
    return SPW_NO_VERSION;
}

/* An anchor makes the engine load every tensor, so it never takes the place of a single delta. */
static bool anchor_is_quicker(const catalog *c, const route_request *r, const catalog_file *anchor,
                              int64_t from, double delta_seconds) {
    return anchor && entry_parent_number(catalog_find(c, anchor->key.to.number)) > from &&
           seconds_for(c, r, anchor) + shortest_path(c, r, anchor->key.to.number).seconds <
               delta_seconds;
}

route_verdict route_find(const catalog *c, const route_request *r, file_key *next) {
    const bool is_known = holds_known_version(c, r);
    const int64_t from = is_known ? r->number : newest_with_digest(c, r);
    if (is_known && from == r->goal)
        return ROUTE_ARRIVED;
    const catalog_file *anchor = catalog_anchor_for(c, r->goal);
    const path deltas = from == SPW_NO_VERSION ? (path){INFINITY, NULL} : shortest_path(c, r, from);
    if (isfinite(deltas.seconds) && !anchor_is_quicker(c, r, anchor, from, deltas.seconds))
        *next = is_known ? deltas.first->key : key_of_layout(&catalog_find(c, from)->version);
    else if (anchor)
        *next = anchor->key;
    else
        return ROUTE_NONE;
    return ROUTE_FETCH;
}
