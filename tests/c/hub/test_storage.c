/* The hub's open files, on a loop that never starts. */
#include "held_worker.h"
#include "hub/storage/storage.h"
#include "testing.h"

#include <stdlib.h>

#define ANCHOR_BYTES (64 * MIB)

static void do_nothing(void *owner) {
    (void)owner;
}

static file_key add_empty_anchor(storage *s) {
    const catalog_entry first = {0};
    const file_key key = key_of_anchor(&first.version);
    file anchor;
    assert_ok(file_create(&anchor, store_path(&s->blobs, key).text, 0600, &test_error));
    assert_ok(file_truncate(&anchor, ANCHOR_BYTES, &test_error));
    file_close(&anchor);
    assert_ok(catalog_add(&s->catalog, &first, &test_error));
    assert_ok(catalog_add_file(&s->catalog, key, ANCHOR_BYTES, &test_error));
    return key;
}

static void hashing_ends_when_the_last_reader_leaves(void **state) {
    (void)state;
    char folder[] = "/tmp/sparrow-storage-XXXXXX";
    loop idle;
    storage s = {0};
    parcel *fetched;
    assert_non_null(mkdtemp(folder));
    assert_ok(loop_open(&idle, do_nothing, NULL, &test_error));
    assert_ok(storage_open(&s, &idle, folder, 0, &test_error));
    assert_ok(storage_fetch(&s, add_empty_anchor(&s), &fetched, &test_error));
    while (fetched->ready == 0) {
        run_file_tasks(&idle);
        storage_tick(&s);
    }
    parcel_release(&fetched);
    storage_tick(&s);
    const size_t still_open = s.open_count;
    size_t rounds = 0;
    while (run_file_tasks(&idle))
        rounds++;
    storage_close(&s);
    loop_close(&idle);
    path_remove(folder);
    assert_int_equal(still_open, 0);
    assert_int_equal(rounds, 2); /* the task that was under way, and closing the file */
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hashing_ends_when_the_last_reader_leaves),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
