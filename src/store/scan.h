/* Checks a stored delta or anchor against its checksums, a part at a time. Each call can block. */
#pragma once

#include "store/store.h"

/* To begin, set the key and zero the rest. */
typedef struct {
    file_key key;
    uint64_t offset;
    bool finished;
} file_scan;

/* Reads about `bytes` more, from the disk and not from its cache. A failure is only a suspicion,
 * since the file may have been replaced between two calls. store_check() settles it. */
spw_status scan_continue(const blobs *b, file_scan *scan, uint64_t bytes, spw_error *err);

/* Another process, such as a backup, leaves a note to have the hub check a version's file first. */
void scan_request(const blobs *b, int64_t number);
/* Removes the note. SPW_NO_VERSION if there is none. */
int64_t scan_take_request(const blobs *b);
