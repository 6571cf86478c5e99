/* usage: test_sim [SEEDS [FIRST]] */
#include "chaos.h"
#include "sim_trace.h"
#include "testing.h"

#include "base/text.h"
#include "ledger/state.h"
#include "sim/sim.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#define USUAL_SEEDS 1000

static uint64_t seed_count = USUAL_SEEDS, first_seed;

static void print_line(void *user, const char *line) {
    (void)user;
    fprintf(stderr, "%s\n", line);
}

static void faults_never_break_a_promise(void **state) {
    (void)state;
    sim_result seen = {0};
    for (uint64_t seed = first_seed; seed < first_seed + seed_count; seed++) {
        sim_chaos chaos;
        sim_chaos_init(&chaos, seed);
        sim_result result = {0};
        if (sim_run(&chaos.scenario, &result, &test_error) != SPW_OK) {
            sim_trace_to(&chaos.scenario, (logger){.write = print_line});
            sim_run(&chaos.scenario, &result, NULL);
            fail_msg("%s\nTo repeat it: test_sim 1 %" PRIu64, test_error.message, seed);
        }
        seen.dropped_jobs += result.dropped_jobs;
        for (size_t i = 0; i < LEDGER_VERDICT_COUNT; i++)
            seen.verdicts[i] += result.verdicts[i];
        for (size_t i = 0; i < LEDGER_CAUSE_COUNT; i++)
            seen.lost_leases[i] += result.lost_leases[i];
    }
    if (seed_count < USUAL_SEEDS)
        return;
    /* The faults must really have happened. */
    assert_true(seen.dropped_jobs > 0);
    assert_true(seen.verdicts[LEDGER_REPEATED] > 0 && seen.verdicts[LEDGER_NO_LEASE] > 0);
    assert_true(seen.verdicts[LEDGER_STALE_VERSION] > 0 && seen.verdicts[LEDGER_WRONG_DIGEST] > 0);
    assert_true(seen.verdicts[LEDGER_REFUSED_BY_TRAINER] > 0);
    for (size_t cause = LEDGER_CAUSE_FAILED; cause < LEDGER_CAUSE_COUNT; cause++)
        assert_true(seen.lost_leases[cause] > 0);
}

/* ---- Ledgers with one rule broken, which the checks must catch ------------------------------- */

static spw_status ignore_digests(ledger *l, const ledger_event *event, int64_t now,
                                 ledger_outcome *out, spw_error *err) {
    ledger_event changed = *event;
    if (event->kind == LEDGER_RESULT && event->count == 1)
        changed.used = &ledger_version(l, event->used[0].version)->weights;
    return ledger_step(l, &changed, now, out, err);
}

static spw_status ignore_the_lag(ledger *l, const ledger_event *event, int64_t now,
                                 ledger_outcome *out, spw_error *err) {
    ledger_event changed = *event;
    if (event->kind == LEDGER_SUBMIT && event->min_version)
        changed.min_version--;
    return ledger_step(l, &changed, now, out, err);
}

static spw_status accept_stale_versions(ledger *l, const ledger_event *event, int64_t now,
                                        ledger_outcome *out, spw_error *err) {
    ledger_event changed = *event;
    if (event->kind == LEDGER_RESULT && event->count == 1 && event->used[0].version == 0)
        changed.used = &ledger_version(l, l->head)->weights;
    return ledger_step(l, &changed, now, out, err);
}

static spw_status accept_dead_leases(ledger *l, const ledger_event *event, int64_t now,
                                     ledger_outcome *out, spw_error *err) {
    ledger_event changed = *event;
    const actor *a = map_get(&l->actors_by_id, event->actor);
    if (event->kind == LEDGER_RESULT && a && a->running.first && !lease_find(l, a, event->lease))
        changed.lease = a->running.first->row.lease;
    return ledger_step(l, &changed, now, out, err);
}

static spw_status reuse_lease_ids(ledger *l, const ledger_event *event, int64_t now,
                                  ledger_outcome *out, spw_error *err) {
    if (l->head == LEDGER_NO_VERSION && !l->jobs_by_lease.count)
        l->next_lease = 1;
    return ledger_step(l, event, now, out, err);
}

static spw_status never_expire(ledger *l, const ledger_event *event, int64_t now,
                               ledger_outcome *out, spw_error *err) {
    for (timer *first; (first = timers_first(&l->expiries)) && first->at <= now;)
        timer_set(&l->expiries, first, LEDGER_NEVER);
    return ledger_step(l, event, now, out, err);
}

static void assert_caught(sim_step_fn broken, const char *words) {
    for (uint64_t seed = 0; seed < USUAL_SEEDS; seed++) {
        sim_chaos chaos;
        sim_chaos_init(&chaos, seed);
        chaos.scenario.step = broken;
        if (sim_run(&chaos.scenario, &(sim_result){0}, &test_error) == SPW_MISMATCH &&
            strstr(test_error.message, words))
            return;
    }
    fail_msg("no seed said \"%s\"", words);
}

static void the_checks_catch_broken_rules(void **state) {
    (void)state;
    assert_caught(ignore_digests, "wrong digest was accepted");
    assert_caught(ignore_the_lag, "beyond the lag");
    assert_caught(accept_stale_versions, "beyond the lag");
    assert_caught(accept_dead_leases, "without a live lease");
    assert_caught(reuse_lease_ids, "is not new");
    assert_caught(never_expire, "does not advance");
    assert_caught(never_expire, "after the hard deadline");
}

/* ---- The model itself ------------------------------------------------------------------------ */

static void keep_line(void *user, const char *line) {
    buffer_put_text(user, line);
}

static void a_seed_always_gives_the_same_trace(void **state) {
    (void)state;
    buffer traces[2] = {0};
    for (size_t i = 0; i < 2; i++) {
        sim_chaos chaos;
        sim_chaos_init(&chaos, 7);
        sim_trace_to(&chaos.scenario, (logger){keep_line, &traces[i]});
        assert_ok(sim_run(&chaos.scenario, &(sim_result){0}, &test_error));
    }
    assert_true(traces[0].size > 1000);
    assert_int_equal(traces[0].size, traces[1].size);
    assert_memory_equal(traces[0].data, traces[1].data, traces[0].size);
    buffer_free(&traces[0]);
    buffer_free(&traces[1]);
}

static sim_scenario plain_scenario(const sim_host *hosts, size_t count) {
    return (sim_scenario){.work = {.steps = 10,
                                   .groups = 2,
                                   .group_size = 4,
                                   .median_tokens = 1000,
                                   .most_tokens = 1000},
                          .train_ms = 5000,
                          .heartbeat_ms = 3000,
                          .stall_ms = 3600000,
                          .hosts = hosts,
                          .host_count = count};
}

static void times_match_those_worked_out_by_hand(void **state) {
    (void)state;
    /* A batch is 8,000 tokens: 20 s at the engine's speed, 10 s at a stream's. */
    sim_host host = {.speed = 400, .stream_speed = 100, .capacity = 2, .bandwidth = MIB};
    sim_scenario s = plain_scenario(&host, 1);
    s.delta_bytes = 2 * MIB;
    s.activation_ms = 1000;
    sim_result result = {0};
    assert_ok(sim_run(&s, &result, &test_error));
    assert_int_equal(result.elapsed_ms, 10 * 20000 + 9 * (5000 + 2000 + 1000));
    assert_int_equal(result.tokens, 80000);
    assert_int_equal(llround(result.work_bound_ms), 10 * 20000);
    assert_int_equal(llround(result.chain_bound_ms), 10 * 10000 + 9 * (5000 + 2000 + 1000));

    /* With a step of lag, only the pauses show: versions 1 to 8 are activated before the end. */
    s.lag = 1;
    assert_ok(sim_run(&s, &result, &test_error));
    assert_in_range(result.elapsed_ms, 10 * 20000 + 8 * 1000, 10 * 20000 + 9 * 1000);

    s.work.group_size = SIM_MAX_GROUP + 1;
    assert_fails(sim_run(&s, &result, &test_error), SPW_INVALID, "groups of 1 to");
}

static sim_scenario skewed_scenario(const sim_host *hosts, size_t count) {
    sim_scenario s = plain_scenario(hosts, count);
    s.work = (sim_workload){.steps = 20,
                            .groups = 32,
                            .group_size = 8,
                            .median_tokens = 600,
                            .sigma = 0.8,
                            .most_tokens = 4096};
    s.lag = 1;
    s.delta_bytes = 70 * MIB;
    return s;
}

static void the_default_beats_every_baseline_on_an_uneven_fleet(void **state) {
    (void)state;
    const sim_host hosts[] = {{2000, 80, 32, 100 * MIB, 25},
                              {2000, 80, 32, 100 * MIB, 25},
                              {2000, 80, 32, 2 * MIB, 25},
                              {400, 16, 32, 100 * MIB, 25}};
    sim_scenario s = skewed_scenario(hosts, COUNT_OF(hosts));
    sim_result ours = {0}, theirs = {0};
    assert_ok(sim_run(&s, &ours, &test_error));
    assert_true((double)ours.elapsed_ms >= fmax(ours.work_bound_ms, ours.chain_bound_ms));
    for (s.options.policy = 1; s.options.policy < LEDGER_POLICY_COUNT; s.options.policy++) {
        assert_ok(sim_run(&s, &theirs, &test_error));
        assert_true(ours.elapsed_ms < theirs.elapsed_ms);
    }
}

/* Engines that are always full have room for far more than their share, and a job's duration says
 * only how much they were given. On the thinnest link, actors are a version behind the hub. */
static void the_default_keeps_up_with_an_even_split_of_equal_engines(void **state) {
    (void)state;
    const uint64_t bandwidths[] = {100 * MIB, 10 * MIB, 800 * KIB};
    for (size_t trial = 0; trial < 2 * COUNT_OF(bandwidths); trial++) {
        sim_host hosts[8];
        for (uint32_t i = 0; i < COUNT_OF(hosts); i++)
            hosts[i] = (sim_host){2048, 2048, 32, bandwidths[trial / 2] + i * KIB, 15 + 10 * i};
        sim_scenario s = skewed_scenario(hosts, COUNT_OF(hosts));
        s.work.groups = 64;
        s.work.median_tokens = 1440;
        s.work.sigma = trial % 2 ? 0.4 : 0;
        s.train_ms = 40000;
        sim_result ours = {0}, even = {0};
        assert_ok(sim_run(&s, &ours, &test_error));
        s.options.policy = LEDGER_POLICY_EVEN;
        assert_ok(sim_run(&s, &even, &test_error));
        assert_in_range(ours.elapsed_ms, 0, even.elapsed_ms * 102 / 100);
    }
}

static void long_rollouts_are_never_cut_short(void **state) {
    (void)state;
    const sim_host hosts[] = {{2000, 80, 32, 100 * MIB, 25}, {1000, 40, 32, 100 * MIB, 25}};
    sim_scenario s = skewed_scenario(hosts, COUNT_OF(hosts));
    /* The longest takes 27 times the median. */
    s.work.group_size = 1;
    s.work.sigma = 1.5;
    s.work.most_tokens = 16384;
    sim_result result = {0};
    assert_ok(sim_run(&s, &result, &test_error));
    assert_int_equal(result.verdicts[LEDGER_ACCEPTED], s.work.steps * s.work.groups);
    assert_int_equal(result.lost_leases[LEDGER_CAUSE_EXPIRED], 0);
    assert_true(fabs(result.wasted_share) < 0.001);
}

static void preemption_does_not_bias_lengths(void **state) {
    (void)state;
    sim_host hosts[4];
    sim_incident incidents[5];
    for (size_t i = 0; i < COUNT_OF(hosts); i++)
        hosts[i] = (sim_host){2000, 80, 32, 100 * MIB, 25};
    for (uint32_t i = 0; i < COUNT_OF(incidents); i++)
        incidents[i] = (sim_incident){SIM_PREEMPT, 4 * i, 5000 + 8000 * i, 30000, i % 4, 0};
    sim_scenario s = skewed_scenario(hosts, COUNT_OF(hosts));
    sim_result calm = {0}, disturbed = {0};
    assert_ok(sim_run(&s, &calm, &test_error));
    s.incidents = incidents;
    s.incident_count = COUNT_OF(incidents);
    assert_ok(sim_run(&s, &disturbed, &test_error));
    assert_true(disturbed.lost_leases[LEDGER_CAUSE_RETURNED] > 10 && disturbed.wasted_share > 0);
    assert_true(fabs((double)disturbed.tokens / (double)calm.tokens - 1) < 0.02);
}

int main(int argc, char **argv) {
    if (argc > 3 || (argc > 1 && !text_to_u64(argv[1], &seed_count)) ||
        (argc > 2 && !text_to_u64(argv[2], &first_seed))) {
        fprintf(stderr, "usage: test_sim [SEEDS [FIRST]]\n");
        return 2;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(faults_never_break_a_promise),
        cmocka_unit_test(the_checks_catch_broken_rules),
        cmocka_unit_test(a_seed_always_gives_the_same_trace),
        cmocka_unit_test(times_match_those_worked_out_by_hand),
        cmocka_unit_test(the_default_beats_every_baseline_on_an_uneven_fleet),
        cmocka_unit_test(the_default_keeps_up_with_an_even_split_of_equal_engines),
        cmocka_unit_test(long_rollouts_are_never_cut_short),
        cmocka_unit_test(preemption_does_not_bias_lengths),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
