#include "ledger_trace.h"

#define FAST 1
#define SLOW 2
#define MEASURED_AT 10000

static uint32_t leases_of(uint64_t id) {
    ledger_actor_view actor = {0};
    assert_true(ledger_find_actor(traced, id, &actor));
    return actor.leases;
}

#define assert_leases(fast, slow)                                                                  \
    do {                                                                                           \
        assert_int_equal(leases_of(FAST), fast);                                                   \
        assert_int_equal(leases_of(SLOW), slow);                                                   \
    } while (0)

/* Two actors that have each run one job: FAST in 2 s, and SLOW in `slow_ms`. */
static void measure_two(ledger_policy policy, int64_t slow_ms, uint32_t capacity) {
    trace_begin((ledger_options){.policy = policy, .first_lease_ms = 1000000, .in_flight = true});
    AT(0, join(FAST, 0, capacity), "");
    AT(0, join(SLOW, 0, capacity), "");
    assert_ok(trace_apply(0, submit(0, 0, 0, 2)));
    AT(0, from(FAST, LEDGER_PROGRESS, 1), "");
    AT(0, from(SLOW, LEDGER_PROGRESS, 2), "");
    AT(2000, result(FAST, 1, 0), "accepted");
    AT(slow_ms, result(SLOW, 2, 0), "accepted finished0");
}

static void start_all(int64_t now, uint64_t batch) {
    ledger_job_row row;
    for (uint32_t i = 0; ledger_find_job(traced, batch, i, &row); i++)
        if (row.state == LEDGER_JOB_LEASED)
            AT(now, from(row.actor, LEDGER_PROGRESS, row.lease), "");
}

static void the_even_split_ignores_speed(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_EVEN, 6000, 99);
    assert_ok(trace_apply(MEASURED_AT, submit(1, 0, 0, 16)));
    assert_leases(8, 8);
}

static void the_paper_splits_ahead_by_throughput(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_PAPER, 6000, 8);
    assert_ok(trace_apply(MEASURED_AT, submit(1, 0, 0, 16)));
    assert_leases(8, 4);
    /* Its share goes to the other once it has left. */
    assert_ok(trace_apply(MEASURED_AT, from(FAST, LEDGER_LEAVE, 0)));
    assert_int_equal(leases_of(SLOW), 8);
}

static void the_paper_decays_an_actor_that_is_behind(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_PAPER, 2000, 99);
    AT(MEASURED_AT, commit(1), "");
    AT(MEASURED_AT, commit(2), "");
    AT(MEASURED_AT, report(FAST, 2, 99), "");
    AT(MEASURED_AT, submit(1, 2, 0, 2), "1.0>1#3 1.1>1#4");
    AT(MEASURED_AT, report(SLOW, 2, 99), "");
    assert_ok(trace_apply(MEASURED_AT, submit(2, 2, 0, 37)));
    assert_leases(2 + 20, 16 + 1);
}

static void the_papers_code_fills_whoever_has_room(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_PAPER_CODE, 6000, 8);
    assert_ok(trace_apply(MEASURED_AT, submit(1, 0, 0, 8)));
    assert_leases(6, 2);
    assert_ok(trace_apply(MEASURED_AT, submit(1, 0, 8, 8)));
    assert_leases(8, 8);
}

static void a_baseline_gives_up_on_an_actor_that_never_activates(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_EVEN, 2000, 8);
    AT(MEASURED_AT, commit(1), "");
    AT(MEASURED_AT, report(FAST, 1, 8), "");
    AT(MEASURED_AT, submit(1, 1, 0, 2), "1.0>1#3");
    AT(MEASURED_AT, result(FAST, 3, 1), "accepted");
    AT(ledger_deadline(traced), TICK, "1.1>1#4");
}

static void equal_actors_get_equal_shares(void **state) {
    (void)state;
    trace_begin((ledger_options){0});
    for (uint64_t actor = 1; actor <= 4; actor++)
        AT(0, join(actor, 0, 8), "");
    AT(0, submit(0, 0, 0, 5), "0.0>1#1 0.1>2#2 0.2>3#3 0.3>4#4 0.4>1#5");
}

static void a_slow_actor_gets_only_what_it_can_end_in_time(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_DEFAULT, 10000, 99);
    assert_ok(trace_apply(MEASURED_AT, submit(1, 0, 0, 4)));
    assert_leases(4, 0);
    AT(MEASURED_AT, release(0), "");
    assert_ok(trace_apply(MEASURED_AT, release(1)));
    assert_ok(trace_apply(MEASURED_AT, submit(2, 0, 0, 60)));
    assert_leases(49, 11);
}

static void a_slow_actor_is_tried_again_and_can_recover(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_DEFAULT, 10000, 99);
    AT(400000, submit(1, 0, 0, 3), "1.0>1#3 1.1>1#4 1.2>2#5");
    start_all(400000, 1);
    AT(402000, result(SLOW, 5, 0), "accepted");
    ledger_actor_view actor;
    assert_true(ledger_find_actor(traced, SLOW, &actor));
    assert_int_equal((int)actor.tokens_per_second, 500);
}

static void an_unusual_load_is_not_taken_to_end_in_the_usual_time(void **state) {
    (void)state;
    measure_two(LEDGER_POLICY_DEFAULT, 2000, 99);
    AT(MEASURED_AT, commit(1), "");
    AT(MEASURED_AT, report(FAST, 1, 99), "");
    AT(MEASURED_AT, report(SLOW, 1, 0), "");
    assert_ok(trace_apply(MEASURED_AT, submit(1, 1, 0, 10)));
    start_all(MEASURED_AT, 1);
    AT(MEASURED_AT, report(SLOW, 1, 99), "");
    assert_ok(trace_apply(MEASURED_AT + 3000, submit(2, 1, 0, 8)));
    assert_leases(10, 8);
}

static void begin_race_for_version(uint64_t bandwidth) {
    measure_two(LEDGER_POLICY_DEFAULT, 2000, 99);
    ledger_event link = report(SLOW, 0, 99);
    link.report.bandwidth = bandwidth;
    AT(MEASURED_AT, link, "");
    AT(MEASURED_AT, submit(1, 1, 0, 8), "");
    AT(MEASURED_AT, commit(1), "");
    assert_ok(trace_apply(MEASURED_AT + 1000, report(FAST, 1, 99)));
}

static void jobs_are_kept_for_an_actor_that_is_nearly_ready(void **state) {
    (void)state;
    begin_race_for_version(80 * MIB);
    assert_leases(4, 0);
    assert_ok(trace_apply(MEASURED_AT + 1250, report(SLOW, 1, 99)));
    assert_leases(4, 4);
}

static void but_not_for_one_on_a_thin_link(void **state) {
    (void)state;
    begin_race_for_version(2 * MIB);
    assert_leases(8, 0);
}

static void nor_for_good_if_it_never_comes(void **state) {
    (void)state;
    begin_race_for_version(80 * MIB);
    int64_t now = MEASURED_AT + 1000;
    for (uint64_t lease = 3; lease < 7; lease++)
        assert_ok(trace_apply(now, result(FAST, lease, 1)));
    ledger_batch_view batch;
    while (ledger_find_batch(traced, 1, &batch) && batch.in_state[LEDGER_JOB_WAITING]) {
        now = ledger_deadline(traced);
        assert_in_range(now, MEASURED_AT, MEASURED_AT + 30000);
        assert_ok(trace_apply(now, TICK));
    }
    assert_leases(4, 0);
}

static void a_spare_grant_moves_to_an_idle_actor(void **state) {
    (void)state;
    trace_begin((ledger_options){0});
    AT(0, join(SLOW, 0, 1), "");
    AT(0, submit(0, 0, 0, 3), "0.0>2#1 0.1>2#2");
    AT(10, from(SLOW, LEDGER_PROGRESS, 1), "");
    AT(1000, join(FAST, 0, 4), "0.2>1#3");
    AT(1010, from(FAST, LEDGER_PROGRESS, 3), "");
    assert_int_equal(ledger_deadline(traced), 2000);
    AT(2000, TICK, "?#2");
    AT(2005, from(SLOW, LEDGER_HAND_BACK, 2), "0.1>1#4");
    AT(2010, from(FAST, LEDGER_PROGRESS, 4), "");
    AT(60000, report(FAST, 0, 4), "");
    assert_int_equal(ledger_describe(traced).lost_leases[LEDGER_CAUSE_MOVED], 1);
}

static void end_all(int64_t now, uint64_t batch) {
    ledger_job_row row;
    for (uint32_t i = 0; ledger_find_job(traced, batch, i, &row); i++)
        assert_ok(trace_apply(now, result(row.actor, row.lease, 0)));
    AT(now, release(batch), "");
}

/* Runs batches of 4 and 16 jobs in turn on one engine. Then it begins one of 12, with 12 behind. */
static void overlap_after_measuring(int64_t ms_for_16) {
    trace_begin((ledger_options){.first_lease_ms = 1000000, .in_flight = true});
    AT(0, join(FAST, 0, 32), "");
    int64_t now = 0;
    for (uint64_t batch = 0; batch < 4; batch++) {
        assert_ok(trace_apply(now, submit(batch, 0, 0, batch % 2 ? 16 : 4)));
        start_all(now, batch);
        end_all(now += batch % 2 ? ms_for_16 : 1000, batch);
    }
    assert_ok(trace_apply(now, submit(4, 0, 0, 12)));
    start_all(now, 4);
    assert_ok(trace_apply(now, submit(5, 0, 0, 12)));
}

static void a_newer_batch_does_not_crowd_the_older_on_a_full_engine(void **state) {
    (void)state;
    overlap_after_measuring(4000);
    assert_int_equal(leases_of(FAST), 12);
    for (uint64_t lease = 41; lease < 49; lease++)
        AT(10000, result(FAST, lease, 0), "accepted");
    AT(10000, result(FAST, 49, 0), "accepted 5.0>1#53");
}

static void but_runs_beside_it_on_an_engine_with_room(void **state) {
    (void)state;
    overlap_after_measuring(1000);
    assert_int_equal(leases_of(FAST), 24);
}

static ledger_event submit_single(uint32_t index, uint64_t conversation) {
    static uint64_t conversations[1];
    conversations[0] = conversation;
    ledger_event event = submit(0, 0, index, 1);
    event.conversations = conversations;
    return event;
}

static void a_conversation_stays_with_its_actor_unless_that_is_full(void **state) {
    (void)state;
    trace_begin((ledger_options){0});
    AT(0, join(FAST, 0, 1), "");
    AT(0, join(SLOW, 0, 1), "");
    AT(0, submit_single(0, 0), "0.0>1#1");
    AT(0, submit_single(1, 7), "0.1>2#2");
    AT(0, result(FAST, 1, 0), "accepted");
    AT(0, result(SLOW, 2, 0), "accepted finished0");
    AT(0, submit_single(2, 7), "0.2>2#3");
    AT(0, submit_single(3, 7), "0.3>1#4");
}

static ledger_event forget(uint32_t index) {
    return (ledger_event){.kind = LEDGER_FORGET, .epoch = 1, .first_index = index};
}

static void a_forgotten_job_is_cancelled_in_any_state_and_frees_its_bytes(void **state) {
    (void)state;
    trace_begin((ledger_options){0});
    AT(0, submit(0, 0, 0, 3), "");
    AT(0, forget(0), "");
    AT(0, join(FAST, 0, 2), "0.1>1#1 0.2>1#2");
    AT(0, forget(1), "-#1:discarded");
    AT(0, result(FAST, 1, 0), "no-lease");
    AT(0, result(FAST, 2, 0), "accepted finished0");
    AT(0, forget(2), "");
    AT(0, forget(2), "");
    assert_string_equal(traced_rows, "");
    AT(0, result(FAST, 2, 0), "repeated");
    assert_int_equal(ledger_describe(traced).payload_bytes, 0);
}

static void a_broken_engine_rests_and_drops_nothing(void **state) {
    (void)state;
    trace_begin((ledger_options){.max_attempts = 2});
    AT(0, join(FAST, 0, 1), "");
    AT(0, join(SLOW, 0, 1), "");
    assert_ok(trace_apply(0, submit(0, 0, 0, 20)));
    start_all(0, 0);
    for (int64_t now = 0; now < 60000; now += 100) {
        assert_ok(trace_apply(now, TICK));
        ledger_job_row row;
        for (uint32_t i = 0; ledger_find_job(traced, 0, i, &row); i++)
            if (row.actor == SLOW)
                assert_ok(trace_apply(now, from(SLOW, LEDGER_FAIL, row.lease)));
    }
    ledger_batch_view batch;
    assert_true(ledger_find_batch(traced, 0, &batch));
    assert_int_equal(batch.in_state[LEDGER_JOB_DROPPED], 0);
    assert_in_range(ledger_describe(traced).lost_leases[LEDGER_CAUSE_FAILED], 5, 10);
}

static void a_large_fleet_is_scheduled_once_for_many_events(void **state) {
    (void)state;
    trace_begin((ledger_options){0});
    for (uint64_t actor = 1; actor <= 1000; actor++)
        AT(0, join(actor, 0, 1), "");
    AT(100, TICK, "");
    AT(101, submit(0, 0, 0, 1), "");
    assert_int_equal(ledger_deadline(traced), 110);
    AT(110, TICK, "0.0>1#1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TRACE_TEST(the_even_split_ignores_speed),
        TRACE_TEST(the_paper_splits_ahead_by_throughput),
        TRACE_TEST(the_paper_decays_an_actor_that_is_behind),
        TRACE_TEST(the_papers_code_fills_whoever_has_room),
        TRACE_TEST(a_baseline_gives_up_on_an_actor_that_never_activates),
        TRACE_TEST(equal_actors_get_equal_shares),
        TRACE_TEST(a_slow_actor_gets_only_what_it_can_end_in_time),
        TRACE_TEST(a_slow_actor_is_tried_again_and_can_recover),
        TRACE_TEST(an_unusual_load_is_not_taken_to_end_in_the_usual_time),
        TRACE_TEST(jobs_are_kept_for_an_actor_that_is_nearly_ready),
        TRACE_TEST(but_not_for_one_on_a_thin_link),
        TRACE_TEST(nor_for_good_if_it_never_comes),
        TRACE_TEST(a_spare_grant_moves_to_an_idle_actor),
        TRACE_TEST(a_newer_batch_does_not_crowd_the_older_on_a_full_engine),
        TRACE_TEST(but_runs_beside_it_on_an_engine_with_room),
        TRACE_TEST(a_conversation_stays_with_its_actor_unless_that_is_full),
        TRACE_TEST(a_forgotten_job_is_cancelled_in_any_state_and_frees_its_bytes),
        TRACE_TEST(a_broken_engine_rests_and_drops_nothing),
        TRACE_TEST(a_large_fleet_is_scheduled_once_for_many_events),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
