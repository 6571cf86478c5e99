/* Routes and retention, on stores whose files exist only as sizes. */
#include "store/retention.h"
#include "store/route.h"
#include "testing.h"

#define MB ((uint64_t)1000000)
#define MODEL (1000 * MB)
#define ANCHOR (700 * MB)

static spw_digest digest_for(int64_t number) {
    spw_digest digest = {{1}};
    memcpy(digest.bytes + 8, &number, sizeof number);
    return digest;
}

static void add(store *s, uint64_t delta_bytes, uint64_t anchor_bytes) {
    int64_t number = store_head_number(s) + 1;
    store_entry entry = {.version = {.number = number,
                                     .digest = digest_for(number),
                                     .parent = digest_for(number - 1),
                                     .dense_bytes = MODEL},
                         .bytes = {delta_bytes, anchor_bytes}};
    assert_ok(store_reserve(s, &test_error));
    store_add(s, &entry);
}

/* Versions 0 to `head`, with anchors at 0 and at `anchored`. Nothing can be under its folder. */
static store chain(int64_t head, uint64_t delta_bytes, int64_t anchored) {
    store s = {.folder = "/dev/null"};
    for (int64_t number = 0; number <= head; number++)
        add(&s, number ? delta_bytes : 0, number == 0 || number == anchored ? ANCHOR : 0);
    return s;
}

#define assert_route(s, wanted_kind, wanted_number, ...)                                           \
    do {                                                                                           \
        route_step step = store_next_step(s, &(route_request){__VA_ARGS__});                       \
        assert_int_equal(step.kind, wanted_kind);                                                  \
        assert_int_equal(step.number, wanted_number);                                              \
    } while (0)

static void routes_start_from_what_is_held(void **state) {
    (void)state;
    store s = chain(12, 5 * MB, 10);
    const spw_digest ninth = digest_for(9), newest = digest_for(12), foreign = digest_for(99);
    assert_route(&s, ROUTE_ANCHOR, 10, NULL, SPW_NO_VERSION, .goal = 12);
    assert_route(&s, ROUTE_ANCHOR, 0, NULL, SPW_NO_VERSION, .goal = 9);
    assert_route(&s, ROUTE_NONE, SPW_NO_VERSION, NULL, SPW_NO_VERSION, .goal = 13);
    assert_route(&s, ROUTE_DELTA, 10, &ninth, 9, .goal = 12);
    assert_route(&s, ROUTE_ARRIVED, 12, &newest, 12, .goal = 12);
    assert_route(&s, ROUTE_COVER, 9, &ninth, SPW_NO_VERSION, .goal = 12);
    /* A number is believed only with its digest. */
    assert_route(&s, ROUTE_COVER, 9, &ninth, 12, .goal = 12);
    assert_route(&s, ROUTE_ANCHOR, 10, &foreign, 12, .goal = 12);
    store_find(&s, 10)->bytes[STORED_DELTA] = 0;
    assert_route(&s, ROUTE_ANCHOR, 10, &ninth, 9, .goal = 12);
    store_close(&s);
}

static void routes_count_decoding_and_round_trips_as_well_as_bytes(void **state) {
    (void)state;
    store s = chain(100, MB, 100);
    const spw_digest first = digest_for(0);
    /* 99 MB of deltas against 700 MB of anchor, but a hundred passes over the model. */
    assert_route(&s, ROUTE_DELTA, 1, &first, 0, 100, .bandwidth = MB, .decode_rate = MODEL);
    assert_route(&s, ROUTE_ANCHOR, 100, &first, 0, 100, .bandwidth = 100 * MB,
                 .decode_rate = MODEL);
    assert_route(&s, ROUTE_DELTA, 1, &first, 0, 100, 100 * MB, .decode_rate = 100 * MODEL);
    assert_route(&s, ROUTE_ANCHOR, 100, &first, 0, 100, 100 * MB, 100 * MODEL, 100000);
    store_close(&s);
}

static void assert_anchor_need(int64_t head, uint64_t delta_bytes, uint64_t limit,
                               anchor_need due) {
    store s = chain(head, delta_bytes, 0);
    s.limit = limit;
    assert_int_equal(store_anchor_need(&s), due);
    store_close(&s);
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
    store s = chain(12, 10 * MB, 10);
    s.limit = store_used_bytes(&s) + MB;
    assert_ok(store_make_room(&s, 0, false, &test_error));
    assert_int_equal(store_oldest_whole(&s), 0);
    assert_fails(store_make_room(&s, 900 * MB, true, &test_error), SPW_REFUSED, "--max-disk");
    assert_int_equal(store_oldest_whole(&s), 0);

    assert_ok(store_make_room(&s, ANCHOR + 15 * MB, false, &test_error));
    assert_int_equal(s.entries[0].version.number, 3);
    assert_int_equal(store_oldest_whole(&s), 10);
    assert_true(store_has_chain(&s, 2, 12));
    store_close(&s);
}

static void pinned_files_go_only_when_it_is_urgent(void **state) {
    (void)state;
    store s = chain(12, 10 * MB, 10);
    s.limit = store_used_bytes(&s);
    store_find(&s, 0)->pinned[STORED_ANCHOR] = true;
    for (int64_t number = 1; number <= 12; number++)
        store_find(&s, number)->pinned[STORED_DELTA] = true;
    assert_fails(store_make_room(&s, MB, false, &test_error), SPW_REFUSED, "too small");
    assert_int_equal(store_oldest_whole(&s), 0);
    assert_ok(store_make_room(&s, MB, true, &test_error));
    assert_int_equal(store_oldest_whole(&s), 10);
    store_close(&s);
}

static void the_number_of_versions_is_bounded(void **state) {
    (void)state;
    store s = chain(MAX_RETAINED + 99, 100, MAX_RETAINED);
    assert_ok(store_make_room(&s, 0, false, &test_error));
    assert_int_equal(s.count, MAX_RETAINED);
    store_close(&s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(routes_start_from_what_is_held),
        cmocka_unit_test(routes_count_decoding_and_round_trips_as_well_as_bytes),
        cmocka_unit_test(anchors_bound_the_chain_in_length_and_bytes),
        cmocka_unit_test(clean_up_takes_the_oldest_and_spares_what_is_needed),
        cmocka_unit_test(pinned_files_go_only_when_it_is_urgent),
        cmocka_unit_test(the_number_of_versions_is_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
