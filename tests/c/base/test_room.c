/* The RAM that a process may have, read from copies of the files that Linux gives. */
#include "base/room.h"
#include "testing.h"

#include <stdlib.h>
#include <unistd.h>

static char root[] = "/tmp/sparrow-test-XXXXXX";

static void put(const char *folder, const char *name, const char *text) {
    char parent[PATH_MAX], path[PATH_MAX];
    assert_ok(path_join(parent, root, folder, &test_error));
    assert_ok(folder_create(parent, 0700, &test_error));
    assert_ok(path_join(path, parent, name, &test_error));
    assert_ok(file_save(path, (slice){(const uint8_t *)text, strlen(text)}, 0600, &test_error));
}

static int make_machine(void **state) {
    (void)state;
    memset(root + strlen(root) - 6, 'X', 6);
    assert_non_null(mkdtemp(root));
    put("proc", "meminfo", "MemTotal:  67108864 kB\nMemFree:  1 kB\nMemAvailable:  33554432 kB\n");
    put("proc/self", "status",
        "Name:\tx\nRssAnon:\t 1024 kB\nRssFile:\t 9 kB\nRssShmem:\t 2048 kB\n");
    return 0;
}

static int remove_machine(void **state) {
    (void)state;
    path_remove(root);
    return 0;
}

static void assert_room(uint64_t limit, uint64_t free_bytes, bool by_cgroup) {
    ram_room room = ram_room_read(root);
    assert_int_equal(room.limit, limit);
    assert_int_equal(room.free, free_bytes);
    assert_int_equal(room.own, 3 * MIB);
    assert_int_equal(room.by_cgroup, by_cgroup);
}

static void groups_without_limits_leave_the_machines_ram(void **state) {
    (void)state;
    assert_room(64 * GIB, 32 * GIB, false);
    put("proc/self", "cgroup", "4:memory:/a\n0::/a\n");
    put("sys/fs/cgroup/a", "memory.max", "max\n");
    put("sys/fs/cgroup/memory/a", "memory.limit_in_bytes", "9223372036854771712\n");
    assert_room(64 * GIB, 32 * GIB, false);
}

static void the_lowest_limit_above_the_process_counts(void **state) {
    (void)state;
    put("proc/self", "cgroup", "0::/slurm/job/step\n");
    put("sys/fs/cgroup/slurm/job/step", "memory.max", "max\n");
    put("sys/fs/cgroup/slurm/job", "memory.max", "8589934592\n");
    put("sys/fs/cgroup/slurm/job", "memory.stat",
        "anon 1073741824\nfile 5368709120\nshmem 1073741824\nanon_thp 7\nshmem_thp 7\n");
    put("sys/fs/cgroup/slurm", "memory.max", "17179869184\n");
    put("sys/fs/cgroup/other", "memory.max", "1\n");
    assert_room(8 * GIB, 6 * GIB, true);
}

static void a_container_sees_its_own_group_at_the_top(void **state) {
    (void)state;
    put("proc/self", "cgroup", "0::/\n");
    put("sys/fs/cgroup", "memory.max", "4294967296\n");
    put("sys/fs/cgroup", "memory.stat", "anon 5368709120\n");
    assert_room(4 * GIB, 0, true);
}

static void the_first_version_names_a_group_that_a_container_cannot_see(void **state) {
    (void)state;
    put("proc/self", "cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
    put("sys/fs/cgroup/memory", "memory.limit_in_bytes", "4294967296\n");
    put("sys/fs/cgroup/memory", "memory.stat", "rss 1\ntotal_rss 1073741824\ntotal_rss_huge 7\n");
    assert_room(4 * GIB, 3 * GIB, true);
}

static void this_machine_gives_figures(void **state) {
    (void)state;
    ram_room room = ram_room_read("");
    assert_in_range(room.limit, 1, (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    assert_in_range(room.free, 1, room.limit);
    assert_in_range(room.own, 1, room.limit);
}

#define on_a_machine(test) cmocka_unit_test_setup_teardown(test, make_machine, remove_machine)

int main(void) {
    const struct CMUnitTest tests[] = {
        on_a_machine(groups_without_limits_leave_the_machines_ram),
        on_a_machine(the_lowest_limit_above_the_process_counts),
        on_a_machine(a_container_sees_its_own_group_at_the_top),
        on_a_machine(the_first_version_names_a_group_that_a_container_cannot_see),
        cmocka_unit_test(this_machine_gives_figures),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
