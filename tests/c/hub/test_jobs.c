/* Scheduling, leases and results, through a real hub and the public API. */
#include "client/publisher.h"
#include "job_rig.h"
#include "net/conn.h"

#define DEFAULTS ((spw_client_options){0})

typedef struct {
    spw_publisher *trainer;
    spw_follower *actor;
    spw_version first;
} run;

/* A trainer, and an actor named "a" that has activated version 0. */
static run start(rig *r, spw_client_options options, uint32_t capacity) {
    rig_start_hub(r);
    run started = {.trainer = rig_trainer(r, options), .actor = rig_actor(r, "a", capacity)};
    started.first = publish_fill(started.trainer, 0);
    activate(started.actor, 0);
    return started;
}

static void results_come_in_the_order_of_their_jobs(void **state) {
    run x = start(*state, DEFAULTS, 3);
    SUBMIT(x.trainer, 0, 0, "one", "");
    SUBMIT(x.trainer, 0, 0, "three");
    const spw_job *jobs[3];
    for (size_t i = 0; i < 3; i++)
        jobs[i] = take(x.actor);
    for (size_t i = 3; i-- > 0;)
        echo(x.actor, jobs[i]);
    const spw_result *results = collect_all(x.trainer, 0, 3);
    const char *const texts[] = {"one", "", "three"};
    for (size_t i = 0; i < 3; i++) {
        assert_null(results[i].dropped);
        assert_text(results[i].payload, texts[i]);
        assert_string_equal(results[i].actor, "a");
        assert_int_equal(results[i].version_count, 1);
        assert_version(results[i].versions, &x.first);
    }
    spw_publisher_release(x.trainer, 0);
    AWAIT(jobs_in(*state, 0, "done") == -1);
}

static spw_job_state job_state(spw_publisher *trainer) {
    spw_job_state state = {.size = sizeof state};
    spw_publisher_get_job_state(trainer, &state);
    return state;
}

static void a_trainer_is_told_how_many_actors_are_ready(void **state) {
    run x = start(*state, (spw_client_options){.max_attempts = 5}, 1);
    assert_int_equal(job_state(x.trainer).max_attempts, 5);
    assert_int_equal(job_state(x.trainer).job_deadline_ms, 3600 * 1000);
    AWAIT(job_state(x.trainer).ready_actors == 1);
    rig_close_actor(*state, x.actor);
    AWAIT(job_state(x.trainer).ready_actors == 0);
    activate(rig_actor(*state, "b", 1), 0);
    AWAIT(job_state(x.trainer).ready_actors == 1);
    rig_stop_hub(*state);
    AWAIT(job_state(x.trainer).ready_actors == 0);
}

/* The actor activates only when it must, so each batch runs on the oldest version allowed. */
static void keep_lag(rig *r, int64_t lag) {
    run x = start(r, DEFAULTS, 2);
    enum {
        STEPS = 6
    };
    for (int64_t step = 0; step < STEPS; step++)
        SUBMIT(x.trainer, (uint64_t)step, step < lag ? 0 : step - lag, "p", "q");
    for (int64_t version = 0, batch = 0; batch < STEPS; version++) {
        for (; batch <= version + lag && batch < STEPS; batch++) {
            echo(x.actor, take(x.actor));
            echo(x.actor, take(x.actor));
            const spw_result *results = collect_all(x.trainer, (uint64_t)batch, 2);
            assert_int_equal(results[0].versions[0].number, version);
            assert_int_equal(results[1].versions[0].number, version);
        }
        publish_fill(x.trainer, (uint8_t)(version + 1));
        AWAIT(staged(x.actor) == version + 1);
        if (batch < STEPS)
            assert_int_equal(jobs_in(r, (uint64_t)batch, "waiting"), 2);
        activate(x.actor, version + 1);
    }
    assert_int_equal(json_object_size(json_object_get(rig_status(r), "refused")), 0);
}

static void pacing_keeps_a_lag_of_0(void **state) {
    keep_lag(*state, 0);
}

static void pacing_keeps_a_lag_of_1(void **state) {
    keep_lag(*state, 1);
}

static void pacing_keeps_a_lag_of_3(void **state) {
    keep_lag(*state, 3);
}

static void an_actor_drains_before_it_activates(void **state) {
    run x = start(*state, DEFAULTS, 2);
    SUBMIT(x.trainer, 0, 0, "p");
    const spw_job *job = take(x.actor);
    publish_fill(x.trainer, 1);
    AWAIT(staged(x.actor) == 1);
    const spw_update *update;
    assert_fails(spw_follower_begin_update(x.actor, 100, &update, &test_error), SPW_TIMEOUT, "");
    echo(x.actor, job);
    assert_fails(spw_follower_take_job(x.actor, PATIENCE_MS, &job, &test_error), SPW_TIMEOUT,
                 "an update is ready");
    const spw_result *result = collect_all(x.trainer, 0, 1);
    assert_int_equal(result->version_count, 1);
    assert_version(result->versions, &x.first);
}

static void activation_in_flight_names_every_version(void **state) {
    run x = start(*state, (spw_client_options){.in_flight = 1}, 2);
    SUBMIT(x.trainer, 0, 0, "p", "q");
    const spw_job *ends_in_update = take(x.actor), *ends_after = take(x.actor);
    spw_version versions[3] = {x.first, publish_fill(x.trainer, 1)};
    activate(x.actor, 1);
    versions[2] = publish_fill(x.trainer, 2);
    const spw_update *update;
    assert_ok(spw_follower_begin_update(x.actor, PATIENCE_MS, &update, &test_error));
    echo(x.actor, ends_in_update);
    spw_follower_end_update(x.actor, 1);
    echo(x.actor, ends_after);
    const spw_result *results = collect_all(x.trainer, 0, 2);
    for (size_t job = 0; job < 2; job++) {
        assert_int_equal(results[job].version_count, 3);
        for (size_t i = 0; i < 3; i++)
            assert_version(&results[job].versions[i], &versions[i]);
    }
}

static void a_failed_update_spoils_the_jobs_in_flight(void **state) {
    run x = start(*state, (spw_client_options){.in_flight = 1, .max_attempts = 1}, 2);
    SUBMIT(x.trainer, 0, 0, "p", "q");
    const spw_job *ends_in_update = take(x.actor), *ends_after = take(x.actor);
    publish_fill(x.trainer, 1);
    const spw_update *update;
    assert_ok(spw_follower_begin_update(x.actor, PATIENCE_MS, &update, &test_error));
    echo(x.actor, ends_in_update);
    spw_follower_end_update(x.actor, 0);
    assert_fails(spw_follower_finish_job(x.actor, ends_after, (spw_bytes){0}, 0, &test_error),
                 SPW_MISMATCH, "no known version");
    const spw_result *results = collect_all(x.trainer, 0, 2);
    for (size_t i = 0; i < 2; i++)
        assert_non_null(strstr(results[i].dropped, "no known version"));
}

static void a_preview_stops_no_job_and_activates_nothing(void **state) {
    run x = start(*state, DEFAULTS, 2);
    SUBMIT(x.trainer, 0, 0, "p", "q");
    const spw_job *job = take(x.actor);
    publish_fill(x.trainer, 1);
    const spw_update *update;
    assert_ok(spw_follower_preview_update(x.actor, PATIENCE_MS, &update, &test_error));
    assert_int_equal(update->version->number, 1);
    echo(x.actor, take(x.actor));
    echo(x.actor, job);
    const spw_result *results = collect_all(x.trainer, 0, 2);
    for (size_t i = 0; i < 2; i++) {
        assert_int_equal(results[i].version_count, 1);
        assert_version(results[i].versions, &x.first);
    }
    assert_fails(spw_follower_reset_engine(x.actor, 1, 0, &test_error), SPW_INVALID, "not been");
    spw_follower_end_update(x.actor, 1);
    assert_fails(spw_follower_preview_update(x.actor, 0, &update, &test_error), SPW_TIMEOUT, "");

    publish_fill(x.trainer, 2);
    assert_ok(spw_follower_preview_update(x.actor, PATIENCE_MS, &update, &test_error));
    assert_int_equal(update->version->number, 2);
    spw_follower_end_update(x.actor, 1);
    activate(x.actor, 2);
}

static void a_view_shows_applied_weights_whole_and_changes_nothing(void **state) {
    run x = start(*state, DEFAULTS, 1);
    SUBMIT(x.trainer, 0, 0, "p");
    const spw_job *job = take(x.actor);
    const spw_update *update, *second;
    assert_ok(spw_follower_view_weights(x.actor, &update, &test_error));
    assert_int_equal(update->version->number, 0);
    assert_non_null(update->tensors[0].whole);
    assert_fails(spw_follower_view_weights(x.actor, &second, &test_error), SPW_INVALID, "not been");
    echo(x.actor, job);
    spw_follower_end_update(x.actor, 0);
    assert_version(collect_all(x.trainer, 0, 1)->versions, &x.first);
    assert_fails(spw_follower_begin_update(x.actor, 0, &update, &test_error), SPW_TIMEOUT, "");

    publish_fill(x.trainer, 1);
    activate(x.actor, 1);
}

static void a_new_engine_starts_from_whole_tensors_on_its_own_terms(void **state) {
    run x = start(*state, (spw_client_options){.in_flight = 1}, 1);
    SUBMIT(x.trainer, 0, 0, "p", "q");
    const spw_job *job = take(x.actor);
    assert_fails(spw_follower_reset_engine(x.actor, 0, 1, &test_error), SPW_INVALID, "capacity");
    assert_ok(spw_follower_reset_engine(x.actor, 2, 1, &test_error));
    const spw_update *update;
    assert_fails(spw_follower_begin_update(x.actor, 100, &update, &test_error), SPW_TIMEOUT, "");
    assert_fails(spw_follower_finish_job(x.actor, job, (spw_bytes){0}, 0, &test_error),
                 SPW_MISMATCH, "no known version");
    assert_ok(spw_follower_begin_update(x.actor, PATIENCE_MS, &update, &test_error));
    assert_non_null(update->tensors[0].whole);
    spw_follower_end_update(x.actor, 1);
    echo(x.actor, take(x.actor));
    echo(x.actor, take(x.actor));
    collect_all(x.trainer, 0, 2);

    SUBMIT(x.trainer, 1, 0, "r", "s");
    job = take(x.actor);
    echo(x.actor, take(x.actor));
    echo(x.actor, job);
    assert_null(collect_all(x.trainer, 1, 2)->dropped);
}

static void no_lease_comes_without_a_verified_activation(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, DEFAULTS);
    publish_fill(trainer, 0);
    SUBMIT(trainer, 0, 0, "p");
    AWAIT(jobs_in(r, 0, "waiting") == 1);
    await_collect_message(trainer, 0, "no actor is ready", true);

    spw_follower *actor = rig_actor(r, "a", 1);
    const spw_update *update;
    assert_ok(spw_follower_begin_update(actor, PATIENCE_MS, &update, &test_error));
    assert_int_equal(jobs_in(r, 0, "waiting"), 1);
    spw_follower_end_update(actor, 0);
    assert_int_equal(jobs_in(r, 0, "waiting"), 1);

    activate(actor, 0);
    AWAIT(jobs_in(r, 0, "leased") == 1);
    await_collect_message(trainer, 0, "no actor is ready", false);

    /* An engine that loses its weights loses the grants that it has not started. */
    publish_fill(trainer, 1);
    assert_ok(spw_follower_begin_update(actor, PATIENCE_MS, &update, &test_error));
    spw_follower_end_update(actor, 0);
    AWAIT(jobs_in(r, 0, "waiting") == 1);
    await_collect_message(trainer, 0, "no actor is ready", true);
}

static void a_draining_actor_ends_what_it_has_started(void **state) {
    rig *r = *state;
    run x = start(r, DEFAULTS, 2);
    SUBMIT(x.trainer, 0, 0, "p", "q");
    const spw_job *job = take(x.actor);
    /* The start must reach the hub before the drain, even when both are said in one turn. */
    spw_follower_drain(x.actor);
    AWAIT(jobs_in(r, 0, "waiting") >= 1);
    echo(x.actor, job);
    AWAIT(jobs_in(r, 0, "done") == 1);
    assert_int_equal(jobs_in(r, 0, "waiting"), 1);
    assert_fails(spw_follower_take_job(x.actor, 0, &job, &test_error), SPW_TIMEOUT, "a job");
}

static void leaving_hands_jobs_back_at_no_cost(void **state) {
    rig *r = *state;
    run x = start(r, (spw_client_options){.max_attempts = 1}, 2);
    SUBMIT(x.trainer, 0, 0, "p", "q");
    const spw_job *ended = take(x.actor), *running = take(x.actor);
    echo(x.actor, ended);
    assert_ok(spw_follower_leave(x.actor, PATIENCE_MS, &test_error));
    assert_int_equal(jobs_in(r, 0, "done"), 1);
    assert_int_equal(jobs_in(r, 0, "waiting"), 1);
    assert_fails(spw_follower_progress(x.actor, running, 1, &test_error), SPW_REFUSED, "gone");

    spw_follower *next = rig_actor(r, "b", 1);
    activate(next, 0);
    echo(next, take(next));
    const spw_result *results = collect_all(x.trainer, 0, 2);
    assert_string_equal(results[0].actor, "a");
    assert_string_equal(results[1].actor, "b");
}

static void unstarted_work_moves_to_an_idle_actor(void **state) {
    rig *r = *state;
    run x = start(r, (spw_client_options){.max_attempts = 1}, 2);
    SUBMIT(x.trainer, 0, 0, "p", "q");
    AWAIT(jobs_in(r, 0, "leased") == 2);
    spw_follower *idle = rig_actor(r, "idle", 2);
    activate(idle, 0);
    echo(idle, take(idle));
    echo(idle, take(idle));
    assert_string_equal(collect_all(x.trainer, 0, 2)[1].actor, "idle");
}

static void a_failing_job_is_dropped_with_the_reason(void **state) {
    run x = start(*state, (spw_client_options){.max_attempts = 2}, 1);
    SUBMIT(x.trainer, 0, 0, "p");
    spw_follower_fail_job(x.actor, take(x.actor), "first");
    spw_follower_fail_job(x.actor, take(x.actor), "out of\nmemory");
    const spw_result *result = collect_all(x.trainer, 0, 1);
    assert_string_equal(result->dropped, "given up after 2 attempts, the last of which ended as "
                                         "\"failed\": out of?memory on a");
    assert_int_equal(result->payload.size + result->version_count, 0);
}

static void a_stuck_job_on_a_live_actor_meets_its_deadline(void **state) {
    run x = start(*state, (spw_client_options){.max_attempts = 2, .job_deadline_ms = 700}, 2);
    SUBMIT(x.trainer, 0, 0, "stuck");
    const spw_result *results;
    size_t count;
    while (spw_publisher_collect(x.trainer, 0, 0, &results, &count, NULL) == SPW_TIMEOUT) {
        const spw_job *job;
        if (spw_follower_take_job(x.actor, 100, &job, NULL) != SPW_OK)
            continue;
        await_revocation(x.actor, job);
        echo(x.actor, job);
    }
    assert_non_null(strstr(collect_all(x.trainer, 0, 1)->dropped,
                           "2 attempts, the last of which ended as \"deadline\""));
}

static void a_dead_actors_job_expires_and_a_live_ones_does_not(void **state) {
    rig *r = *state;
    run x = start(r, (spw_client_options){.max_attempts = 1, .lease_ms = 3000}, 9);
    /* Eight quick jobs bring the lease down to its shortest. */
    SUBMIT(x.trainer, 0, 0, "long", "", "", "", "", "", "", "", "");
    const spw_job *long_job = take(x.actor), *quick[8];
    for (size_t i = 0; i < COUNT_OF(quick); i++)
        quick[i] = take(x.actor);
    hear_out(x.trainer, x.actor);
    for (size_t i = 0; i < COUNT_OF(quick); i++)
        echo(x.actor, quick[i]);
    spw_follower_drain(x.actor);
    hear_out(x.trainer, x.actor);

    spw_follower *doomed = rig_actor(r, "doomed", 1);
    activate(doomed, 0);
    SUBMIT(x.trainer, 2, 0, "orphan");
    take(doomed);
    hear_out(x.trainer, doomed);
    rig_close_actor(r, doomed);
    assert_non_null(strstr(collect_all(x.trainer, 2, 1)->dropped, "\"expired\""));

    assert_ok(spw_follower_finish_job(x.actor, long_job, long_job->payload, UINT64_MAX, NULL));
    assert_text(collect_all(x.trainer, 0, 9)->payload, "long");
}

static void an_engines_worth_of_the_largest_jobs_gets_through(void **state) {
    enum {
        JOBS = 9
    };
    run x = start(*state, (spw_client_options){.max_attempts = 1, .lease_ms = PATIENCE_MS}, JOBS);
    static uint8_t large[MAX_PAYLOAD_BYTES + 1];
    large[MAX_PAYLOAD_BYTES - 1] = 7;
    spw_bytes jobs[JOBS];
    for (size_t i = 0; i < JOBS; i++)
        jobs[i] = (spw_bytes){large, MAX_PAYLOAD_BYTES};
    /* They wait for version 1, so that all are granted at once. */
    assert_ok(spw_publisher_submit(x.trainer, 0, 1, jobs, JOBS, &test_error));
    AWAIT(jobs_in(*state, 0, "waiting") == JOBS);
    publish_fill(x.trainer, 1);
    activate(x.actor, 1);
    for (size_t i = 0; i < JOBS; i++) {
        const spw_job *job = take(x.actor);
        assert_int_equal(job->payload.size, MAX_PAYLOAD_BYTES);
        spw_bytes result = {job->payload.data, i == 0 ? MAX_PAYLOAD_BYTES : 0};
        if (i + 1 < JOBS)
            assert_ok(spw_follower_finish_job(x.actor, job, result, 1, &test_error));
        else
            assert_fails(spw_follower_finish_job(x.actor, job, (spw_bytes){large, sizeof large}, 1,
                                                 &test_error),
                         SPW_INVALID, "above the limit of 16 MiB");
    }
    const spw_result *results = collect_all(x.trainer, 0, JOBS);
    assert_int_equal(results[0].payload.size, MAX_PAYLOAD_BYTES);
    assert_true(memcmp(results[0].payload.data, large, MAX_PAYLOAD_BYTES) == 0);
    assert_non_null(strstr(results[JOBS - 1].dropped, "above the limit of 16 MiB"));
}

static void a_trainer_is_held_to_the_limits(void **state) {
    rig_start_hub(*state);
    spw_publisher *trainer = rig_trainer(*state, DEFAULTS);
    static spw_bytes jobs[MAX_OPEN_JOBS];
    jobs[0].size = MAX_PAYLOAD_BYTES + 1;
    assert_fails(spw_publisher_submit(trainer, 0, 0, jobs, 1, &test_error), SPW_INVALID, "16 MiB");
    for (size_t i = 0; i < 65; i++)
        jobs[i].size = MAX_PAYLOAD_BYTES;
    assert_fails(spw_publisher_submit(trainer, 0, 0, jobs, 65, &test_error), SPW_REFUSED,
                 "1024 MiB");
    memset(jobs, 0, sizeof jobs);

    for (uint64_t batch = 0; batch < MAX_OPEN_BATCHES; batch++)
        SUBMIT(trainer, batch, 0, "p");
    assert_fails(spw_publisher_submit(trainer, 0, 0, jobs, MAX_OPEN_JOBS, &test_error), SPW_REFUSED,
                 "262144 jobs");
    assert_fails(spw_publisher_submit(trainer, 256, 0, jobs, 1, &test_error), SPW_REFUSED,
                 "256 batches");
    AWAIT(jobs_in(*state, 255, "waiting") == 1);
    spw_publisher_release(trainer, 0);
    assert_fails(spw_publisher_submit(trainer, 0, 0, jobs, 1, &test_error), SPW_INVALID,
                 "from 256 on");
    SUBMIT(trainer, 256, 0, "p");
    AWAIT(jobs_in(*state, 256, "waiting") == 1);
}

static void a_full_ledger_takes_results_again_after_a_release(void **state) {
    rig *r = *state;
    r->hub_options.max_job_bytes = 1500;
    run x = start(r, (spw_client_options){.max_attempts = 1}, 1);
    static const uint8_t result[1000];
    for (uint64_t batch = 0; batch < 3; batch++) {
        SUBMIT(x.trainer, batch, 0, "p");
        assert_ok(spw_follower_finish_job(x.actor, take(x.actor),
                                          (spw_bytes){result, sizeof result}, 1, &test_error));
        const char *dropped = collect_all(x.trainer, batch, 1)->dropped;
        if (batch != 1) {
            assert_null(dropped);
            continue;
        }
        assert_non_null(strstr(dropped, "no room"));
        spw_publisher_release(x.trainer, 0);
    }
}

static void outcomes_that_wait_for_part_0_survive_the_loss_of_another_part(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    publish_fill(rig_trainer(r, (spw_client_options){0}), 0);
    spw_publisher *first = rig_parts(r);
    spw_follower *actor = rig_actor(r, "a", 3);
    activate(actor, 0);
    SUBMIT(first, 0, 0, "a", "b", "c");
    const spw_job *jobs[] = {take(actor), take(actor), take(actor)};

    /* Part 0 reads nothing meanwhile, and the last result fits no buffer on the way. */
    static uint8_t large[12 * MIB];
    monitor_lock(&first->client.loop.lock);
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        spw_follower_finish_job(actor, jobs[i], (spw_bytes){large, sizeof large}, 1, NULL);
    AWAIT(jobs_in(r, 0, "done") == 3);
    rig_close_trainer(r, r->trainers[2]);
    rig_status(r); /* by its answer, the hub has seen that */
    monitor_unlock(&first->client.loop.lock);
    assert_int_equal(collect_all(first, 0, 3)[2].payload.size, sizeof large);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(outcomes_that_wait_for_part_0_survive_the_loss_of_another_part),
        RIG_TEST(results_come_in_the_order_of_their_jobs),
        RIG_TEST(a_trainer_is_told_how_many_actors_are_ready),
        RIG_TEST(pacing_keeps_a_lag_of_0),
        RIG_TEST(pacing_keeps_a_lag_of_1),
        RIG_TEST(pacing_keeps_a_lag_of_3),
        RIG_TEST(an_actor_drains_before_it_activates),
        RIG_TEST(activation_in_flight_names_every_version),
        RIG_TEST(a_failed_update_spoils_the_jobs_in_flight),
        RIG_TEST(a_preview_stops_no_job_and_activates_nothing),
        RIG_TEST(a_view_shows_applied_weights_whole_and_changes_nothing),
        RIG_TEST(a_new_engine_starts_from_whole_tensors_on_its_own_terms),
        RIG_TEST(no_lease_comes_without_a_verified_activation),
        RIG_TEST(a_draining_actor_ends_what_it_has_started),
        RIG_TEST(leaving_hands_jobs_back_at_no_cost),
        RIG_TEST(unstarted_work_moves_to_an_idle_actor),
        RIG_TEST(a_failing_job_is_dropped_with_the_reason),
        RIG_TEST(a_stuck_job_on_a_live_actor_meets_its_deadline),
        RIG_TEST(a_dead_actors_job_expires_and_a_live_ones_does_not),
        RIG_TEST(an_engines_worth_of_the_largest_jobs_gets_through),
        RIG_TEST(a_trainer_is_held_to_the_limits),
        RIG_TEST(a_full_ledger_takes_results_again_after_a_release),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
