/* The files on their way to the bucket. Each goes up in parts, from a parcel that may still be
 * growing, and joins the contents once it is whole. Calls need the loop's lock, except the last. */
#pragma once

#include "hub/mirror/state.h"

#define MAX_UPLOADS 32
#define PART_WRITERS 8

typedef struct file_upload file_upload;

typedef struct {
    https_worker worker;
    struct upload_list *list;
    file_upload *upload; /* it keeps its part until that is stored; NULL if it has none */
    uint64_t part;

    /* The worker's while it is busy. */
    bucket_settings settings;
    size_t size;
    sha256 hashes[PART_PIECES];
    spw_error failure;
} part_writer;

typedef struct upload_list {
    mirror_state *state; /* the owner sets it */
    file_upload *items[MAX_UPLOADS];
    size_t count;
    part_writer writers[PART_WRITERS];
    uint64_t sent_bytes;
    int64_t busy_since;
    uint64_t sent_before_busy;
    int64_t dropped_at; /* when an upload last ended without its file */
} upload_list;

/* Returns the id that the file has in the bucket, or zero if there is no room for another upload.
 * `is_verified` says that the hub is making the file, or checking it anyway. */
uint64_t uploads_add(upload_list *l, parcel *p, upload_name name, bool is_verified);
/* Sends a part again that has been stored. */
void uploads_repair(upload_list *l, parcel *p, upload_name name, bool is_verified, uint64_t id,
                    uint64_t part);

/* Zero if that parcel is not on its way. */
uint64_t uploads_find_parcel(const upload_list *l, const parcel *p);
/* False if no upload has that id. Otherwise `parts` is how many of its first parts are stored. */
bool uploads_progress(const upload_list *l, uint64_t id, uint64_t *parts);
/* `out` has room for MAX_UPLOADS. Returns how many there are. */
size_t uploads_list_names(const upload_list *l, upload_name *out);

/* With `yields`, it begins no part. */
void uploads_tick(upload_list *l, bool yields);
/* Call it once the loop has stopped. */
void uploads_close(upload_list *l);
