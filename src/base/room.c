#include "base/room.h"

#include "base/text.h"

#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/vfs.h>
#include <unistd.h>

/* The two versions of Linux's control groups name the same figures differently. */
typedef struct {
    const char *controllers, *mount, *limit, *anonymous, *shared;
} cgroup_names;

static const cgroup_names cgroup_versions[] = {
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss ", "total_shmem "},
    {"::", "/sys/fs/cgroup", "memory.max", "anon ", "shmem "},
};

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return path_join(path, folder, name, NULL) == SPW_OK ? fopen(path, "re") : NULL;
}

/* The number after `key` at the start of a line, in bytes, or else `missing`. */
static uint64_t read_figure(const char *folder, const char *name, const char *key,
                            uint64_t missing) {
    FILE *in = open_in(folder, name);
    if (!in)
        return missing;
    uint64_t figure = missing;
    char line[256], *end;
    while (fgets(line, sizeof line, in)) {
        if (!text_starts_with(line, key))
            continue;
        uint64_t number = strtoull(line + strlen(key), &end, 10);
        if (end != line + strlen(key))
            figure = number * (text_starts_with(end, " kB") ? KIB : 1);
        break;
    }
    fclose(in);
    return figure;
}

static void apply_cgroup(ram_room *room, const cgroup_names *names, const char *folder) {
    uint64_t limit = read_figure(folder, names->limit, "", UINT64_MAX);
    uint64_t used = read_figure(folder, "memory.stat", names->anonymous, 0) +
                    read_figure(folder, "memory.stat", names->shared, 0);
    room->by_cgroup |= limit < room->limit;
    room->limit = min_u64(room->limit, limit);
    room->free = min_u64(room->free, limit - min_u64(used, limit));
}

/* Any group above the process's own may set the limit. In a container, only the top one may be
 * visible. */
static void apply_cgroups(ram_room *room, const cgroup_names *names, const char *root,
                          char *group) {
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        char folder[PATH_MAX];
        if (snprintf(folder, sizeof folder, "%s%s%s", root, names->mount, group) < PATH_MAX)
            apply_cgroup(room, names, folder);
    }
}

ram_room ram_room_read(const char *root) {
    char proc[PATH_MAX], line[PATH_MAX];
    snprintf(proc, sizeof proc, "%s/proc", root);
    ram_room room = {.limit = read_figure(proc, "meminfo", "MemTotal:", UINT64_MAX),
                     .free = read_figure(proc, "meminfo", "MemAvailable:", UINT64_MAX),
                     .own = read_figure(proc, "self/status", "RssAnon:", 0) +
                            read_figure(proc, "self/status", "RssShmem:", 0)};
    FILE *groups = open_in(proc, "self/cgroup");
    if (!groups)
        return room;
    while (fgets(line, sizeof line, groups)) {
        char *rest = line + strcspn(line, ":");
        for (size_t i = 0; i < COUNT_OF(cgroup_versions); i++) {
            const cgroup_names *names = &cgroup_versions[i];
            if (text_starts_with(rest, names->controllers))
                apply_cgroups(&room, names, root, rest + strlen(names->controllers));
        }
    }
    fclose(groups);
    return room;
}

disk_room disk_room_read(const file *f) {
    struct statfs info;
    if (fstatfs(f->fd, &info) != 0 || !info.f_blocks)
        return (disk_room){.free = UINT64_MAX};
    /* Root may use the blocks that are reserved from others. */
    uint64_t blocks = geteuid() == 0 ? info.f_bfree : info.f_bavail;
    return (disk_room){.free = blocks * (uint64_t)info.f_frsize,
                       .in_ram = info.f_type == TMPFS_MAGIC};
}
