/* Hubs, trainers and actors that end and come back. */
#include "job_rig.h"

#include "hub/access/identity.h"
#include "hub/jobs/ledger_db.h"

#include <signal.h>
#include <sqlite3.h>
#include <stdio.h>
#include <unistd.h>

#define DEFAULTS ((spw_client_options){0})

typedef struct {
    char text[PATH_MAX];
} path;

static path inside(const rig *r, const char *name) {
    path joined;
    assert_ok(path_join(joined.text, r->folder, name, &test_error));
    return joined;
}

/* The copy appears whole, since a client may be reading its name. */
static void copy_file(const char *from, const char *to) {
    buffer contents = {0};
    char draft[PATH_MAX + 8];
    snprintf(draft, sizeof draft, "%s.new", to);
    assert_ok(file_load(from, MIB, &contents, &test_error));
    assert_ok(file_save(draft, buffer_slice(&contents), 0600, &test_error));
    assert_int_equal(rename(draft, to), 0);
    buffer_free(&contents);
}

static pid_t spawn_hub(rig *r) {
    path_remove(r->trainer_url + 1);
    path_remove(r->actor_url + 1);
    pid_t child = rig_spawn(r, (const char *const[]){SPARROW_COMMAND, "hub", "--dir", r->folder,
                                                     "--listen", "127.0.0.1:0", NULL});
    AWAIT(path_exists(r->trainer_url + 1) && path_exists(r->actor_url + 1));
    return child;
}

static spw_follower *ready_actor(rig *r, const char *name, uint32_t capacity, int64_t version) {
    spw_follower *actor = rig_actor(r, name, capacity);
    activate(actor, version);
    return actor;
}

static void a_killed_hub_loses_no_acknowledged_result(void **state) {
    rig *r = *state;
    pid_t hub_process = spawn_hub(r);
    /* With a URL file of its own, the trainer can be kept from hearing of the results. */
    char own_url[sizeof r->trainer_url + 8];
    snprintf(own_url, sizeof own_url, "%s.own", r->trainer_url);
    copy_file(r->trainer_url + 1, own_url + 1);
    spw_publisher *trainer =
        rig_trainer(r, (spw_client_options){.hub = own_url, .max_attempts = 1});
    spw_version version = publish_fill(trainer, 0);
    SUBMIT(trainer, 0, 0, "p", "q", "bad");
    AWAIT(jobs_in(r, 0, "waiting") == 3);
    rig_end_child(r, hub_process, SIGKILL);

    hub_process = spawn_hub(r);
    spw_follower *actor = ready_actor(r, "a", 1, 0);
    echo(actor, take(actor));
    echo(actor, take(actor));
    spw_follower_fail_job(actor, take(actor), "no good");
    assert_ok(spw_follower_leave(actor, PATIENCE_MS, &test_error));
    rig_end_child(r, hub_process, SIGKILL);
    rig_close_actor(r, actor);

    spawn_hub(r);
    copy_file(r->trainer_url + 1, own_url + 1);
    const spw_result *results = collect_all(trainer, 0, 3);
    assert_text(results[0].payload, "p");
    assert_text(results[1].payload, "q");
    assert_version(results[1].versions, &version);
    assert_non_null(strstr(results[2].dropped, "no good on a"));
}

static void running_jobs_outlive_a_killed_hub(void **state) {
    rig *r = *state;
    pid_t hub_process = spawn_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){.max_attempts = 1});
    publish_fill(trainer, 0);
    spw_follower *actor = ready_actor(r, "a", 2, 0);
    SUBMIT(trainer, 0, 0, "p", "q");
    const spw_job *ends_meanwhile = take(actor), *ends_after = take(actor);
    rig_end_child(r, hub_process, SIGKILL);
    echo(actor, ends_meanwhile);
    SUBMIT(trainer, 1, 1, "r");

    spawn_hub(r);
    AWAIT(jobs_in(r, 0, "done") == 1);
    echo(actor, ends_after);
    assert_text(collect_all(trainer, 0, 2)[1].payload, "q");
    /* The lag bound holds from the first batch on. */
    AWAIT(jobs_in(r, 1, "waiting") == 1);
    publish_fill(trainer, 1);
    activate(actor, 1);
    echo(actor, take(actor));
    assert_int_equal(collect_all(trainer, 1, 1)->versions[0].number, 1);
}

static void a_hub_that_stood_still_expires_no_lease(void **state) {
    rig *r = *state;
    pid_t hub_process = spawn_hub(r);
    spw_publisher *trainer =
        rig_trainer(r, (spw_client_options){.max_attempts = 1, .job_deadline_ms = 4000});
    publish_fill(trainer, 0);
    spw_follower *actor = ready_actor(r, "a", 1, 0);
    SUBMIT(trainer, 0, 0, "p");
    const spw_job *job = take(actor);
    kill(hub_process, SIGSTOP);
    echo(actor, job);
    usleep(4200 * 1000);
    kill(hub_process, SIGCONT);
    assert_null(collect_all(trainer, 0, 1)->dropped);
    assert_int_equal(json_object_size(json_object_get(rig_status(r), "refused")), 0);
}

static void a_rollback_locks_out_the_old_trainer_and_its_results(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *old = rig_trainer(r, DEFAULTS);
    spw_version saved = publish_fill(old, 80);
    publish_fill(old, 100);
    spw_follower *actor = ready_actor(r, "a", 2, 1);
    SUBMIT(old, 100, 1, "old 0", "old 1", "old 2");
    echo(actor, take(actor));
    const spw_job *late = take(actor);

    spw_publisher *resumed = rig_trainer(r, DEFAULTS);
    spw_version again = publish_fill(resumed, 80);
    await_revocation(actor, late);
    assert_int_equal(jobs_in(r, 100, "done"), -1);
    const spw_result *results;
    size_t count;
    assert_fails(spw_publisher_collect(old, 100, PATIENCE_MS, &results, &count, &test_error),
                 SPW_DENIED, "taken over");
    assert_fails(spw_publisher_submit(old, 101, 1, &(spw_bytes){0}, 1, &test_error), SPW_DENIED,
                 "taken over");

    assert_int_equal(again.number, 2);
    assert_memory_equal(&again.digest, &saved.digest, sizeof saved.digest);
    SUBMIT(resumed, 80, again.number, "new 0");
    SUBMIT(resumed, 100, again.number, "new 1", "new 2");
    echo(actor, late);
    activate(actor, again.number);
    for (int i = 0; i < 3; i++)
        echo(actor, take(actor));
    assert_text(collect_all(resumed, 80, 1)->payload, "new 0");
    results = collect_all(resumed, 100, 2);
    assert_text(results[0].payload, "new 1");
    assert_text(results[1].payload, "new 2");
    assert_version(results[1].versions, &again);
}

static void a_trainer_replaced_while_away_stays_out(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    char own_url[sizeof r->trainer_url + 8];
    snprintf(own_url, sizeof own_url, "%s.own", r->trainer_url);
    copy_file(r->trainer_url + 1, own_url + 1);
    spw_publisher *old = rig_trainer(r, (spw_client_options){.hub = own_url});
    SUBMIT(old, 0, 0, "old");
    AWAIT(jobs_in(r, 0, "waiting") == 1);
    rig_stop_hub(r);
    rig_start_hub(r);
    publish_fill(rig_trainer(r, DEFAULTS), 0);
    rig_stop_hub(r);
    rig_start_hub(r);
    copy_file(r->trainer_url + 1, own_url + 1);
    const spw_result *results;
    size_t count;
    assert_fails(spw_publisher_collect(old, 0, PATIENCE_MS, &results, &count, &test_error),
                 SPW_DENIED, "taken over");
    assert_int_equal(jobs_in(r, 0, "waiting"), -1);
}

static void a_hub_with_an_older_ledger_runs_only_what_is_missing(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, DEFAULTS);
    publish_fill(trainer, 0);
    spw_follower *actor = ready_actor(r, "a", 1, 0);
    SUBMIT(trainer, 0, 0, "p");
    echo(actor, take(actor));
    collect_all(trainer, 0, 1);
    rig_close_actor(r, actor);
    SUBMIT(trainer, 0, 0, "q");
    await_collect_message(trainer, 0, "1 of 2 jobs", true);
    rig_stop_hub(r);
    path_remove(inside(r, LEDGER_FILE).text);

    rig_start_hub(r);
    actor = ready_actor(r, "b", 1, 0);
    const spw_job *job = take(actor);
    assert_text(job->payload, "q");
    echo(actor, job);
    const spw_result *results = collect_all(trainer, 0, 2);
    assert_text(results[0].payload, "p");
    assert_text(results[1].payload, "q");
}

static void the_example_actor_hands_its_job_back_on_sigterm(void **state) {
    rig *r = *state;
    rig_start_hub(r);
    spw_publisher *trainer = rig_trainer(r, (spw_client_options){.max_attempts = 1});
    publish_fill(trainer, 2);
    pid_t child = rig_spawn(r, (const char *const[]){EXAMPLE_ACTOR, r->actor_url, "toy", NULL});
    SUBMIT(trainer, 0, 0, "hello");
    assert_text(collect_all(trainer, 0, 1)->payload, "128 HELLO");

    static char slow[4001];
    memset(slow, 'x', sizeof slow - 1);
    publish_fill(trainer, 3);
    SUBMIT(trainer, 1, 1, "next");
    assert_text(collect_all(trainer, 1, 1)->payload, "192 NEXT");
    SUBMIT(trainer, 2, 1, slow);
    AWAIT(jobs_in(r, 2, "leased") == 1);
    assert_int_equal(rig_end_child(r, child, SIGTERM), 0);
    assert_int_equal(jobs_in(r, 2, "waiting"), 1);
}

static void run_sql(const char *file_path, const char *text) {
    sqlite3 *db;
    assert_int_equal(sqlite3_open(file_path, &db), SQLITE_OK);
    assert_int_equal(sqlite3_exec(db, text, NULL, NULL, NULL), SQLITE_OK);
    sqlite3_close(db);
}

static void assert_job(const ledger *l, ledger_job_row wanted) {
    ledger_job_row job;
    assert_true(ledger_find_job(l, wanted.batch, wanted.index, &job));
    const uint64_t got[] = {job.size, job.state, job.attempts, job.cause, job.lease, job.actor},
                   expected[] = {wanted.size,  wanted.state, wanted.attempts,
                                 wanted.cause, wanted.lease, wanted.actor};
    assert_memory_equal(got, expected, sizeof got);
}

static void the_golden_ledger_is_read(void **state) {
    rig *r = *state;
    path ledger_path = inside(r, LEDGER_FILE);
    copy_file(GOLDEN_FOLDER "/ledger-1/" LEDGER_FILE, ledger_path.text);
    ledger *l;
    ledger_db *db;
    assert_ok(ledger_open(&l, &test_error));
    assert_ok(ledger_db_open(ledger_path.text, l, 0, &db, &test_error));
    const ledger_run_row *run = ledger_run(l);
    assert_int_equal(run->epoch, 2);
    assert_int_equal(run->trainer, 0xF000000000000001);
    assert_int_equal(run->next_batch, 8);
    assert_int_equal(run->lease_ceiling, 65537);
    const ledger_options *o = &run->options;
    const uint32_t options[] = {o->policy,         o->max_attempts, o->first_lease_ms,
                                o->least_lease_ms, o->deadline_ms,  o->in_flight};
    assert_memory_equal(options, ((const uint32_t[]){0, 2, 60000, 5000, 90000, 1}), sizeof options);
    ledger_batch_view batch;
    assert_true(ledger_find_batch(l, 7, &batch));
    assert_int_equal(batch.row.min_version, 3);
    assert_job(l, (ledger_job_row){7, 0, 4, LEDGER_JOB_DONE, 0, 0, 11, 0xA000000000000002});
    assert_job(l, (ledger_job_row){7, 1, 7, LEDGER_JOB_DROPPED, 2, LEDGER_CAUSE_FAILED, 0, 0});
    assert_job(l, (ledger_job_row){7, 2, 6, LEDGER_JOB_LEASED, 1, LEDGER_CAUSE_EXPIRED, 14, 5});
    assert_job(l, (ledger_job_row){7, 3, 7, LEDGER_JOB_WAITING, 0, 0, 0, 0});
    buffer bytes = {0};
    ledger_db_get(db, 7, 3, JOB_PAYLOAD, &bytes);
    ledger_db_get(db, 7, 1, JOB_FAILURE_TEXT, &bytes);
    assert_text((spw_bytes){bytes.data, bytes.size}, "waitingno good on a");
    buffer_clear(&bytes);
    ledger_db_get(db, 7, 0, JOB_RESULT, &bytes);
    /* The actor's name, one version (number 3) with its digest, and the payload. */
    assert_text((spw_bytes){bytes.data, bytes.size}, "\1a\1\1\4"
                                                     "0123456789abcdef\6answer");
    buffer_free(&bytes);
    ledger_db_close(db);
    ledger_close(l);
}

static void a_newer_ledger_is_refused(void **state) {
    rig *r = *state;
    path ledger_path = inside(r, LEDGER_FILE);
    copy_file(GOLDEN_FOLDER "/ledger-1/" LEDGER_FILE, ledger_path.text);
    run_sql(ledger_path.text, "PRAGMA user_version = 2");
    assert_fails(hub_open(&r->hub_options, &r->hub, &test_error), SPW_FORMAT,
                 "needs a newer Sparrow");
    assert_false(path_exists(inside(r, LEDGER_FILE SET_ASIDE_ENDING).text));
}

static void a_ledger_with_impossible_rows_is_set_aside(void **state) {
    rig *r = *state;
    path ledger_path = inside(r, LEDGER_FILE);
    const char *const harms[] = {"DELETE FROM jobs WHERE job = 1", "UPDATE jobs SET state = 9"};
    for (size_t i = 0; i < COUNT_OF(harms); i++) {
        copy_file(GOLDEN_FOLDER "/ledger-1/" LEDGER_FILE, ledger_path.text);
        run_sql(ledger_path.text, harms[i]);
        rig_start_hub(r);
        const char *said = json_string_value(json_object_get(rig_status(r), "last_damage"));
        assert_true(said && strstr(said, "is damaged"));
        assert_true(path_exists(inside(r, LEDGER_FILE SET_ASIDE_ENDING).text));
        rig_stop_hub(r);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_killed_hub_loses_no_acknowledged_result),
        RIG_TEST(running_jobs_outlive_a_killed_hub),
        RIG_TEST(a_hub_that_stood_still_expires_no_lease),
        RIG_TEST(a_rollback_locks_out_the_old_trainer_and_its_results),
        RIG_TEST(a_trainer_replaced_while_away_stays_out),
        RIG_TEST(a_hub_with_an_older_ledger_runs_only_what_is_missing),
        RIG_TEST(the_example_actor_hands_its_job_back_on_sigterm),
        RIG_TEST(the_golden_ledger_is_read),
        RIG_TEST(a_newer_ledger_is_refused),
        RIG_TEST(a_ledger_with_impossible_rows_is_set_aside),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
