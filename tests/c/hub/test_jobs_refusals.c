/* The hub's own checks, met by a client that says what the library never would. */
#include "held_worker.h"
#include "job_rig.h"

#include "cli/status_text.h"
#include "client/link.h"
#include "hub/assembly.h"
#include "hub/status/metrics.h"

#include <stdlib.h>

typedef struct {
    loop loop;
    hub_link link;
    buffer heard;
    unsigned losses;
} scripted;

/* One for the whole file, so that a failed test does not leave its thread on a dead stack. */
static scripted client;

static void on_up(void *owner) {
    (void)owner;
}

static void on_down(void *owner) {
    ((scripted *)owner)->losses++;
}

static spw_status on_message(void *owner, const message *m, spw_error *err) {
    scripted *s = owner;
    /* A grant may come before or after the verdict that was asked for, so all are kept. */
    buffer_put(&s->heard, m, sizeof *m);
    return buffer_status(&s->heard, err);
}

static void tick(void *owner) {
    link_tick(&((scripted *)owner)->link);
}

static void lock(void) {
    monitor_lock(&client.loop.lock);
}

static void unlock(void) {
    monitor_unlock(&client.loop.lock);
    loop_wake(&client.loop);
}

static bool is_up(void) {
    lock();
    bool up = client.link.up;
    unlock();
    return up;
}

static void dial(const char *address_file, purpose aim) {
    static const link_handler handler = {on_up, on_down, on_message};
    static const logger silent;
    client.link = (hub_link){.loop = &client.loop,
                             .log = &silent,
                             .handler = &handler,
                             .owner = &client,
                             .hello = {.purpose = aim, .name = "scripted"}};
    assert_ok(loop_open(&client.loop, tick, &client, &test_error));
    assert_ok(link_open(&client.link, address_file, &test_error));
    assert_ok(tls_open_client(&client.link.tls, &test_error));
    assert_ok(loop_start(&client.loop, CLIENT_WORKERS, &test_error));
    AWAIT(is_up());
}

static int hang_up(void **state) {
    loop_stop(&client.loop);
    loop_close(&client.loop);
    tls_close(client.link.tls);
    link_close(&client.link);
    buffer_free(&client.heard);
    client = (scripted){0};
    return rig_teardown(state);
}

static void say(const message *m) {
    lock();
    if (client.link.up)
        conn_send(client.link.up, m);
    unlock();
}

/* Takes the first message of that type that has not been taken. Its pointers are no longer valid.
 */
static bool has_heard(message_type type, message *out) {
    lock();
    message *heard = (message *)client.heard.data;
    bool found = false;
    for (size_t i = 0; !found && i < client.heard.size / sizeof *heard; i++) {
        if ((found = heard[i].type == type)) {
            *out = heard[i];
            heard[i].type = MSG_TYPE_COUNT;
        }
    }
    unlock();
    return found;
}

static message hear(message_type type) {
    message m;
    AWAIT(has_heard(type, &m));
    return m;
}

static holding held(const spw_version *version) {
    return (holding){true, version->number, version->digest};
}

static void report(holding active) {
    say(&(message){MSG_REPORT, .report = {active, active.version, 1}});
}

static void join(holding active) {
    report(active);
    say(&(message){MSG_JOIN, .join = {0}});
}

static uint64_t next_lease(void) {
    return hear(MSG_GRANT).grant.lease;
}

static void expect_verdict(uint64_t lease, const holding *used, size_t count, const char *result,
                           const char *refusal) {
    const job_output output = {used, count, {(const uint8_t *)result, strlen(result)}};
    say(&(message){MSG_RESULT, .result = {lease, 10, output}});
    const msg_verdict verdict = hear(MSG_VERDICT).verdict;
    assert_int_equal(verdict.lease, lease);
    assert_string_equal(verdict.refusal, refusal);
}

static void assert_refusals_are_shown(const json_t *status) {
    char *text;
    size_t size;
    FILE *memory = open_memstream(&text, &size);
    assert_non_null(memory);
    status_write_text(status, memory);
    assert_int_equal(fclose(memory), 0);
    assert_non_null(strstr(text, "1 accepted; refused: 1 no-lease, 1 stale-version, 1 unknown-"));
    assert_non_null(strstr(text, "  5  ")); /* in the actor's row */
    free(text);

    buffer metrics = {0};
    metrics_write(status, &metrics);
    buffer_put_u8(&metrics, 0);
    text = (char *)metrics.data;
    assert_non_null(strstr(text, "\nsparrow_results_refused_total{reason=\"no-lease\"} 1\n"));
    assert_non_null(strstr(text, ",region=\"\",reason=\"wrong-digest\"} 1\n"));
    buffer_free(&metrics);
}

static void refusals_are_counted_by_reason(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){.max_attempts = 9});
    spw_version versions[3];
    for (uint8_t i = 0; i < 3; i++)
        versions[i] = publish_fill(trainer, i);
    const holding stale = held(&versions[0]), good[] = {held(&versions[1]), held(&versions[2])},
                  unknown = {true, 3, versions[2].digest}, forged = {true, 1, versions[0].digest};
    SUBMIT(trainer, 0, 1, "p");
    dial(r->actor_url, FOR_FOLLOWER);
    join(good[0]);

    uint64_t first = next_lease();
    expect_verdict(first, &stale, 1, "x", "stale-version");
    expect_verdict(first, good, 1, "x", "no-lease");
    expect_verdict(next_lease(), &unknown, 1, "x", "unknown-version");
    expect_verdict(next_lease(), &forged, 1, "x", "wrong-digest");
    expect_verdict(next_lease(), good, 2, "x", "mixed-versions");
    uint64_t last = next_lease();
    expect_verdict(last, good, 1, "first", "");
    expect_verdict(last, good, 1, "second", "");
    assert_text(collect_all(trainer, 0, 1)->payload, "first");

    json_t *wanted = json_pack("{s:i,s:i,s:i,s:i,s:i}", "stale-version", 1, "no-lease", 1,
                               "unknown-version", 1, "wrong-digest", 1, "mixed-versions", 1);
    const json_t *status = rig_status(r),
                 *actor = json_array_get(json_object_get(status, "followers"), 0);
    assert_true(json_equal(json_object_get(status, "refused"), wanted));
    assert_true(json_equal(json_object_get(actor, "refused"), wanted));
    assert_int_equal(json_integer_value(json_object_get(status, "accepted_tokens")), 10);
    assert_int_equal(json_integer_value(json_object_get(status, "wasted_tokens")), 40);
    assert_refusals_are_shown(status);
    json_decref(wanted);
}

static void weights_of_another_run_get_no_lease(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){0});
    spw_version version = publish_fill(trainer, 0);
    SUBMIT(trainer, 0, 0, "p");
    AWAIT(jobs_in(r, 0, "waiting") == 1);
    dial(r->actor_url, FOR_FOLLOWER);
    const holding foreign = {true, 0, {{1}}};
    join(foreign);
    expect_verdict(1, &foreign, 1, "x", "no-lease");
    assert_int_equal(jobs_in(r, 0, "waiting"), 1);
    report(held(&version));
    next_lease();
}

static void a_replaced_trainers_job_has_no_lease(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *old = rig_trainer(r, (spw_client_options){0});
    spw_version version = publish_fill(old, 0);
    const holding good = held(&version);
    SUBMIT(old, 0, 0, "p");
    dial(r->actor_url, FOR_FOLLOWER);
    join(good);
    uint64_t lease = next_lease();
    publish_fill(rig_trainer(r, (spw_client_options){0}), 0);
    expect_verdict(lease, &good, 1, "x", "no-lease");
}

static void nothing_is_granted_or_acknowledged_before_it_is_on_disk(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){0});
    spw_version version = publish_fill(trainer, 0);
    const holding good = held(&version);
    SUBMIT(trainer, 0, 0, "p");
    dial(r->actor_url, FOR_FOLLOWER);
    join(good);
    const msg_result result = {next_lease(), 1, {&good, 1, {(const uint8_t *)"x", 1}}};
    hold_worker(&r->hub->loop, WORKER_LEDGER);
    say(&(message){MSG_RESULT, .result = result});
    SUBMIT(trainer, 1, 0, "q");
    AWAIT(jobs_in(r, 0, "done") == 1 && jobs_in(r, 1, "leased") == 1);
    /* The answer to this comes after all that the hub has sent so far. */
    say(&(message){MSG_NEED, .need = {HOLDING_NOTHING, .target = SPW_NO_VERSION}});
    hear(MSG_OFFER);
    message early;
    assert_false(has_heard(MSG_VERDICT, &early) || has_heard(MSG_GRANT, &early));
    await_collect_message(trainer, 0, "1 of 1 jobs", true);
    let_worker_go();
    assert_int_equal(hear(MSG_VERDICT).verdict.lease, result.lease);
    assert_text(collect_all(trainer, 0, 1)->payload, "x");
    next_lease();
}

static void submit_one(uint64_t batch) {
    say(&(message){MSG_SUBMIT,
                   .submit = {.batch = batch, .jobs = &(submitted_job){0}, .count = 1}});
}

static unsigned losses(void) {
    lock();
    unsigned count = client.losses;
    unlock();
    return count;
}

static void an_actor_cannot_submit(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    dial(r->actor_url, FOR_FOLLOWER);
    submit_one(0);
    AWAIT(losses() == 1);
    assert_int_equal(jobs_in(r, 0, "waiting"), -1);
}

static void jobs_beyond_the_limits_are_dropped_with_the_reason(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    dial(r->trainer_url, FOR_PUBLISHER);
    for (uint64_t batch = 0; batch <= MAX_OPEN_BATCHES; batch++)
        submit_one(batch);
    const msg_outcome outcome = hear(MSG_OUTCOME).outcome;
    assert_int_equal(outcome.batch, MAX_OPEN_BATCHES);
    assert_int_equal(outcome.index, 0);
    assert_true(outcome.dropped);
    assert_string_equal(outcome.text, "the limit of 256 unreleased batches would be passed");
}

#define SCRIPTED_TEST(test) cmocka_unit_test_setup_teardown(test, rig_setup, hang_up)

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRIPTED_TEST(refusals_are_counted_by_reason),
        SCRIPTED_TEST(weights_of_another_run_get_no_lease),
        SCRIPTED_TEST(a_replaced_trainers_job_has_no_lease),
        SCRIPTED_TEST(nothing_is_granted_or_acknowledged_before_it_is_on_disk),
        SCRIPTED_TEST(an_actor_cannot_submit),
        SCRIPTED_TEST(jobs_beyond_the_limits_are_dropped_with_the_reason),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
