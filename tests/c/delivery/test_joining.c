/* Where a follower's next file comes from. The run has 40 steps, and anchors at 0 and 30. */
#include "delivery/joining.h"
#include "testing.h"

#define HEAD 40
#define STEP_BYTES 1000000
#define ANCHOR_BYTES 700000000

static catalog run;
static relay_view relay;
static join_request request;
static spw_digest held;

static spw_digest digest_for(int64_t number) {
    spw_digest digest = {{1}};
    memcpy(digest.bytes + 8, &number, sizeof number);
    return digest;
}

static int set_up(void **state) {
    (void)state;
    catalog_free(&run);
    for (int64_t n = 0; n <= HEAD; n++) {
        const spw_version v = {.number = n,
                               .digest = digest_for(n),
                               .parent = digest_for(n - 1),
                               .dense_bytes = 1000000000};
        assert_ok(catalog_add(&run, &(catalog_entry){v, .origin.repository = "r"}, &test_error));
        assert_ok(catalog_add_file(&run, key_of_step(&v), STEP_BYTES, &test_error));
        if (n % 30 == 0)
            assert_ok(catalog_add_file(&run, key_of_anchor(&v), ANCHOR_BYTES, &test_error));
    }
    relay =
        (relay_view){.is_ready = true, .reached = HEAD, .kept_from = 35, .anchor = SPW_NO_VERSION};
    request = (join_request){.route = {.number = SPW_NO_VERSION, .goal = HEAD},
                             .is_starting = true,
                             .hub_can_derive = true};
    return 0;
}

static void hold(int64_t number) {
    held = digest_for(number);
    request.route.digest = &held;
    request.route.number = number;
}

#define assert_action(wanted) assert_int_equal(joining_next(&run, &request).action, wanted)
#define assert_fetch(from_number, to_number, source)                                               \
    do {                                                                                           \
        const join_step step = joining_next(&run, &request);                                       \
        assert_true(step.action == JOIN_FETCH && step.via == (source));                            \
        assert_true(step.file.from.number == (from_number) && step.file.to.number == (to_number)); \
    } while (0)

static void a_lone_joiner_takes_the_base_if_it_can_and_else_the_anchor(void **state) {
    (void)state;
    assert_fetch(SPW_NO_VERSION, 30, VIA_HUB);
    request.base = BASE_FETCHABLE;
    assert_action(JOIN_BASE);
    request.cumulative_bytes = ANCHOR_BYTES;
    assert_fetch(SPW_NO_VERSION, 30, VIA_HUB);
    request.cumulative_bytes = 0;
    run.entries[0].origin.repository[0] = '\0';
    assert_fetch(SPW_NO_VERSION, 30, VIA_HUB);
    request.base = BASE_AT_HAND;
    assert_action(JOIN_BASE);
    request.hub_can_derive = false;
    assert_fetch(SPW_NO_VERSION, 30, VIA_HUB);
}

static void only_a_joiner_gets_a_cumulative_delta_and_only_after_a_few_steps(void **state) {
    (void)state;
    hold(0);
    assert_action(JOIN_CUMULATIVE);
    request.route.goal = 4;
    assert_fetch(0, 1, VIA_HUB);
    request.route.goal = HEAD;
    request.is_starting = false;
    assert_fetch(0, 1, VIA_HUB);
}

static void a_joiner_takes_the_steps_after_its_start_although_an_anchor_is_quicker(void **state) {
    (void)state;
    request.base = BASE_AT_HAND;
    request.route.bandwidth = 10000000000;
    hold(10);
    assert_fetch(10, 11, VIA_HUB);
    request.is_starting = false;
    assert_fetch(SPW_NO_VERSION, 30, VIA_HUB);
}

static void a_joiner_waits_for_its_relay_and_prefers_it_to_the_base(void **state) {
    (void)state;
    request.relay = &relay;
    request.base = BASE_AT_HAND;
    assert_action(JOIN_SNAPSHOT);
    relay.is_ready = false;
    assert_action(JOIN_WAIT);
    relay.anchor = 0;
    assert_action(JOIN_WAIT);
    relay.anchor = 30;
    assert_fetch(SPW_NO_VERSION, 30, VIA_RELAY);
    relay.anchor = SPW_NO_VERSION;
    relay.is_stuck = true;
    assert_action(JOIN_BASE);
}

static void steps_come_from_the_relay_that_has_them(void **state) {
    (void)state;
    request.relay = &relay;
    hold(35);
    assert_fetch(35, 36, VIA_RELAY);
    hold(33);
    assert_fetch(33, 34, VIA_HUB);
    hold(32);
    assert_action(JOIN_SNAPSHOT);
    request.took_snapshot = true;
    assert_fetch(32, 33, VIA_HUB);

    hold(38);
    relay = (relay_view){.reached = 37, .kept_from = 30, .anchor = SPW_NO_VERSION};
    assert_fetch(38, 39, VIA_HUB);
    request.started_from_relay = true;
    assert_action(JOIN_WAIT);
    request.is_starting = false;
    assert_fetch(38, 39, VIA_HUB);
    assert_int_equal(joining_source_of_upload(&run, &relay), VIA_HUB);
}

static void what_is_made_for_joiners_is_reused_until_it_is_stale(void **state) {
    (void)state;
    assert_true(joining_snapshot_is_fresh(&run, &relay, 35));
    assert_false(joining_snapshot_is_fresh(&run, &relay, 34));
    relay.kept_from = 0;
    assert_false(joining_snapshot_is_fresh(&run, &relay, 31));
    assert_true(joining_cumulative_is_fresh(&run, 35, 20 * STEP_BYTES, false));
    assert_false(joining_cumulative_is_fresh(&run, 34, 20 * STEP_BYTES, false));
    assert_true(joining_cumulative_is_fresh(&run, 20, 10 * STEP_BYTES, true));
    assert_false(joining_cumulative_is_fresh(&run, 19, 10 * STEP_BYTES, true));
}

static void a_joiner_takes_the_base_from_a_bucket_that_lacks_the_anchor(void **state) {
    (void)state;
    bucket_contents bucket = {0};
    request.bucket = &bucket;
    assert_fetch(SPW_NO_VERSION, 30, VIA_HUB);
    assert_ok(contents_add(&bucket, &(bucket_file){1, PARCEL_ANCHOR, .entry = run.entries[0]},
                           &test_error));
    assert_fetch(SPW_NO_VERSION, 0, VIA_HUB);
    assert_ok(contents_add(&bucket, &(bucket_file){2, PARCEL_ANCHOR, .entry = run.entries[30]},
                           &test_error));
    assert_fetch(SPW_NO_VERSION, 30, VIA_HUB);
    contents_free(&bucket);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_lone_joiner_takes_the_base_if_it_can_and_else_the_anchor, set_up),
        cmocka_unit_test_setup(only_a_joiner_gets_a_cumulative_delta_and_only_after_a_few_steps,
                               set_up),
        cmocka_unit_test_setup(
            a_joiner_takes_the_steps_after_its_start_although_an_anchor_is_quicker, set_up),
        cmocka_unit_test_setup(a_joiner_waits_for_its_relay_and_prefers_it_to_the_base, set_up),
        cmocka_unit_test_setup(a_joiner_takes_the_base_from_a_bucket_that_lacks_the_anchor, set_up),
        cmocka_unit_test_setup(steps_come_from_the_relay_that_has_them, set_up),
        cmocka_unit_test_setup(what_is_made_for_joiners_is_reused_until_it_is_stale, set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
