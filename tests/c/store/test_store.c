/* Routes and retention, on catalogs. */
#include "delivery/route.h"
#include "store/retention.h"
#include "testing.h"

#define MB ((uint64_t)1000000)
#define MODEL (1000 * MB)
#define ANCHOR (700 * MB)

static spw_digest digest_for(int64_t number) {
    spw_digest digest = {{1}};
    memcpy(digest.bytes + 8, &number, sizeof number);
    return digest;
}

static void add(catalog *s, uint64_t delta_bytes, uint64_t anchor_bytes) {
    int64_t number = catalog_head_number(s) + 1;
    const spw_version v = {.number = number,
                           .digest = digest_for(number),
                           .parent = digest_for(number - 1),
                           .dense_bytes = MODEL};
    assert_ok(catalog_add(s, &(catalog_entry){.version = v}, &test_error));
    if (anchor_bytes)
        assert_ok(catalog_add_file(s, key_of_anchor(&v), anchor_bytes, &test_error));
    if (delta_bytes)
        assert_ok(catalog_add_file(s, key_of_step(&v), delta_bytes, &test_error));
}

/* Versions 0 to `head`, with anchors at 0 and at `anchored`. */
static catalog chain(int64_t head, uint64_t delta_bytes, int64_t anchored) {
    catalog s = {0};
    for (int64_t number = 0; number <= head; number++)
        add(&s, number ? delta_bytes : 0, number == 0 || number == anchored ? ANCHOR : 0);
    return s;
}

static file_key key_for(int64_t from, int64_t to) {
    const spw_digest nothing = {0};
    return (file_key){{from, from == SPW_NO_VERSION ? nothing : digest_for(from)},
                      {to, digest_for(to)}};
}

#define assert_route(s, from, to, ...)                                                             \
    do {                                                                                           \
        file_key next, wanted = key_for(from, to);                                                 \
        assert_int_equal(route_find(s, &(route_request){__VA_ARGS__}, &next), ROUTE_FETCH);        \
        assert_memory_equal(&next, &wanted, sizeof next);                                          \
    } while (0)

static void routes_start_from_what_is_held(void **state) {
    (void)state;
    catalog s = chain(12, 5 * MB, 10);
    const spw_digest ninth = digest_for(9), newest = digest_for(12), foreign = digest_for(99);
    assert_route(&s, SPW_NO_VERSION, 10, NULL, SPW_NO_VERSION, .goal = 12);
    assert_route(&s, SPW_NO_VERSION, 0, NULL, SPW_NO_VERSION, .goal = 9);
    assert_int_equal(route_find(&s, &(route_request){&newest, 12, .goal = INT64_MAX - 1}, NULL),
                     ROUTE_NONE);
    assert_int_equal(route_find(&s, &(route_request){NULL, SPW_NO_VERSION, .goal = 13}, NULL),
                     ROUTE_NONE);
    assert_route(&s, 9, 10, &ninth, 9, .goal = 12);
    assert_int_equal(route_find(&s, &(route_request){&newest, 12, .goal = 12}, NULL),
                     ROUTE_ARRIVED);
    assert_route(&s, 9, 9, &ninth, SPW_NO_VERSION, .goal = 12);
    /* A number is believed only with its digest. */
    assert_route(&s, 9, 9, &ninth, 12, .goal = 12);
    assert_route(&s, SPW_NO_VERSION, 10, &foreign, 12, .goal = 12);
    catalog_remove_file(&s, key_for(9, 10));
    assert_route(&s, SPW_NO_VERSION, 10, &ninth, 9, .goal = 12);
    catalog_free(&s);
}

static void routes_count_decoding_and_round_trips_as_well_as_bytes(void **state) {
    (void)state;
    catalog s = chain(100, MB, 100);
    const spw_digest first = digest_for(0);
    /* 99 MB of deltas against 700 MB of anchor, but a hundred passes over the model. */
    assert_route(&s, 0, 1, &first, 0, 100, .bandwidth = MB, .decode_rate = MODEL);
    assert_route(&s, SPW_NO_VERSION, 100, &first, 0, 100, .bandwidth = 100 * MB,
                 .decode_rate = MODEL);
    assert_route(&s, 0, 1, &first, 0, 100, 100 * MB, .decode_rate = 100 * MODEL);
    assert_route(&s, SPW_NO_VERSION, 100, &first, 0, 100, 100 * MB, 100 * MODEL, 100000);
    catalog_free(&s);
}

static void a_delta_over_many_versions_is_taken_where_it_is_quicker(void **state) {
    (void)state;
    catalog s = chain(30, 10 * MB, 0);
    const spw_digest first = digest_for(0), second = digest_for(1);
    assert_ok(catalog_add_file(&s, key_for(0, 20), 50 * MB, &test_error));
    assert_ok(catalog_add_file(&s, key_for(0, 25), 500 * MB, &test_error));
    assert_route(&s, 0, 20, &first, 0, 30, .bandwidth = MB);
    assert_route(&s, 0, 1, &first, 0, 19, .bandwidth = MB);
    assert_route(&s, 1, 2, &second, 1, 30, .bandwidth = MB);
    assert_null(catalog_find_file(&s, (file_key){{0, second}, {20, digest_for(20)}}));
    catalog_free(&s);
}

static void assert_anchor_need(int64_t head, uint64_t delta_bytes, uint64_t limit,
                               anchor_need due) {
    catalog s = chain(head, delta_bytes, 0);
    s.limit = limit;
    assert_int_equal(retention_anchor_need(&s), due);
    catalog_free(&s);
}

static void anchors_bound_the_chain_in_length_and_bytes(void **state) {
    (void)state;
    assert_anchor_need(0, MB, 0, ANCHOR_NOT_DUE);
    assert_anchor_need(MAX_CHAIN - 1, MB, 0, ANCHOR_NOT_DUE);
    assert_anchor_need(MAX_CHAIN, MB, 0, ANCHOR_URGENT);
    assert_anchor_need(6, 100 * MB, 0, ANCHOR_NOT_DUE);
    assert_anchor_need(7, 100 * MB, 0, ANCHOR_DUE);
    assert_anchor_need(2, 100 * MB, 2 * MODEL, ANCHOR_NOT_DUE);
    assert_anchor_need(3, 100 * MB, 2 * MODEL, ANCHOR_URGENT);
}

static void clean_up_takes_the_oldest_and_spares_what_is_needed(void **state) {
    (void)state;
    catalog s = chain(12, 10 * MB, 10);
    s.limit = retention_used_bytes(&s) + MB;
    assert_ok(retention_make_room(&s, 0, false, NULL, &test_error));
    assert_int_equal(catalog_oldest_whole(&s), 0);
    assert_fails(retention_make_room(&s, 900 * MB, true, NULL, &test_error), SPW_REFUSED,
                 "--max-disk");
    assert_int_equal(catalog_oldest_whole(&s), 0);

    /* A crash must leave no file without its record, so each record goes after its files. */
    buffer removals = {0};
    assert_ok(retention_make_room(&s, ANCHOR + 15 * MB, false, &removals, &test_error));
    assert_int_equal(removals.size, 6 * sizeof(removal));
    for (size_t i = 0; i < 6; i++) {
        const removal *gone = (const removal *)removals.data + i;
        assert_true(gone->key.to.number == (int64_t)i / 2 && gone->is_record == i % 2);
    }
    buffer_free(&removals);
    assert_int_equal(s.entries[0].version.number, 3);
    assert_int_equal(catalog_oldest_whole(&s), 10);
    assert_int_equal(s.file_count, 10 + 1);
    catalog_free(&s);
}

static void pinned_files_go_only_when_it_is_urgent(void **state) {
    (void)state;
    catalog s = chain(12, 10 * MB, 10);
    s.limit = retention_used_bytes(&s);
    retention_pin(&s, key_for(SPW_NO_VERSION, 0));
    assert_fails(retention_make_room(&s, MB, false, NULL, &test_error), SPW_REFUSED, "too small");
    assert_int_equal(catalog_oldest_whole(&s), 0);
    assert_ok(retention_make_room(&s, MB, true, NULL, &test_error));
    assert_int_equal(catalog_oldest_whole(&s), 10);
    catalog_free(&s);
}

static void the_base_outlasts_its_version_and_goes_only_for_a_newer_one(void **state) {
    (void)state;
    catalog s = chain(200, 5 * MB, 150);
    buffer removals = {0};
    s.limit = 4 * ANCHOR;
    assert_ok(retention_make_room(&s, ANCHOR, false, &removals, &test_error));
    assert_true(s.entries[0].version.number > 50 && retention_used_bytes(&s) + ANCHOR <= s.limit);
    assert_true(catalog_base(&s)->version.number == 0 && catalog_base_bytes(&s) == ANCHOR);
    assert_int_equal(((const removal *)removals.data)->key.to.number, 1);
    assert_fails(retention_make_room(&s, 2 * ANCHOR, false, NULL, &test_error), SPW_REFUSED,
                 "small");
    assert_non_null(catalog_base(&s));

    buffer_clear(&removals);
    assert_ok(retention_make_room(&s, 2 * ANCHOR, true, &removals, &test_error));
    const removal *last = (const removal *)(removals.data + removals.size) - 1;
    assert_true(last->is_record && last->key.to.number == 0 && key_is_anchor(&last[-1].key));
    assert_null(catalog_base(&s));
    buffer_free(&removals);
    catalog_free(&s);
}

static void an_anchor_that_is_being_fetched_goes_after_the_steps_that_follow_it(void **state) {
    (void)state;
    catalog s = chain(3, ANCHOR, 3);
    s.limit = retention_used_bytes(&s);
    retention_pin(&s, key_for(SPW_NO_VERSION, 0));
    assert_ok(retention_make_room(&s, 2 * ANCHOR, true, NULL, &test_error));
    assert_non_null(catalog_find_file(&s, key_for(SPW_NO_VERSION, 0)));
    assert_null(catalog_find_file(&s, key_for(0, 1)));
    catalog_free(&s);
}

static void the_number_of_versions_is_bounded(void **state) {
    (void)state;
    catalog s = chain(MAX_RETAINED + 99, 100, MAX_RETAINED);
    assert_ok(retention_make_room(&s, 0, false, NULL, &test_error));
    assert_int_equal(s.count, MAX_RETAINED);
    catalog_free(&s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(routes_start_from_what_is_held),
        cmocka_unit_test(routes_count_decoding_and_round_trips_as_well_as_bytes),
        cmocka_unit_test(a_delta_over_many_versions_is_taken_where_it_is_quicker),
        cmocka_unit_test(anchors_bound_the_chain_in_length_and_bytes),
        cmocka_unit_test(clean_up_takes_the_oldest_and_spares_what_is_needed),
        cmocka_unit_test(pinned_files_go_only_when_it_is_urgent),
        cmocka_unit_test(the_base_outlasts_its_version_and_goes_only_for_a_newer_one),
        cmocka_unit_test(an_anchor_that_is_being_fetched_goes_after_the_steps_that_follow_it),
        cmocka_unit_test(the_number_of_versions_is_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
