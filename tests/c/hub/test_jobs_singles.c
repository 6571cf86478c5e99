/* Single jobs, through a real hub and the public API. */
#include "job_rig.h"

#include <stdlib.h>

static void submit_one(spw_publisher *trainer, uint64_t batch, const char *text,
                       uint64_t conversation) {
    const spw_bytes job = {text, strlen(text)};
    assert_ok(spw_publisher_submit_singly(trainer, batch, 0, &job, &conversation, 1, &test_error));
}

static spw_arrival next_arrival(spw_publisher *trainer) {
    spw_arrival arrival;
    size_t count;
    assert_ok(spw_publisher_take_arrivals(trainer, PATIENCE_MS, &arrival, 1, &count, &test_error));
    assert_int_equal(count, 1);
    return arrival;
}

static void assert_no_arrival(spw_publisher *trainer) {
    spw_arrival arrival;
    size_t count;
    assert_int_equal(spw_publisher_take_arrivals(trainer, 0, &arrival, 1, &count, NULL),
                     SPW_TIMEOUT);
}

static spw_publisher *start_trainer(rig *r) {
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){0});
    publish_fill(trainer, 0);
    return trainer;
}

static spw_follower *start_actor(rig *r, const char *name, uint32_t capacity) {
    spw_follower *actor = rig_actor(r, name, capacity);
    activate(actor, 0);
    return actor;
}

static void they_come_as_they_end_and_whole_batches_stay_apart(void **state) {
    spw_publisher *trainer = start_trainer(*state);
    spw_follower *actor = start_actor(*state, "a", 3);
    submit_one(trainer, 0, "slow", 0);
    const spw_job *slow = take(actor);
    SUBMIT(trainer, 1, 0, "whole");
    echo(actor, take(actor));
    collect_all(trainer, 1, 1);
    submit_one(trainer, 2, "quick", 0);
    echo(actor, take(actor));
    const spw_arrival first = next_arrival(trainer);
    assert_true(first.batch == 2 && first.index == 0);
    assert_text(first.result.payload, "quick");
    assert_no_arrival(trainer);
    echo(actor, slow);
    assert_text(next_arrival(trainer).result.payload, "slow");
    assert_fails(spw_publisher_submit(trainer, 2, 0, &(spw_bytes){0}, 1, &test_error), SPW_INVALID,
                 "cannot mix single jobs");
}

static void a_refused_one_comes_again(void **state) {
    spw_publisher *trainer = start_trainer(*state);
    spw_follower *actor = start_actor(*state, "a", 1);
    submit_one(trainer, 0, "job", 0);
    echo(actor, take(actor));
    next_arrival(trainer);
    assert_ok(spw_publisher_refuse(trainer, 0, 0, "bad", &test_error));
    assert_no_arrival(trainer);
    echo(actor, take(actor));
    assert_null(next_arrival(trainer).result.dropped);
}

static void releasing_one_cancels_it_even_across_a_restart(void **state) {
    rig *r = *state;
    spw_publisher *trainer = start_trainer(r);
    spw_follower *actor = start_actor(r, "a", 1);
    submit_one(trainer, 0, "running", 0);
    const spw_job *running = take(actor);
    submit_one(trainer, 0, "waiting", 0);
    submit_one(trainer, 0, "wanted", 0);
    AWAIT(jobs_in(r, 0, "waiting") + jobs_in(r, 0, "leased") == 3);
    rig_stop_hub(r);
    assert_ok(spw_publisher_release_job(trainer, 0, 1, &test_error));
    rig_start_hub(r);
    AWAIT(jobs_in(r, 0, "dropped") == 1);
    assert_ok(spw_publisher_release_job(trainer, 0, 0, &test_error));
    await_revocation(actor, running);
    spw_follower_fail_job(actor, running, "revoked");
    echo(actor, take(actor));
    assert_text(next_arrival(trainer).result.payload, "wanted");
    assert_no_arrival(trainer);
    assert_string_equal(collect_all(trainer, 0, 3)[0].dropped, "it was released");
    assert_fails(spw_publisher_release_job(trainer, 0, 3, &test_error), SPW_INVALID, "no job 3");
}

static void released_jobs_take_no_room_while_their_batch_stays(void **state) {
    rig *r = *state;
    r->hub_options.max_job_bytes = 4 * MIB;
    spw_publisher *trainer = start_trainer(r);
    spw_follower *actor = start_actor(r, "a", 1);
    char *large = calloc(1, MIB + 1);
    memset(large, 'x', MIB);
    for (uint64_t i = 0; i < 6; i++) {
        submit_one(trainer, 0, large, 0);
        echo(actor, take(actor));
        assert_int_equal(next_arrival(trainer).result.payload.size, MIB);
        assert_ok(spw_publisher_release_job(trainer, 0, i, &test_error));
    }
    free(large);
}

static void a_conversation_returns_to_its_actor(void **state) {
    spw_publisher *trainer = start_trainer(*state);
    spw_follower *second = start_actor(*state, "second", 2);
    submit_one(trainer, 0, "turn 1", 7);
    echo(second, take(second));
    next_arrival(trainer);
    submit_one(trainer, 0, "other", 0);
    take(second);
    start_actor(*state, "idle", 2);
    spw_job_state fleet = {.size = sizeof fleet};
    AWAIT((spw_publisher_get_job_state(trainer, &fleet), fleet.ready_actors == 2));
    submit_one(trainer, 1, "turn 2", 7);
    assert_text(take(second)->payload, "turn 2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(they_come_as_they_end_and_whole_batches_stay_apart),
        RIG_TEST(a_refused_one_comes_again),
        RIG_TEST(releasing_one_cancels_it_even_across_a_restart),
        RIG_TEST(released_jobs_take_no_room_while_their_batch_stays),
        RIG_TEST(a_conversation_returns_to_its_actor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
