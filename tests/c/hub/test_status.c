/* The states of a run that test_watch_status.py cannot hold still from outside. */
#include "client/follower.h"
#include "held_worker.h"
#include "hub/assembly.h"
#include "job_rig.h"

static bool says(const json_t *object, const char *key, const char *text) {
    const char *said = json_string_value(json_object_get(object, key));
    return said && strcmp(said, text) == 0;
}

static const json_t *only_follower(rig *r) {
    return json_array_get(json_object_get(rig_status(r), "followers"), 0);
}

static const json_t *behind(rig *r) {
    return json_object_get(only_follower(r), "behind");
}

static void a_follower_waits_for_a_damaged_file_until_it_is_repaired(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    const spw_version first = publish_fill(rig_trainer(r, (spw_client_options){0}), 0);
    hold_worker(&r->hub->loop, WORKER_WEIGHTS);
    path_remove(store_path(&r->hub->storage.blobs, key_of_anchor(&first)).text);
    spw_follower *actor = rig_actor(r, "a", 1);
    AWAIT(says(behind(r), "reason", "damaged-file"));
    let_worker_go();
    activate(actor, 0);
    AWAIT(json_is_null(behind(r)));
}

static void a_follower_that_stops_at_a_version_is_not_asking(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){0});
    publish_fill(trainer, 0);
    const spw_client_options options = {.size = sizeof options, .hub = r->actor_url, .threads = 1};
    assert_ok(follower_open(&options, &(client_extras){.target = 0}, &r->actors[0], &test_error));
    activate(r->actors[0], 0);
    AWAIT(json_is_integer(json_object_get(only_follower(r), "active")));
    assert_true(json_is_null(behind(r)));
    publish_fill(trainer, 1);
    AWAIT(says(behind(r), "reason", "not-asking"));
}

static void an_actor_that_drains_is_leaving_until_it_has_left(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){0});
    publish_fill(trainer, 0);
    spw_follower *actor = rig_actor(r, "a", 1);
    activate(actor, 0);
    SUBMIT(trainer, 0, 0, "p");
    const spw_job *job = take(actor);
    AWAIT(says(only_follower(r), "state", "generating"));
    spw_follower_drain(actor);
    AWAIT(says(only_follower(r), "state", "leaving"));
    echo(actor, job);
    assert_ok(spw_follower_leave(actor, PATIENCE_MS, &test_error));
    assert_true(says(only_follower(r), "state", "following"));
}

static void a_sharded_trainer_is_one_publisher_whichever_other_parts_are_there(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *first = rig_parts(r);
    assert_true(says(rig_status(r), "publisher", "part-0") && says(r->status, "phase", "training"));
    assert_null(only_follower(r));

    const spw_tensor tensor = {"w", "U8", NULL, 0};
    assert_ok(spw_publisher_begin(r->trainers[1], &tensor, 1, NULL, &test_error));
    AWAIT(says(rig_status(r), "phase", "upload"));
    spw_publisher_cancel(r->trainers[1]);
    AWAIT(says(rig_status(r), "phase", "training"));

    const spw_result *results;
    size_t count;
    SUBMIT(first, 0, 0, "p");
    assert_fails(spw_publisher_collect(first, 0, 1, &results, &count, &test_error), SPW_TIMEOUT,
                 "");
    AWAIT(says(rig_status(r), "phase", "no-actors"));
    rig_close_trainer(r, r->trainers[1]);
    assert_true(says(rig_status(r), "phase", "no-actors"));
    rig_close_trainer(r, first);
    AWAIT(says(rig_status(r), "phase", "no-trainer"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_follower_waits_for_a_damaged_file_until_it_is_repaired),
        RIG_TEST(a_follower_that_stops_at_a_version_is_not_asking),
        RIG_TEST(an_actor_that_drains_is_leaving_until_it_has_left),
        RIG_TEST(a_sharded_trainer_is_one_publisher_whichever_other_parts_are_there),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
