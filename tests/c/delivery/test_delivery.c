/* Who fetches from whom, and who waits. */
#include "delivery/descriptors.h"
#include "delivery/yielding.h"
#include "testing.h"

#define MINUTE 60000

static recipient fleet[8];
static size_t fleet_size;

static int empty_fleet(void **state) {
    (void)state;
    fleet_size = 0;
    return 0;
}

static recipient *add(const char *region, bool offers_relay) {
    fleet[fleet_size] = (recipient){.number = fleet_size + 1,
                                    .region = region,
                                    .offers_relay = offers_relay,
                                    .wanted_streams = DEFAULT_STREAMS};
    return &fleet[fleet_size++];
}

static void assign(uint32_t hub_streams, int64_t now) {
    recipient *all[COUNT_OF(fleet)];
    for (size_t i = 0; i < fleet_size; i++)
        all[i] = &fleet[i];
    sources_assign(all, fleet_size, hub_streams, now);
}

static void each_region_fetches_through_its_oldest_relay(void **state) {
    (void)state;
    const recipient *early = add("west", false), *east = add("east", true),
                    *west = add("west", true), *second = add("west", true),
                    *beside = add("east", false), *alone = add("", true), *other = add("", false);
    recipient *publisher = add("west", false);
    publisher->publisher_parts = 1;
    assign(DEFAULT_HUB_STREAMS, 0);
    assert_true(early->relay == west->number && second->relay == west->number);
    assert_int_equal(beside->relay, east->number);
    assert_false(east->relay || west->relay || alone->relay || other->relay || publisher->relay);
}

static void a_relay_that_is_ready_goes_before_one_that_is_joining(void **state) {
    (void)state;
    recipient *joining = add("r", true), *ready = add("r", true);
    ready->is_ready = true;
    assign(DEFAULT_HUB_STREAMS, 0);
    assert_true(joining->relay == ready->number && !ready->relay);
    /* Unless it has only been quicker to decode their shared download. */
    ready->joined_from = joining->number;
    assign(DEFAULT_HUB_STREAMS, 0);
    assert_true(ready->relay == joining->number && !joining->relay);
}

static void a_cold_window_fills_a_link_and_keeps_its_queue_short(void **state) {
    (void)state;
    const uint64_t rates[] = {1000, 12500, 1250000}; /* in bytes a millisecond */
    for (size_t i = 0; i < COUNT_OF(rates); i++) {
        cold_window w = {0};
        uint64_t delivered = 0, window = 0;
        for (int64_t now = 1; now < 5000; now++) {
            window = cold_window_update(&w, delivered, 100, now);
            delivered += min_u64(rates[i], window / 100);
        }
        assert_in_range(window, 200 * rates[i], 500 * rates[i]);
    }
}

static void a_relay_that_fails_is_avoided_for_five_minutes(void **state) {
    (void)state;
    add("r", true);
    recipient *second = add("r", true);
    for (int i = 0; i < 3; i++)
        add("r", true);
    recipient *follower = add("r", false);
    sources_avoid(second, 1, 0);
    for (uint64_t relay = 1; relay <= AVOIDED_RELAYS; relay++) {
        assign(DEFAULT_HUB_STREAMS, 0);
        assert_int_equal(follower->relay, relay);
        sources_avoid(follower, relay, 0);
    }
    assign(DEFAULT_HUB_STREAMS, 5 * MINUTE - 1);
    assert_false(follower->relay || second->relay);
    assign(DEFAULT_HUB_STREAMS, 5 * MINUTE);
    assert_true(follower->relay == 1 && second->relay == 1);
    assert_true(sources_has_failed(second, 1) && !sources_has_failed(second, 3));
}

static void the_hubs_streams_are_shared_by_those_who_fetch_from_it(void **state) {
    (void)state;
    const recipient *relay = add("r", true), *lone = add("", false);
    add("r", false);
    recipient *part = add("", false);
    part->publisher_parts = 16;
    assign(DEFAULT_HUB_STREAMS, 0);
    assert_true(relay->hub_streams == DEFAULT_STREAMS && part->hub_streams == 4);
    assign(6, 0);
    assert_true(relay->hub_streams == 3 && lone->hub_streams == 3 && part->hub_streams == 4);
    assign(1, 0);
    assert_true(relay->hub_streams == 1 && lone->hub_streams == 1);
}

static bool limit_streams(uint64_t descriptors) {
    recipient *all[COUNT_OF(fleet)];
    for (size_t i = 0; i < fleet_size; i++)
        all[i] = &fleet[i];
    assign(DEFAULT_HUB_STREAMS, 0);
    const descriptor_plan plan = descriptors_plan(descriptors);
    return descriptors_limit_streams(&plan, all, fleet_size);
}

static void streams_fit_the_descriptors_of_the_hub_and_of_each_relay(void **state) {
    (void)state;
    recipient *relay = add("r", true), *publisher = add("", false);
    const recipient *lone = add("", false), *served = add("r", false);
    add("r", false);
    publisher->publisher_parts = 1;
    assert_false(limit_streams(1024));
    assert_true(served->hub_streams == DEFAULT_STREAMS && served->relay_streams == 0);
    relay->relay_room = 7;
    assert_true(limit_streams(64));
    assert_true(relay->hub_streams == 5 && lone->hub_streams == 5 && publisher->hub_streams == 6);
    assert_true(served->hub_streams == 1 && served->relay_streams == 3);

    const descriptor_plan plan = descriptors_plan(256);
    assert_int_equal(descriptors_most_followers(&plan, 0), 58);
    assert_int_equal(descriptors_most_followers(&plan, 64), 5);
    assert_true(descriptors_fit_publishers(&plan, 11, 58));
    assert_false(descriptors_fit_publishers(&plan, 12, 58));
}

static void only_the_newest_delta_and_the_steps_of_those_who_have_joined_are_live(void **state) {
    (void)state;
    const spw_version v = {.number = 5};
    const file_key step = key_of_step(&v), anchor = key_of_anchor(&v), layout = key_of_layout(&v),
                   cumulative = {.to.number = 5};
    assert_true(transfer_is_live(&step, 4, false) && transfer_is_live(&step, 5, false));
    assert_true(transfer_is_live(&step, 6, true) && !transfer_is_live(&step, 6, false));
    assert_false(transfer_is_live(&anchor, 5, true) || transfer_is_live(&layout, 5, true) ||
                 transfer_is_live(&cumulative, 5, true));
}

static void cold_transfers_wait_while_live_ones_move_for_most_of_a_step(void **state) {
    (void)state;
    yielding y = {0};
    assert_int_equal(yielding_ends_at(&y), 0);
    yielding_on_upload(&y, 1, 100000);
    assert_true(yielding_ends_at(&y) < 100000);
    yielding_on_live_sent(&y, 100010);
    assert_int_equal(yielding_ends_at(&y), 100260);
    yielding_on_live_sent(&y, 144900);
    assert_int_equal(yielding_ends_at(&y), 145000);

    /* A second attempt at a version counts its step from the version before. */
    yielding_on_upload(&y, 2, 147000);
    yielding_on_upload(&y, 2, 148000);
    yielding_on_live_sent(&y, 183900);
    assert_int_equal(yielding_ends_at(&y), 184000);
    assert_true(yielding_spares_relay(0, 1000) && !yielding_spares_relay(1, 1000));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(each_region_fetches_through_its_oldest_relay, empty_fleet),
        cmocka_unit_test_setup(a_relay_that_is_ready_goes_before_one_that_is_joining, empty_fleet),
        cmocka_unit_test(a_cold_window_fills_a_link_and_keeps_its_queue_short),
        cmocka_unit_test_setup(a_relay_that_fails_is_avoided_for_five_minutes, empty_fleet),
        cmocka_unit_test_setup(the_hubs_streams_are_shared_by_those_who_fetch_from_it, empty_fleet),
        cmocka_unit_test_setup(streams_fit_the_descriptors_of_the_hub_and_of_each_relay,
                               empty_fleet),
        cmocka_unit_test(only_the_newest_delta_and_the_steps_of_those_who_have_joined_are_live),
        cmocka_unit_test(cold_transfers_wait_while_live_ones_move_for_most_of_a_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
