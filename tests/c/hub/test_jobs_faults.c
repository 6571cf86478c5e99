/* Results that the trainer refuses, and tasks, through a real hub and the public API. */
#include "job_rig.h"

static const json_t *follower_named(rig *r, const char *name) {
    size_t i;
    const json_t *each;
    json_array_foreach(json_object_get(rig_status(r), "followers"), i, each) {
        if (strcmp(json_string_value(json_object_get(each, "name")), name) == 0)
            return each;
    }
    return NULL;
}

static bool has_fault(rig *r, const char *name, const char *reason) {
    const json_t *fault = json_object_get(follower_named(r, name), "fault");
    const char *found = json_string_value(json_object_get(fault, "reason"));
    return found && strcmp(found, reason) == 0;
}

static spw_follower *ready_actor(rig *r, const char *name) {
    spw_follower *actor = rig_actor(r, name, 1);
    activate(actor, 0);
    AWAIT(json_is_integer(json_object_get(follower_named(r, name), "active")));
    return actor;
}

static void a_refused_job_goes_to_another_actor(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){0});
    publish_fill(trainer, 0);
    spw_follower *bad = ready_actor(r, "bad");
    SUBMIT(trainer, 0, 0, "prompt");
    assert_fails(spw_publisher_refuse(trainer, 0, 0, "early", &test_error), SPW_INVALID,
                 "no result");
    echo(bad, take(bad));
    assert_string_equal(collect_all(trainer, 0, 1)->actor, "bad");
    spw_follower *good = ready_actor(r, "good");
    assert_ok(spw_publisher_refuse(trainer, 0, 0, "it is wild", &test_error));
    echo(good, take(good));
    const spw_result *again = collect_all(trainer, 0, 1);
    assert_string_equal(again->actor, "good");
    assert_text(again->payload, "prompt");
    assert_true(has_fault(r, "bad", "refused"));
    assert_true(json_is_null(json_object_get(follower_named(r, "good"), "fault")));
}

static void a_refusal_outlasts_the_hub_and_is_the_reason_for_the_drop(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){.max_attempts = 2});
    publish_fill(trainer, 0);
    spw_follower *actor = ready_actor(r, "a");
    SUBMIT(trainer, 0, 0, "prompt");
    for (int attempt = 0; attempt < 2; attempt++) {
        echo(actor, take(actor));
        assert_null(collect_all(trainer, 0, 1)->dropped);
        rig_stop_hub(r);
        assert_ok(spw_publisher_refuse(trainer, 0, 0, "it is wild", &test_error));
        rig_start_hub(r);
    }
    assert_string_equal(
        collect_all(trainer, 0, 1)->dropped,
        "given up after 2 attempts, the last of which ended as \"refused\": it is wild");
}

static void jobs_wait_for_an_actor_with_the_task_even_after_a_restart(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){.task = "sums"});
    publish_fill(trainer, 0);
    ready_actor(r, "plain");
    SUBMIT(trainer, 0, 0, "prompt");
    AWAIT(has_fault(r, "plain", "other-task"));
    assert_int_equal(jobs_in(r, 0, "waiting"), 1);
    rig_close_trainer(r, trainer);
    rig_stop_hub(r);
    rig_start_hub(r);
    AWAIT(has_fault(r, "plain", "other-task"));
    assert_int_equal(jobs_in(r, 0, "waiting"), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_refused_job_goes_to_another_actor),
        RIG_TEST(a_refusal_outlasts_the_hub_and_is_the_reason_for_the_drop),
        RIG_TEST(jobs_wait_for_an_actor_with_the_task_even_after_a_restart),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
