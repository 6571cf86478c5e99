#include "ledger_trace.h"

#define DEFAULTS ((ledger_options){0})
#define SHORT_LEASES                                                                               \
    ((ledger_options){.first_lease_ms = 1000, .least_lease_ms = 500, .deadline_ms = 2500})

static ledger_job_row row_of(uint64_t batch, uint32_t index) {
    ledger_job_row row = {0};
    assert_true(ledger_find_job(traced, batch, index, &row));
    return row;
}

static void a_job_goes_from_submit_to_release(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(1, submit(0, 0, 0, 1), "");
    assert_string_equal(traced_rows, "run batch0 +0.0");
    assert_int_equal(ledger_describe(traced).able_actors, 0);
    AT(2, join(7, 0, 1), "0.0>7#1");
    assert_string_equal(traced_rows, "run 0.0=leased");
    AT(3, from(7, LEDGER_PROGRESS, 1), "");
    assert_string_equal(traced_rows, "");
    AT(503, result(7, 1, 0), "accepted finished0");
    assert_string_equal(traced_rows, "0.0=done");
    AT(504, result(7, 1, 0), "repeated");
    assert_string_equal(traced_rows, "");

    ledger_actor_view actor = {0};
    ledger_batch_view batch = {0};
    assert_true(ledger_find_actor(traced, 7, &actor) && ledger_batch_at(traced, 0, &batch));
    assert_int_equal((int)actor.tokens_per_second, 2000);
    assert_int_equal(batch.in_state[LEDGER_JOB_DONE], 1);
    assert_false(ledger_find_actor(traced, 8, &actor) || ledger_batch_at(traced, 1, &batch));

    AT(505, release(0), "");
    assert_string_equal(traced_rows, "-batch0");
    AT(506, result(7, 1, 0), "repeated");
    assert_int_equal(ledger_describe(traced).payload_bytes, 0);
    assert_true(ledger_deadline(traced) == LEDGER_NEVER);
}

static void trainer_requests_can_be_repeated(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(1, submit(4, 0, 0, 2), "");
    AT(2, open_epoch(100, DEFAULTS), "");
    assert_string_equal(traced_rows, "");
    AT(3, submit(4, 0, 0, 1), "");
    assert_string_equal(traced_rows, "");
    AT(4, submit(4, 0, 1, 2), "");
    assert_string_equal(traced_rows, "+4.2");
    assert_fails(trace_apply(5, submit(4, 0, 4, 1)), SPW_INVALID, "is 3, not 4");
    assert_fails(trace_apply(5, submit(4, 1, 3, 1)), SPW_INVALID, "least version 0");
    assert_fails(trace_apply(5, submit(5, 0, 0, 0)), SPW_INVALID, "needs jobs");
    AT(6, release(4), "");
    AT(7, release(4), "");
    AT(8, submit(4, 0, 0, 2), "");
    assert_int_equal(ledger_describe(traced).batches, 0);
}

static void the_lag_is_kept_by_pacing(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(1, join(7, 0, 4), "");
    AT(2, submit(0, 1, 0, 1), "");
    AT(3, commit(1), "");
    ledger_event staged = report(7, 0, 4);
    staged.report.staged = 1;
    AT(4, staged, "");
    AT(5, report(7, 1, 4), "0.0>7#1");
    AT(6, commit(2), "");
    AT(7, result(7, 1, 2), "accepted finished0");
    assert_fails(trace_apply(8, commit(2)), SPW_INVALID, "must grow");
}

static void no_lease_without_verified_weights(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(1, submit(0, 0, 0, 1), "");
    AT(2, join(7, LEDGER_NO_VERSION, 1), "");
    ledger_event damaged = report(7, 0, 1);
    damaged.report.active.digest.bytes[15] ^= 1;
    assert_fails(trace_apply(3, damaged), SPW_MISMATCH, "not this run's version 0");
    assert_fails(trace_apply(4, report(7, 5, 1)), SPW_MISMATCH, "version 5");
    assert_int_equal(row_of(0, 0).state, LEDGER_JOB_WAITING);
    AT(5, report(7, 0, 1), "0.0>7#1");
    AT(6, report(7, LEDGER_NO_VERSION, 1), "-#1:moved");
    for (uint64_t version = 1; version <= LEDGER_KEPT_VERSIONS; version++)
        AT(7, commit(version), "");
    AT(8, report(7, 0, 1), "");
    AT(9, report(7, 1, 1), "0.0>7#2");
    assert_fails(trace_apply(10, report(8, 1, 1)), SPW_INVALID, "has not joined");
}

static void refusals_are_counted_by_reason(void **state) {
    (void)state;
    trace_begin((ledger_options){.max_attempts = 9});
    AT(0, commit(1), "");
    AT(0, commit(2), "");
    AT(0, join(7, 2, 1), "");
    AT(0, join(8, LEDGER_NO_VERSION, 1), "");
    AT(0, submit(0, 1, 0, 1), "0.0>7#1");
    AT(1, result(8, 1, 2), "no-lease");
    AT(2, result(7, 1, 0), "stale-version 0.0>7#2");
    AT(3, result(7, 1, 2), "no-lease");
    AT(4, result(7, 2, 3), "unknown-version");
    AT(10000, TICK, "0.0>7#3");
    ledger_weights used[] = {weights(1), weights(2)};
    ledger_event two = result(7, 3, 2);
    two.used = used;
    two.count = 2;
    AT(10001, two, "mixed-versions");
    AT(20000, TICK, "0.0>7#4");
    used[0].digest = used[1].digest;
    two.lease = 4;
    AT(20001, two, "wrong-digest");
    AT(30000, TICK, "0.0>7#5");
    two.lease = 5;
    two.count = 0;
    AT(30001, two, "unknown-version");

    const uint64_t counts[LEDGER_VERDICT_COUNT] = {0, 0, 0, 2, 1, 2, 1, 1};
    ledger_view view = ledger_describe(traced);
    assert_memory_equal(view.verdicts, counts, sizeof counts);
    assert_int_equal(view.wasted_tokens, 5000);
    assert_int_equal(row_of(0, 0).attempts, 5);
}

static void in_flight_every_version_used_is_checked(void **state) {
    (void)state;
    trace_begin((ledger_options){.in_flight = true});
    AT(0, commit(1), "");
    AT(0, join(7, 0, 2), "");
    AT(0, submit(0, 0, 0, 2), "0.0>7#1 0.1>7#2");
    ledger_weights used[] = {weights(0), weights(1)};
    ledger_event two = result(7, 1, 0);
    two.used = used;
    two.count = 2;
    AT(1, two, "accepted");
    used[1].digest.bytes[9] = 1;
    two.lease = 2;
    AT(2, two, "wrong-digest 0.1>7#3");
}

static void a_silent_actor_loses_its_job(void **state) {
    (void)state;
    trace_begin(SHORT_LEASES);
    AT(0, join(7, 0, 1), "");
    AT(0, submit(0, 0, 0, 1), "0.0>7#1");
    AT(10, from(7, LEDGER_PROGRESS, 1), "");
    AT(1009, TICK, "");
    assert_int_equal(ledger_deadline(traced), 1010);
    AT(1010, TICK, "-#1:expired");
    AT(1020, join(8, 0, 1), "0.0>8#2");
    AT(1030, from(7, LEDGER_PROGRESS, 1), "-#1:expired");
    AT(1040, result(7, 1, 0), "no-lease");
    /* With no tick in between, a late result is late all the same. */
    AT(1050, from(8, LEDGER_PROGRESS, 2), "");
    AT(1060, from(7, LEDGER_LEAVE, 0), "");
    AT(2050, result(8, 2, 0), "no-lease -#2:expired 0.0>8#3");
}

static void progress_renews_only_up_to_the_deadline(void **state) {
    (void)state;
    ledger_options options = SHORT_LEASES;
    options.max_attempts = 1;
    trace_begin(options);
    AT(0, join(7, 0, 1), "");
    AT(0, submit(0, 0, 0, 1), "0.0>7#1");
    for (int64_t now = 100; now < 2600; now += 800)
        AT(now, from(7, LEDGER_PROGRESS, 1), "");
    AT(2600, TICK, "-#1:deadline finished0");
    assert_int_equal(row_of(0, 0).state, LEDGER_JOB_DROPPED);
    assert_int_equal(row_of(0, 0).cause, LEDGER_CAUSE_DEADLINE);
    AT(2700, submit(0, 0, 1, 1), "0.1>7#2");
    AT(2800, result(7, 2, 0), "accepted finished0");
}

static void leases_follow_completion_times(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(0, join(7, 0, 1), "");
    assert_int_equal(ledger_describe(traced).lease_ms, 120000);
    int64_t now = 0;
    for (uint32_t i = 0; i < 72; i++) {
        assert_ok(trace_apply(now, submit(0, 0, i, 1)));
        AT(now, from(7, LEDGER_PROGRESS, i + 1), "");
        now += i < 8 ? 20000 : 100;
        AT(now, result(7, i + 1, 0), "accepted finished0");
        if (i == 7)
            assert_int_equal(ledger_describe(traced).lease_ms, 60000);
    }
    assert_int_equal(ledger_describe(traced).lease_ms, 10000);
}

static void a_job_that_fails_everywhere_is_dropped(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(0, join(7, 0, 1), "");
    AT(0, join(8, 0, 1), "");
    AT(0, submit(0, 0, 0, 1), "0.0>7#1");
    AT(1, from(7, LEDGER_FAIL, 1), "0.0>8#2");
    AT(2, from(7, LEDGER_FAIL, 1), "");
    AT(3, from(8, LEDGER_FAIL, 2), "0.0>7#3");
    AT(4, from(7, LEDGER_FAIL, 3), "finished0");
    assert_string_equal(traced_rows, "0.0=dropped");
    assert_int_equal(row_of(0, 0).cause, LEDGER_CAUSE_FAILED);
}

static void leaving_and_draining_cost_no_attempt(void **state) {
    (void)state;
    trace_begin((ledger_options){.max_attempts = 1});
    AT(0, join(7, 0, 2), "");
    AT(0, submit(0, 0, 0, 2), "0.0>7#1 0.1>7#2");
    AT(1, from(7, LEDGER_PROGRESS, 1), "");
    AT(2, join(8, 0, 2), "");
    AT(3, from(7, LEDGER_DRAIN, 0), "-#2:moved 0.1>8#3");
    assert_int_equal(ledger_describe(traced).able_actors, 1);
    AT(4, from(7, LEDGER_LEAVE, 0), "0.0>8#4");
    AT(5, from(7, LEDGER_DISCONNECT, 0), "");
    assert_int_equal(ledger_describe(traced).actors, 1);
}

static void a_reconnected_actor_keeps_what_it_holds(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(0, join(7, 0, 3), "");
    AT(0, submit(0, 0, 0, 3), "0.0>7#1 0.1>7#2 0.2>7#3");
    AT(1, from(7, LEDGER_PROGRESS, 1), "");
    AT(1, from(7, LEDGER_PROGRESS, 2), "");
    AT(1000, from(7, LEDGER_DISCONNECT, 0), "-#3:moved");
    ledger_event again = join(7, 0, 3);
    again.leases = (uint64_t[]){1, 3};
    again.count = 2;
    AT(9000, again, "-#3:expired 0.2>7#4 0.1>7#5");
    AT(20000, result(7, 1, 0), "accepted");
    AT(20000, from(7, LEDGER_PROGRESS, 4), "");
    AT(21000, from(7, LEDGER_DISCONNECT, 0), "-#5:moved");
    AT(30999, TICK, "");
    AT(31000, TICK, "-#4:expired");
    assert_int_equal(ledger_describe(traced).actors, 0);
}

static void a_rollback_locks_out_the_old_trainer_and_its_results(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(0, commit(100), "");
    AT(0, join(7, 100, 1), "");
    AT(0, submit(100, 100, 0, 1), "100.0>7#1");
    AT(1, open_epoch(200, DEFAULTS), "-#1:discarded");
    assert_string_equal(traced_rows, "-batch100 run");
    assert_fails(trace_apply(2, submit(101, 100, 0, 1)), SPW_DENIED, "newer trainer");
    assert_fails(trace_apply(2, release(80)), SPW_DENIED, "newer trainer");
    AT(3, commit(101), "");
    ledger_event resumed = submit(80, 101, 0, 1);
    resumed.epoch = 2;
    AT(4, resumed, "");
    AT(5, result(7, 1, 100), "no-lease");
    AT(6, report(7, 101, 1), "80.0>7#2");
    AT(7, result(7, 2, 100), "stale-version 80.0>7#3");
    resumed.epoch = 3;
    assert_fails(trace_apply(8, resumed), SPW_INVALID, "never opened");
}

static void a_restored_ledger_carries_on(void **state) {
    (void)state;
    ledger_run_row run = {
        .epoch = 1, .trainer = 100, .next_batch = 4, .lease_ceiling = 50, .options = SHORT_LEASES};
    const ledger_job_row rows[] = {
        {.batch = 3, .index = 0, .state = LEDGER_JOB_DONE, .lease = 10, .actor = 7},
        {.batch = 3, .index = 1, .state = LEDGER_JOB_LEASED, .lease = 11, .actor = 7},
        {.batch = 3, .index = 2, .state = LEDGER_JOB_LEASED, .lease = 12, .actor = 8}};
    assert_ok(ledger_restore_run(traced, &run, &test_error));
    assert_ok(ledger_restore_batch(traced, &(ledger_batch_row){3, 0}, &test_error));
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        assert_ok(ledger_restore_job(traced, &rows[i], 5000, &test_error));
    AT(5000, commit(0), "");
    ledger_event again = join(7, 0, 1);
    again.leases = (uint64_t[]){10, 11};
    again.count = 2;
    AT(5500, again, "");
    AT(5500, result(7, 10, 0), "repeated");
    AT(5500, result(7, 11, 0), "accepted");
    AT(5999, submit(2, 0, 0, 1), "");
    AT(6000, TICK, "-#12:expired 3.2>7#50");
    assert_string_equal(traced_rows, "3.2=waiting run 3.2=leased");
}

static void a_restored_lease_keeps_to_the_deadline(void **state) {
    (void)state;
    ledger_run_row run = {.next_batch = 1, .lease_ceiling = 50, .options.deadline_ms = 1000};
    ledger_job_row row = {.state = LEDGER_JOB_LEASED, .lease = 10, .actor = 7};
    assert_ok(ledger_restore_run(traced, &run, &test_error));
    assert_ok(ledger_restore_batch(traced, &(ledger_batch_row){0}, &test_error));
    assert_ok(ledger_restore_job(traced, &row, 5000, &test_error));
    AT(6000, TICK, "-#10:deadline");
}

static void damaged_rows_are_refused(void **state) {
    (void)state;
    ledger_run_row run = {.epoch = 1, .next_batch = 4, .lease_ceiling = 50, .options.policy = 9};
    assert_fails(ledger_restore_run(traced, &run, &test_error), SPW_FORMAT, "policy");
    run.options.policy = LEDGER_POLICY_EVEN;
    assert_ok(ledger_restore_run(traced, &run, &test_error));
    assert_ok(ledger_restore_batch(traced, &(ledger_batch_row){3, 0}, &test_error));
    for (uint64_t number = 3; number <= 4; number++)
        assert_fails(ledger_restore_batch(traced, &(ledger_batch_row){number, 0}, &test_error),
                     SPW_FORMAT, "out of place");
    ledger_job_row first = {.batch = 3, .state = LEDGER_JOB_DONE, .lease = 10};
    assert_ok(ledger_restore_job(traced, &first, 0, &test_error));
    const ledger_job_row rows[] = {
        {.batch = 2, .index = 1},
        {.batch = 3, .index = 2},
        {.batch = 3, .index = 1, .state = 4},
        {.batch = 3, .index = 1, .size = UINT32_MAX},
        {.batch = 3, .index = 1, .state = LEDGER_JOB_LEASED, .lease = 10},
        {.batch = 3, .index = 1, .state = LEDGER_JOB_LEASED, .lease = 50}};
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        assert_fails(ledger_restore_job(traced, &rows[i], 0, &test_error), SPW_FORMAT, "damaged");
}

static void queues_are_bounded(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    ledger_event huge = submit(0, 1, 0, 2);
    huge.sizes = (uint32_t[]){LEDGER_MAX_PAYLOAD_BYTES, 1};
    assert_fails(trace_apply(0, huge), SPW_REFUSED, "1024 MiB");
    assert_string_equal(traced_rows, "");
    AT(0, submit(0, 1, 0, LEDGER_MAX_JOBS), "");
    AT(0, submit(0, 1, 0, LEDGER_MAX_JOBS), "");
    assert_fails(trace_apply(0, submit(1, 1, 0, 1)), SPW_REFUSED, "unreleased jobs");
    AT(0, release(0), "");
    for (uint64_t number = 1; number <= LEDGER_MAX_BATCHES; number++)
        AT(0, submit(number, 1, 0, 1), "");
    assert_fails(trace_apply(0, submit(999, 1, 0, 1)), SPW_REFUSED, "unreleased batches");
    for (uint64_t actor = 0; actor < LEDGER_MAX_ACTORS; actor++)
        AT(0, join(actor, 0, UINT32_MAX), "");
    assert_fails(trace_apply(0, join(9999, 0, 1)), SPW_REFUSED, "4096 actors");
    ledger_actor_view actor;
    assert_true(ledger_find_actor(traced, 5, &actor));
    assert_int_equal(actor.report.capacity, LEDGER_MAX_CAPACITY);
}

static void only_so_many_repeats_are_remembered(void **state) {
    (void)state;
    trace_begin(DEFAULTS);
    AT(0, join(7, 0, 1), "");
    for (uint64_t i = 0; i <= LEDGER_KEPT_REPEATS; i++) {
        assert_ok(trace_apply(0, submit(i, 0, 0, 1)));
        assert_ok(trace_apply(0, result(7, i + 1, 0)));
        assert_ok(trace_apply(0, release(i)));
    }
    AT(0, result(7, 1, 0), "no-lease");
    for (uint64_t lease = 2; lease <= LEDGER_KEPT_REPEATS + 1; lease++)
        AT(0, result(7, lease, 0), "repeated");
    assert_true(ledger_describe(traced).run.lease_ceiling > LEDGER_KEPT_REPEATS + 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TRACE_TEST(a_job_goes_from_submit_to_release),
        TRACE_TEST(trainer_requests_can_be_repeated),
        TRACE_TEST(the_lag_is_kept_by_pacing),
        TRACE_TEST(no_lease_without_verified_weights),
        TRACE_TEST(refusals_are_counted_by_reason),
        TRACE_TEST(in_flight_every_version_used_is_checked),
        TRACE_TEST(a_silent_actor_loses_its_job),
        TRACE_TEST(progress_renews_only_up_to_the_deadline),
        TRACE_TEST(leases_follow_completion_times),
        TRACE_TEST(a_job_that_fails_everywhere_is_dropped),
        TRACE_TEST(leaving_and_draining_cost_no_attempt),
        TRACE_TEST(a_reconnected_actor_keeps_what_it_holds),
        TRACE_TEST(a_rollback_locks_out_the_old_trainer_and_its_results),
        TRACE_TEST(a_restored_ledger_carries_on),
        TRACE_TEST(a_restored_lease_keeps_to_the_deadline),
        TRACE_TEST(damaged_rows_are_refused),
        TRACE_TEST(queues_are_bounded),
        TRACE_TEST(only_so_many_repeats_are_remembered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
