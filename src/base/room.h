/* How much RAM and disk this process can have. */
#pragma once

#include "base/file.h"

typedef struct {
    uint64_t limit; /* the machine's RAM, or the lowest limit of the process's control groups */
    uint64_t free;  /* what is left of that, counting caches as free */
    uint64_t own;   /* what this process holds already */
    bool by_cgroup; /* a control group sets the limit */
} ram_room;

/* `root` is put before the paths in /proc and /sys, and is "" outside tests. */
ram_room ram_room_read(const char *root);

typedef struct {
    uint64_t free; /* UINT64_MAX if the file system does not tell */
    bool in_ram;
} disk_room;

disk_room disk_room_read(const file *f);
