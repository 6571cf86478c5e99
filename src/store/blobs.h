/* Named bytes that never change once they have their name, kept in a folder. This is all that the
 * store asks of a disk. Any thread may make these calls, and each of them can block. */
#pragma once

#include "base/file.h"

#define MAX_BLOB_NAME 30

typedef struct {
    char folder[PATH_MAX - MAX_BLOB_NAME - 2];
} blobs;

/* Returned by value, so that `blobs_path(...).text` can be an argument. */
typedef struct {
    char text[PATH_MAX];
} blob_path;

spw_status blobs_open(blobs *b, const char *folder, spw_error *err);

/* Calls `visit` for each name, in byte order, until one fails. */
spw_status blobs_visit(const blobs *b,
                       spw_status (*visit)(void *context, const char *name, spw_error *err),
                       void *context, spw_error *err);
/* Zero if there is no such blob. */
uint64_t blobs_size(const blobs *b, const char *name);
/* Where it can be read as a file. */
blob_path blobs_path(const blobs *b, const char *name);

/* Moves in a file that has been synced, in one durable step. It replaces a blob of that name. */
spw_status blobs_put(const blobs *b, const char *name, const char *path, spw_error *err);
/* Stores a small blob from memory, in one durable step. */
spw_status blobs_put_bytes(const blobs *b, const char *name, slice bytes, spw_error *err);
void blobs_remove(const blobs *b, const char *name);
