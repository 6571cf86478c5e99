#include "job_rig.h"

#include "client/query.h"

#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int rig_setup(void **state) {
    rig *r = *state = calloc(1, sizeof *r);
    if (!r || !mkdtemp(strcpy(r->folder, "/tmp/sparrow-jobs-XXXXXX")))
        return -1;
    snprintf(r->trainer_url, sizeof r->trainer_url, "@%s/trainer.url", r->folder);
    snprintf(r->actor_url, sizeof r->actor_url, "@%s/actor.url", r->folder);
    r->hub_options = (hub_options){.folder = r->folder, .listen = "127.0.0.1:0", .threads = 1};
    return 0;
}

int rig_teardown(void **state) {
    rig *r = *state;
    for (size_t i = 0; i < RIG_SLOTS; i++) {
        spw_publisher_close(r->trainers[i]);
        spw_follower_close(r->actors[i]);
        if (r->children[i])
            rig_end_child(r, r->children[i], SIGKILL);
    }
    rig_stop_hub(r);
    json_decref(r->status);
    path_remove(r->folder);
    free(r);
    return 0;
}

void rig_start_hub(rig *r) {
    assert_ok(hub_open(&r->hub_options, &r->hub, &test_error));
}

void rig_stop_hub(rig *r) {
    hub_close(r->hub);
    r->hub = NULL;
}

#define FIND_SLOT(slots, value, at)                                                                \
    for ((at) = 0; (at) < RIG_SLOTS - 1 && (slots)[at] != (value); (at)++) {                       \
    }                                                                                              \
    assert_true((slots)[at] == (value))

pid_t rig_spawn(rig *r, const char *const *line) {
    size_t at;
    FIND_SLOT(r->children, 0, at);
    assert_int_equal(
        posix_spawn(&r->children[at], line[0], NULL, NULL, (char *const *)line, environ), 0);
    return r->children[at];
}

int rig_end_child(rig *r, pid_t child, int signal_number) {
    size_t at;
    FIND_SLOT(r->children, child, at);
    int status = 0;
    kill(child, signal_number);
    assert_int_equal(waitpid(child, &status, 0), child);
    r->children[at] = 0;
    return status;
}

static spw_client_options filled_in(spw_client_options options, const char *url) {
    options.size = sizeof options;
    options.hub = options.hub ? options.hub : url;
    options.threads = options.streams = 1;
    options.timeout_ms = PATIENCE_MS;
    return options;
}

spw_publisher *rig_trainer(rig *r, spw_client_options options) {
    size_t at;
    FIND_SLOT(r->trainers, NULL, at);
    options = filled_in(options, r->trainer_url);
    assert_ok(spw_publisher_open(&options, &r->trainers[at], &test_error));
    assert_ok(spw_publisher_wait(r->trainers[at], PATIENCE_MS, NULL, &test_error));
    return r->trainers[at];
}

spw_follower *rig_actor(rig *r, const char *name, uint32_t capacity) {
    size_t at;
    FIND_SLOT(r->actors, NULL, at);
    spw_client_options options =
        filled_in((spw_client_options){.name = name, .capacity = capacity}, r->actor_url);
    assert_ok(spw_follower_open(&options, &r->actors[at], &test_error));
    return r->actors[at];
}

spw_publisher *rig_parts(rig *r) {
    spw_publisher *first =
        rig_trainer(r, (spw_client_options){.name = "part-0", .parts = 2, .session = 7});
    rig_trainer(r, (spw_client_options){.name = "part-1", .part = 1, .parts = 2, .session = 7});
    return first;
}

void rig_close_trainer(rig *r, spw_publisher *trainer) {
    size_t at;
    FIND_SLOT(r->trainers, trainer, at);
    spw_publisher_close(trainer);
    r->trainers[at] = NULL;
}

void rig_close_actor(rig *r, spw_follower *actor) {
    size_t at;
    FIND_SLOT(r->actors, actor, at);
    spw_follower_close(actor);
    r->actors[at] = NULL;
}

spw_version publish_fill(spw_publisher *trainer, uint8_t fill) {
    uint8_t weights[WEIGHT_BYTES];
    memset(weights, fill, sizeof weights);
    const spw_tensor tensor = {"w", "U8", (const uint64_t[]){WEIGHT_BYTES}, 1};
    spw_version version = {.size = sizeof version};
    assert_ok(spw_publisher_begin(trainer, &tensor, 1, NULL, &test_error));
    assert_ok(spw_publisher_put(trainer, "w", 0, weights, sizeof weights, &test_error));
    assert_ok(spw_publisher_end(trainer, &test_error));
    assert_ok(spw_publisher_wait(trainer, PATIENCE_MS, &version, &test_error));
    return version;
}

void activate(spw_follower *actor, int64_t version) {
    for (int64_t active = SPW_NO_VERSION; active < version;) {
        const spw_update *update;
        assert_ok(spw_follower_begin_update(actor, PATIENCE_MS, &update, &test_error));
        active = update->version->number;
        spw_follower_end_update(actor, 1);
    }
}

int64_t staged(spw_follower *actor) {
    spw_follower_state state = {.size = sizeof state};
    assert_ok(spw_follower_get_state(actor, &state, &test_error));
    return state.staged;
}

/* The actor asks for the second only after its loop has sent the rest, on the same connection. */
void hear_out(spw_publisher *trainer, spw_follower *actor) {
    for (uint8_t fill = 100; fill < 102; fill++) {
        int64_t version = publish_fill(trainer, fill).number;
        AWAIT(staged(actor) == version);
    }
}

void submit_texts(spw_publisher *trainer, uint64_t batch, int64_t min_version,
                  const char *const *texts) {
    spw_bytes jobs[16];
    size_t count = 0;
    for (; texts[count]; count++)
        jobs[count] = (spw_bytes){texts[count], strlen(texts[count])};
    assert_ok(spw_publisher_submit(trainer, batch, min_version, jobs, count, &test_error));
}

const spw_result *collect_all(spw_publisher *trainer, uint64_t batch, size_t count) {
    const spw_result *results;
    size_t got;
    assert_ok(spw_publisher_collect(trainer, batch, PATIENCE_MS, &results, &got, &test_error));
    assert_int_equal(got, count);
    return results;
}

static bool timeout_says(spw_publisher *trainer, uint64_t batch, const char *words) {
    const spw_result *results;
    size_t count;
    assert_fails(spw_publisher_collect(trainer, batch, 0, &results, &count, &test_error),
                 SPW_TIMEOUT, "");
    return strstr(test_error.message, words);
}

void await_collect_message(spw_publisher *trainer, uint64_t batch, const char *words, bool has) {
    AWAIT(timeout_says(trainer, batch, words) == has);
}

const spw_job *take(spw_follower *actor) {
    const spw_job *job;
    assert_ok(spw_follower_take_job(actor, PATIENCE_MS, &job, &test_error));
    return job;
}

void echo(spw_follower *actor, const spw_job *job) {
    assert_ok(spw_follower_finish_job(actor, job, job->payload, job->payload.size, &test_error));
}

void await_revocation(spw_follower *actor, const spw_job *job) {
    AWAIT(spw_follower_progress(actor, job, 1, NULL) == SPW_REFUSED);
}

void assert_text(spw_bytes bytes, const char *text) {
    assert_int_equal(bytes.size, strlen(text));
    assert_memory_equal(bytes.data, text, bytes.size);
}

void assert_version(const spw_version_id *used, const spw_version *version) {
    assert_int_equal(used->number, version->number);
    assert_memory_equal(&used->digest, &version->digest, sizeof used->digest);
}

const json_t *rig_status(rig *r) {
    buffer answer = {0};
    assert_ok(query_status(r->trainer_url, PATIENCE_MS, &answer, &test_error));
    json_decref(r->status);
    r->status = json_loadb((const char *)answer.data, answer.size, 0, NULL);
    buffer_free(&answer);
    assert_non_null(r->status);
    return r->status;
}

int64_t jobs_in(rig *r, uint64_t batch, const char *state) {
    const json_t *batches = json_object_get(rig_status(r), "batches");
    assert_true(json_is_array(batches));
    for (size_t i = 0; i < json_array_size(batches); i++) {
        const json_t *b = json_array_get(batches, i);
        if ((uint64_t)json_integer_value(json_object_get(b, "number")) == batch)
            return json_integer_value(json_object_get(b, state));
    }
    return -1;
}

void pause_briefly(void) {
    usleep(10000);
}
