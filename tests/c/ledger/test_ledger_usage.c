#include "ledger/state.h"
#include "ledger_trace.h"

static void unused_capacity_is_put_down_to_its_cause(void **state) {
    (void)state;
    trace_begin((ledger_options){.first_lease_ms = 1000000});
    AT(0, join(1, 0, 4), "");
    assert_ok(trace_apply(1000, submit(0, 0, 0, 4)));
    AT(3000, commit(1), "");
    ledger_event staged = report(1, 0, 4);
    staged.report.staged = 1;
    AT(3000, staged, "");
    AT(3000, submit(1, 1, 0, 4), "");
    for (uint64_t lease = 1; lease <= 3; lease++)
        AT(3000, result(1, lease, 0), "accepted");
    AT(7000, result(1, 4, 0), "accepted finished0");
    AT(7500, TICK, "");
    double ms[LEDGER_USE_COUNT];
    ledger_usage(traced, ms);
    assert_float_equal(ms[LEDGER_USE_NO_JOBS], 1000, 1);
    assert_float_equal(ms[LEDGER_USE_GENERATING], 2000 + 1000, 1);
    assert_float_equal(ms[LEDGER_USE_DRAINING], 3000, 1);
    assert_float_equal(ms[LEDGER_USE_WAITING], 500, 1);
}

static void time_before_the_ledger_is_not_counted(void **state) {
    (void)state;
    assert_ok(trace_apply(1000000000, commit(0)));
    assert_true(usage_queue_empty_share(traced) == 1);
    assert_ok(trace_apply(1000000000, open_epoch(1, (ledger_options){0})));
    assert_ok(trace_apply(1000000000, submit(0, 0, 0, 1)));
    assert_ok(trace_apply(1000001000, commit(1)));
    assert_true(usage_queue_empty_share(traced) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TRACE_TEST(unused_capacity_is_put_down_to_its_cause),
        TRACE_TEST(time_before_the_ledger_is_not_counted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
