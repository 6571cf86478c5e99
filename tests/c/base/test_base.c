/* The helpers under src/base that hold logic. */
#include "base/output.h"
#include "base/pool.h"
#include "base/sized.h"
#include "base/text.h"
#include "testing.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define BYTES(literal) ((slice){(const uint8_t *)(literal), sizeof(literal) - 1})

static void varints_round_trip_at_every_length(void **state) {
    (void)state;
    buffer out = {0};
    for (unsigned bits = 1; bits <= 64; bits++) {
        const uint64_t ends[] = {(uint64_t)1 << (bits - 1), UINT64_MAX >> (64 - bits)};
        for (size_t i = 0; i < COUNT_OF(ends); i++) {
            buffer_clear(&out);
            buffer_put_varint(&out, ends[i]);
            assert_int_equal(out.size, (bits + 6) / 7);
            reader in = reader_of(buffer_slice(&out));
            assert_int_equal(read_varint(&in), ends[i]);
            assert_true(reader_finished(&in));
        }
    }
    buffer_free(&out);
}

static void a_reader_fails_on_bad_input_and_stays_failed(void **state) {
    (void)state;
    const slice bad[] = {
        BYTES(""),
        BYTES("\x80"),
        BYTES("\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\x02"),
        BYTES("\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\xFF\x01more"),
        BYTES("\3ab"),
        BYTES("\4fourmore"),
        BYTES("\3a\0bmore"),
        BYTES("\1\xFFmore"),
    };
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        reader in = reader_of(bad[i]);
        char text[4] = "old";
        read_text(&in, text, sizeof text);
        assert_true(in.failed);
        assert_string_equal(text, "");
        assert_int_equal(read_u32(&in), 0);
        assert_false(reader_finished(&in));
    }
    reader in = reader_of(BYTES("\5\6"));
    assert_int_equal(read_bounded(&in, 5), 5);
    assert_int_equal(read_bounded(&in, 5), 0);
    assert_true(in.failed);
}

static void a_buffer_remembers_a_failure(void **state) {
    (void)state;
    buffer out = {0};
    buffer_put_u8(&out, 1);
    assert_null(buffer_extend(&out, SIZE_MAX));
    buffer_put_u8(&out, 2);
    assert_int_equal(out.size, 1);
    assert_fails(buffer_status(&out, &test_error), SPW_NO_MEMORY, "memory");
    buffer_free(&out);
}

static void only_well_formed_utf8_passes(void **state) {
    (void)state;
    const char *const good[] = {"",
                                "\x7F",
                                "\xC2\x80",
                                "\xED\x9F\xBF",
                                "\xEE\x80\x80",
                                "\xF0\x90\x80\x80",
                                "\xF4\x8F\xBF\xBF"};
    const char *const bad[] = {"\x80",
                               "\xC0\xAF",
                               "\xE0\x9F\xBF",
                               "\xED\xA0\x80",
                               "\xE2\x82",
                               "\xF0\x8F\xBF\xBF",
                               "\xF4\x90\x80\x80",
                               "\xC3(",
                               "\xF8\x88\x80\x80\x80"};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_true(text_is_utf8(good[i], strlen(good[i])));
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(text_is_utf8(bad[i], strlen(bad[i])));

    char line[] = "a\n\x1B[2J\xC2\x9B\xC3\xA9\x7F\xC3";
    text_make_printable(line);
    assert_string_equal(line, "a??[2J??\xC3\xA9??");
}

static void numbers_and_hex_are_read_strictly(void **state) {
    (void)state;
    uint64_t value;
    assert_true(text_to_u64("18446744073709551615", &value));
    assert_int_equal(value, UINT64_MAX);
    const char *const bad[] = {"",  "18446744073709551616", "99999999999999999999", "-1", " 1",
                               "1k"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(text_to_u64(bad[i], &value));

    uint8_t bytes[2];
    char hex[5];
    assert_true(hex_decode("0af1", 2, bytes));
    assert_memory_equal(bytes, "\x0A\xF1", 2);
    hex_encode(bytes, 2, hex);
    assert_string_equal(hex, "0af1");
    assert_false(hex_decode("0af", 2, bytes));
    assert_false(hex_decode("0ag1", 2, bytes));
}

static void a_long_message_keeps_its_start_and_its_cause(void **state) {
    (void)state;
    static char path[20000];
    memset(path, 'p', sizeof path - 1);
    spw_error err;
    error_set(&err, SPW_IO, "the cause");
    error_prefix(&err, "reading %s", path);
    assert_true(text_starts_with(err.message, "reading ppp"));
    assert_true(text_ends_with(err.message, "ppp: the cause"));
    assert_int_equal(err.status, SPW_IO);
}

static void older_and_newer_structs_are_read_by_their_size(void **state) {
    (void)state;
    struct {
        size_t size, old, current, future;
    } theirs = {2 * sizeof(size_t), 1, 2, 3};
    size_t ours[3];
    assert_ok(sized_read(ours, sizeof ours, &theirs, &test_error));
    assert_true(ours[1] == 1 && ours[2] == 0);
    ours[1] = 7;
    sized_write(&theirs, ours, sizeof ours);
    assert_true(theirs.size == 2 * sizeof(size_t) && theirs.old == 7 && theirs.current == 2);

    theirs.size = sizeof theirs;
    assert_fails(sized_read(ours, sizeof ours, &theirs, &test_error), SPW_INVALID, "newer");
    theirs.future = 0;
    assert_ok(sized_read(ours, sizeof ours, &theirs, &test_error));
    assert_int_equal(ours[2], 2);
    theirs.size = 0;
    assert_fails(sized_read(ours, sizeof ours, &theirs, &test_error), SPW_INVALID, "size");
}

typedef struct {
    atomic_uint runs[500], busy[4];
    size_t failing_from;
} task_log;

static spw_status log_task(void *context, size_t index, unsigned worker, spw_error *err) {
    task_log *log = context;
    if (worker >= COUNT_OF(log->busy) || log->busy[worker]++)
        return FAIL(err, SPW_INVALID, "two tasks share a worker");
    sched_yield();
    log->runs[index]++;
    log->busy[worker]--;
    return index < log->failing_from ? SPW_OK : FAIL(err, SPW_IO, "task %zu failed", index);
}

static void a_pool_runs_each_task_once_and_reports_the_first_failure(void **state) {
    (void)state;
    pool *workers;
    assert_ok(pool_open(4, &workers, &test_error));
    for (size_t count = 0; count < 40; count++) {
        task_log log = {.failing_from = 20};
        assert_fails(pool_run(workers, 500, log_task, &log, &test_error), SPW_IO, "task 20 failed");
        assert_int_equal(log.runs[24], 0);
        log = (task_log){.failing_from = SIZE_MAX};
        assert_ok(pool_run(workers, count, log_task, &log, &test_error));
        for (size_t i = 0; i < COUNT_OF(log.runs); i++)
            assert_int_equal(log.runs[i], i < count);
    }
    pool_close(workers);
    assert_fails(pool_open(POOL_MAX_THREADS + 1, &workers, &test_error), SPW_INVALID, "limit");
}

static char folder[] = "/tmp/sparrow-test-XXXXXX";

static int enter_folder(void **state) {
    (void)state;
    return !mkdtemp(folder) || chdir(folder) != 0;
}

static int remove_folder(void **state) {
    (void)state;
    path_remove(folder);
    return 0;
}

static void assert_holds(const char *path, slice wanted) {
    buffer found = {0};
    assert_ok(file_load(path, wanted.size, &found, &test_error));
    assert_int_equal(found.size, wanted.size);
    assert_memory_equal(found.data, wanted.data, wanted.size);
    buffer_free(&found);
}

static void a_draft_replaces_its_target_only_when_committed(void **state) {
    (void)state;
    pending_output kept, dropped, crashed;
    assert_ok(output_replace_file("target", BYTES("old"), 0600, &test_error));
    pending_output *const drafts[] = {&kept, &dropped, &crashed};
    for (size_t i = 0; i < COUNT_OF(drafts); i++) {
        assert_ok(output_begin(drafts[i], "target", &test_error));
        assert_ok(file_save(drafts[i]->path, BYTES("new"), 0600, &test_error));
    }
    const pending_output before = dropped;
    error_set(&test_error, SPW_IO, "cannot write %s: full", dropped.path);
    output_discard(&dropped, &test_error);
    assert_string_equal(test_error.message, "cannot write target: full");
    assert_false(path_exists(before.path));
    assert_holds("target", BYTES("old"));

    assert_ok(output_commit(&kept, &test_error));
    output_discard(&kept, NULL);
    assert_ok(output_sweep(".", &test_error));
    assert_false(path_exists(crashed.path));
    assert_holds("target", BYTES("new"));
}

static void folders_are_made_locked_and_removed_without_following_links(void **state) {
    (void)state;
    struct stat info;
    assert_ok(folder_create("a/b/c", 0700, &test_error));
    assert_int_equal(stat("a/b/c", &info), 0);
    assert_int_equal(info.st_mode & 0777, 0700);
    assert_ok(file_save("a/b/c/file", BYTES("kept"), 0600, &test_error));
    assert_fails(folder_create("a/b/c/file", 0700, &test_error), SPW_IO, "not a folder");

    file first, second;
    assert_ok(folder_lock(&first, "a", &test_error));
    assert_fails(folder_lock(&second, "a", &test_error), SPW_IO, "another Sparrow process");
    file_close(&first);
    assert_ok(folder_lock(&second, "a", &test_error));
    file_close(&second);

    assert_ok(folder_create("doomed", 0700, &test_error));
    assert_int_equal(symlink("../a", "doomed/link"), 0);
    path_remove("doomed");
    assert_false(path_exists("doomed"));
    assert_holds("a/b/c/file", BYTES("kept"));
}

static void a_file_that_shrinks_is_an_error(void **state) {
    (void)state;
    file f;
    char bytes[4];
    assert_ok(file_save("shrinking", BYTES("1234"), 0600, &test_error));
    assert_fails(file_load("shrinking", 3, &(buffer){0}, &test_error), SPW_FORMAT, "limit");
    assert_ok(file_open(&f, "shrinking", &test_error));
    assert_int_equal(truncate("shrinking", 2), 0);
    assert_fails(file_read(&f, 0, bytes, sizeof bytes, &test_error), SPW_IO, "became shorter");
    file_close(&f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(varints_round_trip_at_every_length),
        cmocka_unit_test(a_reader_fails_on_bad_input_and_stays_failed),
        cmocka_unit_test(a_buffer_remembers_a_failure),
        cmocka_unit_test(only_well_formed_utf8_passes),
        cmocka_unit_test(numbers_and_hex_are_read_strictly),
        cmocka_unit_test(a_long_message_keeps_its_start_and_its_cause),
        cmocka_unit_test(older_and_newer_structs_are_read_by_their_size),
        cmocka_unit_test(a_pool_runs_each_task_once_and_reports_the_first_failure),
        cmocka_unit_test(a_draft_replaces_its_target_only_when_committed),
        cmocka_unit_test(folders_are_made_locked_and_removed_without_following_links),
        cmocka_unit_test(a_file_that_shrinks_is_an_error),
    };
    return cmocka_run_group_tests(tests, enter_folder, remove_folder);
}
