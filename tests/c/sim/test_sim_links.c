/* Jobs and results over thin, long links. */
#include "testing.h"

#include "ledger/state.h"
#include "sim/sim.h"

#define MBIT (1000 * 1000 / 8)
#define MB (1000 * 1000)

typedef struct {
    sim_scenario scenario;
    sim_host hosts[8];
    sim_link links[8];
} thin_fleet;

/* Each job takes 2 s on an engine. */
static sim_scenario *equal_fleet(thin_fleet *f, size_t count, uint64_t rate,
                                 int64_t round_trip_ms) {
    for (size_t i = 0; i < count; i++) {
        f->hosts[i] = (sim_host){400, 100, 4, rate, round_trip_ms / 2};
        f->links[i] = (sim_link){.down = rate, .up = rate};
    }
    f->scenario = (sim_scenario){.work = {.steps = 1,
                                          .groups = 1,
                                          .group_size = 1,
                                          .median_tokens = 200,
                                          .most_tokens = 200},
                                 .heartbeat_ms = 500,
                                 .stall_ms = 3600 * 1000,
                                 .job_limit_ms = 600 * 1000,
                                 .hosts = f->hosts,
                                 .links = f->links,
                                 .host_count = count};
    return &f->scenario;
}

static sim_scenario *one_large_job(thin_fleet *f) {
    sim_scenario *s = equal_fleet(f, 2, 5 * MBIT, 50);
    s->work.large_share = 1;
    s->work.job_bytes = 2 * MB;
    return s;
}

static sim_scenario *one_far_job(thin_fleet *f) {
    return equal_fleet(f, 2, 100 * MBIT, 2500);
}

static sim_scenario *a_few_large_results(thin_fleet *f) {
    sim_scenario *s = equal_fleet(f, 1, 5 * MBIT, 50);
    s->work.steps = 10;
    s->work.groups = 16;
    s->work.large_share = 0.03;
    s->work.result_bytes = 8 * MB;
    return s;
}

static void assert_each_runs_once(const sim_scenario *s) {
    sim_result result = {0};
    assert_ok(sim_run(s, &result, &test_error));
    assert_int_equal(result.verdicts[LEDGER_ACCEPTED], s->work.steps * s->work.groups);
    assert_int_equal(result.restarts, 0);
}

static void a_job_runs_once_on_any_link(void **state) {
    (void)state;
    sim_scenario *(*const cases[])(thin_fleet *) = {one_large_job, one_far_job,
                                                    a_few_large_results};
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        thin_fleet f;
        const sim_scenario *s = cases[i / 2](&f);
        f.links[0].is_first_release = f.links[1].is_first_release = i % 2;
        assert_each_runs_once(s);
    }
}

static void no_job_starts_twice_on_an_uneven_fleet(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 20; seed++) {
        thin_fleet f;
        sim_scenario *s = equal_fleet(&f, 8, 50 * MBIT, 0);
        for (size_t i = 0; i < 8; i++) {
            f.links[i].down = (1 + (i + seed) % 8 * 7) * MBIT;
            f.links[i].up = (1 + i * i) * MBIT;
            f.hosts[i].latency_ms = (int64_t)((3 * i + seed) % 8) * 1500 / 7;
        }
        s->seed = seed;
        s->lag = seed % 3;
        s->work = (sim_workload){.steps = 6,
                                 .groups = 48,
                                 .group_size = 4,
                                 .median_tokens = 200,
                                 .sigma = 0.8,
                                 .most_tokens = 2000,
                                 .large_share = 0.2,
                                 .job_bytes = 2 * MB,
                                 .result_bytes = 8 * MB};
        assert_each_runs_once(s);
    }
}

/* ---- Rules that assume a fast link, which the checks must catch ------------------------------ */

/* A job that has not started within 2 s is taken from its holder, which is not asked. */
static spw_status move_on_a_timer(ledger *l, const ledger_event *event, int64_t now,
                                  ledger_outcome *out, spw_error *err) {
    for (size_t i = 0; i < l->actor_count; i++) {
        for (job *j = l->actors[i]->queued.first; j; j = j->next) {
            j->moves = 0;
            timer_set(&l->expiries, &j->expiry, j->granted_at + 2000);
        }
    }
    return ledger_step(l, event, now, out, err);
}

/* Only the actor's own messages renew its leases. */
static spw_status ignore_transfers(ledger *l, const ledger_event *event, int64_t now,
                                   ledger_outcome *out, spw_error *err) {
    const ledger_event tick = {.kind = LEDGER_TICK};
    return ledger_step(l, event->kind == LEDGER_TRANSFER ? &tick : event, now, out, err);
}

static void assert_caught(sim_scenario *s, sim_step_fn rules, const char *words) {
    s->step = rules;
    assert_fails(sim_run(s, &(sim_result){0}, &test_error), SPW_MISMATCH, words);
}

static void the_checks_catch_rules_that_assume_a_fast_link(void **state) {
    (void)state;
    thin_fleet f;
    assert_caught(one_large_job(&f), move_on_a_timer, "did not end within its bound");
    assert_caught(one_far_job(&f), move_on_a_timer, "did not end within its bound");
    assert_caught(a_few_large_results(&f), ignore_transfers, "the lease of a live actor expired");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_runs_once_on_any_link),
        cmocka_unit_test(no_job_starts_twice_on_an_uneven_fleet),
        cmocka_unit_test(the_checks_catch_rules_that_assume_a_fast_link),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
