/* File operations whose errors name the path. Files are read, not mapped: a mapped file that
 * someone truncates kills the process. */
#pragma once

#include "base/bytes.h"

#include <limits.h>

/* A zeroed struct is a closed file. Many threads may read and write at offsets at once. */
typedef struct {
    char *path;
    int fd;
    uint64_t size; /* when opened; file_append() keeps it up to date */
} file;

/* Opens a regular file for reading. */
spw_status file_open(file *f, const char *path, spw_error *err);
/* Creates a file that must not exist, for reading and writing. */
spw_status file_create(file *f, const char *path, unsigned mode, spw_error *err);
/* Opens a file for reading and writing, and creates it if it is missing. */
spw_status file_reopen(file *f, const char *path, spw_error *err);
/* A second handle on an open file. */
spw_status file_share(file *out, const file *f, spw_error *err);
/* Creates a file with no name in `folder`, or in $TMPDIR or /var/tmp if that is NULL. */
spw_status file_create_scratch(file *f, const char *folder, spw_error *err);
spw_status file_read(const file *f, uint64_t offset, void *out, size_t size, spw_error *err);
spw_status file_write(const file *f, uint64_t offset, const void *data, size_t size,
                      spw_error *err);
spw_status file_append(file *f, const void *data, size_t size, spw_error *err);
spw_status file_truncate(const file *f, uint64_t size, spw_error *err);
/* Gives back the disk space of the first `size` bytes, if the file system can. */
void file_discard_start(const file *f, uint64_t size);
spw_status file_sync(const file *f, spw_error *err);
void file_close(file *f);

/* How many files and sockets this process may have open. */
uint64_t open_file_limit(void);

/* Appends a whole file of at most `limit` bytes to `out`. */
spw_status file_load(const char *path, uint64_t limit, buffer *out, spw_error *err);
/* Creates a file with these contents, and syncs it. */
spw_status file_save(const char *path, slice contents, unsigned mode, spw_error *err);

spw_status path_join(char out[PATH_MAX], const char *folder, const char *name, spw_error *err);
bool path_exists(const char *path);
bool path_is_folder(const char *path);
/* True if both exist and are one file, under whatever names. */
bool path_same_file(const char *a, const char *b);
/* Removes a file or a folder with its contents, as far as it can. Links are not followed. */
void path_remove(const char *path);

/* Creates a folder and any missing parents. */
spw_status folder_create(const char *path, unsigned mode, spw_error *err);
/* How many levels folder_create() would have to make. */
size_t folder_count_missing(const char *path);
/* Removes the last `levels` folders of the path, deepest first, but only if they are empty. */
void folder_remove_empty(const char *path, size_t levels);
spw_status folder_sync(const char *path, spw_error *err);
/* Calls `visit` for each entry, in byte order, until one fails. */
spw_status folder_visit(const char *path,
                        spw_status (*visit)(void *context, const char *name, spw_error *err),
                        void *context, spw_error *err);
/* Fails unless a new folder can take this path without replacing anything. */
spw_status folder_check_vacant(const char *path, spw_error *err);
/* Keeps other processes from locking the folder until `lock` is closed. */
spw_status folder_lock(file *lock, const char *path, spw_error *err);
