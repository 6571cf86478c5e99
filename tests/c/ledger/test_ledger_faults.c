/* Slow links, and actors that return bad results or none. */
#include "ledger_trace.h"

enum {
    GOOD = 1,
    BAD = 2
};

static ledger_event refuse(uint64_t batch, uint32_t index, uint64_t lease) {
    return (ledger_event){
        .kind = LEDGER_REFUSE, .epoch = 1, .batch = batch, .first_index = index, .lease = lease};
}

static ledger_actor_view view_of(uint64_t actor) {
    ledger_actor_view view;
    assert_true(ledger_find_actor(traced, actor, &view));
    return view;
}

static void a_recalled_job_that_has_started_stays(void **state) {
    (void)state;
    trace_begin((ledger_options){0});
    ledger_event far = join(BAD, 0, 1);
    far.round_trip_ms = 2500;
    AT(0, far, "");
    AT(0, submit(0, 0, 0, 1), "0.0>2#1");
    AT(0, join(GOOD, 0, 1), "");
    assert_int_equal(ledger_deadline(traced), 2500 + 2000);
    AT(4500, TICK, "?#1");
    AT(5000, from(BAD, LEDGER_PROGRESS, 1), "");
    AT(5000, from(BAD, LEDGER_HAND_BACK, 1), "");
    AT(9000, result(BAD, 1, 0), "accepted finished0");
}

static void a_transfer_renews_every_lease(void **state) {
    (void)state;
    trace_begin((ledger_options){.first_lease_ms = 10000});
    AT(0, join(GOOD, 0, 2), "");
    AT(0, submit(0, 0, 0, 2), "0.0>1#1 0.1>1#2");
    AT(0, from(GOOD, LEDGER_PROGRESS, 1), "");
    AT(9000, from(GOOD, LEDGER_TRANSFER, 0), "");
    AT(18999, TICK, "");
    AT(19000, TICK, "-#2:moved -#1:expired");
}

static void each_move_doubles_the_time_to_start(void **state) {
    (void)state;
    trace_begin((ledger_options){.first_lease_ms = 10000});
    AT(0, join(GOOD, 0, 1), "");
    AT(0, submit(0, 0, 0, 1), "0.0>1#1");
    AT(10000, report(GOOD, 0, 1), "-#1:moved 0.0>1#2");
    AT(29999, TICK, "");
    AT(30000, TICK, "-#2:moved");
}

/* Each of two actors ends one job of batch 0, and the trainer refuses the second one's result. */
static void suspend_bad_actor(void) {
    trace_begin((ledger_options){0});
    AT(0, join(GOOD, 0, 1), "");
    AT(0, join(BAD, 0, 1), "");
    AT(0, submit(0, 0, 0, 2), "0.0>1#1 0.1>2#2");
    AT(1, result(GOOD, 1, 0), "accepted");
    AT(1, result(BAD, 2, 0), "accepted finished0");
    AT(2, refuse(0, 1, 2), "suspended2 0.1>1#3");
    AT(2, refuse(0, 1, 2), "");
    AT(3, result(GOOD, 3, 0), "accepted finished0");
    AT(3, release(0), "");
}

static void a_suspended_actor_is_cleared_by_a_result_that_the_trainer_takes(void **state) {
    (void)state;
    suspend_bad_actor();
    assert_int_equal(view_of(BAD).verdicts[LEDGER_REFUSED_BY_TRAINER], 1);
    AT(4, submit(1, 0, 0, 6), "1.0>1#4 1.1>1#5");
    AT(30001, TICK, "");
    AT(30002, TICK, "1.5>2#6");
    AT(30003, result(BAD, 6, 0), "accepted");
    assert_true(view_of(BAD).suspended);
    AT(30004, release(1), "-#4:discarded -#5:discarded");
    assert_false(view_of(BAD).suspended);
}

static void a_failed_trial_doubles_the_rest(void **state) {
    (void)state;
    suspend_bad_actor();
    AT(30002, submit(1, 0, 0, 6), "1.0>1#4 1.1>1#5 1.5>2#6");
    AT(30003, result(BAD, 6, 0), "accepted");
    AT(30004, refuse(1, 5, 6), "suspended2");
    AT(90003, TICK, "");
    AT(90004, TICK, "1.4>2#7");
}

static void a_lone_actor_goes_on_until_the_job_is_dropped(void **state) {
    (void)state;
    trace_begin((ledger_options){.max_attempts = 2});
    AT(0, join(BAD, 0, 1), "");
    AT(0, submit(0, 0, 0, 1), "0.0>2#1");
    AT(1, result(BAD, 1, 0), "accepted finished0");
    AT(2, refuse(0, 0, 1), "0.0>2#2");
    AT(3, result(BAD, 2, 0), "accepted finished0");
    AT(4, refuse(0, 0, 2), "finished0");
    assert_string_equal(traced_rows, "0.0=dropped");
}

static void an_actor_that_has_ended_nothing_gets_only_its_share(void **state) {
    (void)state;
    trace_begin((ledger_options){0});
    AT(0, join(BAD, 0, 1000), "");
    AT(0, join(GOOD, 0, 2), "");
    AT(0, submit(0, 0, 0, 4), "0.0>2#1 0.1>2#2");
    AT(1, TICK, "0.2>1#3 0.3>1#4");
}

static void a_hoarder_that_came_first_loses_its_excess_and_then_the_rest(void **state) {
    (void)state;
    trace_begin((ledger_options){.first_lease_ms = 20000});
    AT(0, join(BAD, 0, 1000), "");
    AT(0, submit(0, 0, 0, 2), "0.0>2#1 0.1>2#2");
    for (int64_t now = 0; now < 20000; now += 10000) {
        AT(now, from(BAD, LEDGER_PROGRESS, 1), "");
        AT(now, from(BAD, LEDGER_PROGRESS, 2), "");
    }
    AT(19000, join(GOOD, 0, 2), "");
    AT(20000, TICK, "-#2:moved 0.1>1#3");
    AT(20000, from(GOOD, LEDGER_PROGRESS, 3), "");
    AT(22000, from(BAD, LEDGER_PROGRESS, 1), "");
    AT(22000, result(GOOD, 3, 0), "accepted");
    assert_int_equal(ledger_stalled_ms(traced, BAD), 22000);
    AT(16 * 2000 - 1, TICK, "");
    AT(16 * 2000, TICK, "suspended2 -#1:moved 0.0>1#4");
    ledger_job_row job;
    assert_true(ledger_find_job(traced, 0, 0, &job));
    assert_int_equal(job.attempts, 0);
}

static void a_job_that_hangs_moves_once_from_an_actor_that_has_ended_others(void **state) {
    (void)state;
    trace_begin((ledger_options){.first_lease_ms = 20000});
    AT(0, join(BAD, 0, 1), "");
    AT(0, join(GOOD, 0, 1), "");
    AT(0, submit(0, 0, 0, 2), "0.0>2#1 0.1>1#2");
    AT(0, from(BAD, LEDGER_PROGRESS, 1), "");
    AT(0, from(GOOD, LEDGER_PROGRESS, 2), "");
    AT(1000, result(BAD, 1, 0), "accepted");
    AT(1000, submit(1, 0, 0, 1), "1.0>2#3");
    AT(1000, from(BAD, LEDGER_PROGRESS, 3), "");
    AT(1000, result(GOOD, 2, 0), "accepted finished0");
    AT(20000, from(BAD, LEDGER_PROGRESS, 3), "");
    AT(21000, TICK, "suspended2 -#3:moved 1.0>1#4");
    AT(21000, join(3, 0, 1), "");
    for (int64_t now = 21000; now < 90000; now += 10000)
        AT(now, from(GOOD, LEDGER_PROGRESS, 4), "");
}

static void an_actor_that_is_stuck_on_an_old_version_keeps_nobody_suspended(void **state) {
    (void)state;
    trace_begin((ledger_options){.first_lease_ms = 20000});
    AT(0, commit(1), "");
    AT(0, join(GOOD, 0, 1), "");
    AT(0, join(BAD, 1, 1), "");
    AT(0, submit(0, 1, 0, 1), "0.0>2#1");
    AT(1, result(BAD, 1, 1), "accepted finished0");
    AT(2, refuse(0, 0, 1), "suspended2");
    AT(20001, TICK, "");
    AT(20002, TICK, "0.0>2#2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TRACE_TEST(a_recalled_job_that_has_started_stays),
        TRACE_TEST(a_transfer_renews_every_lease),
        TRACE_TEST(each_move_doubles_the_time_to_start),
        TRACE_TEST(a_suspended_actor_is_cleared_by_a_result_that_the_trainer_takes),
        TRACE_TEST(a_failed_trial_doubles_the_rest),
        TRACE_TEST(a_lone_actor_goes_on_until_the_job_is_dropped),
        TRACE_TEST(an_actor_that_has_ended_nothing_gets_only_its_share),
        TRACE_TEST(a_hoarder_that_came_first_loses_its_excess_and_then_the_rest),
        TRACE_TEST(a_job_that_hangs_moves_once_from_an_actor_that_has_ended_others),
        TRACE_TEST(an_actor_that_is_stuck_on_an_old_version_keeps_nobody_suspended),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
