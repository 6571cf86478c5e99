/* Memory that other processes of the host can map, through a file that has no name. It takes no
 * room in /dev/shm, and a process that is killed leaves none behind. */
#pragma once

#include "base/bytes.h"

typedef struct {
    int fd;
    uint8_t *start;
    uint64_t size;
    size_t users;
} shared_memory;

/* The caller is its first user. */
spw_status shared_memory_create(uint64_t size, shared_memory **out, spw_error *err);

static inline shared_memory *shared_memory_retain(shared_memory *s) {
    s->users++;
    return s;
}

/* Drops a reference, and frees the pages of a range that no other user needs. `s` may be NULL. */
void shared_memory_release(shared_memory *s, uint64_t offset, uint64_t size);
