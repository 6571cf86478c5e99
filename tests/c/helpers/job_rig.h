/* A real hub in a temporary folder, with trainers and actors on the public API. Any failure fails
 * the test, and the teardown closes whatever is open. */
#pragma once

#include "base/file.h"
#include "base/thread.h"
#include "hub/hub.h"
#include "testing.h"

#include <jansson.h>
#include <sys/types.h>

/* Only a failing test waits this long. */
#define PATIENCE_MS 60000
#define WEIGHT_BYTES 64
#define RIG_SLOTS 8

typedef struct {
    char folder[64];
    char trainer_url[128], actor_url[128]; /* as @FILE */
    hub_options hub_options;
    hub *hub;
    spw_publisher *trainers[RIG_SLOTS];
    spw_follower *actors[RIG_SLOTS];
    pid_t children[RIG_SLOTS];
    json_t *status;
} rig;

int rig_setup(void **state);
int rig_teardown(void **state);
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_setup, rig_teardown)

/* In this process. Each start takes a new port, which clients find in the URL files. */
void rig_start_hub(rig *r);
void rig_stop_hub(rig *r);

pid_t rig_spawn(rig *r, const char *const *line);
/* Returns the wait status. */
int rig_end_child(rig *r, pid_t child, int signal_number);

/* Zero fields of `options` mean the rig's hub and small defaults. */
spw_publisher *rig_trainer(rig *r, spw_client_options options);
spw_follower *rig_actor(rig *r, const char *name, uint32_t capacity);
/* A trainer in two parts, which take the first free slots. Returns part 0. */
spw_publisher *rig_parts(rig *r);
/* As a crash would: they do not leave first. */
void rig_close_trainer(rig *r, spw_publisher *trainer);
void rig_close_actor(rig *r, spw_follower *actor);

/* Every byte of the weights is `fill`. */
spw_version publish_fill(spw_publisher *trainer, uint8_t fill);
/* Applies updates until the engine has that version. */
void activate(spw_follower *actor, int64_t version);
int64_t staged(spw_follower *actor);
/* Returns once the hub has heard all that the actor has said so far. It costs two versions. */
void hear_out(spw_publisher *trainer, spw_follower *actor);

#define SUBMIT(trainer, batch, min_version, ...)                                                   \
    submit_texts(trainer, batch, min_version, (const char *const[]){__VA_ARGS__, NULL})
void submit_texts(spw_publisher *trainer, uint64_t batch, int64_t min_version,
                  const char *const *texts);
const spw_result *collect_all(spw_publisher *trainer, uint64_t batch, size_t count);
/* Waits until a timeout's message does, or does not, have these words. */
void await_collect_message(spw_publisher *trainer, uint64_t batch, const char *words, bool has);

const spw_job *take(spw_follower *actor);
/* Its result is its payload. */
void echo(spw_follower *actor, const spw_job *job);
void await_revocation(spw_follower *actor, const spw_job *job);

void assert_text(spw_bytes bytes, const char *text);
void assert_version(const spw_version_id *used, const spw_version *version);

/* Valid until the next of these calls. */
const json_t *rig_status(rig *r);
/* How many jobs of the batch are "waiting", "leased", "done" or "dropped"; -1 if it is not there.
 */
int64_t jobs_in(rig *r, uint64_t batch, const char *state);

void pause_briefly(void);
#define AWAIT(condition)                                                                           \
    for (int64_t deadline_ = clock_ms() + PATIENCE_MS; !(condition); pause_briefly())              \
        if (clock_ms() > deadline_)                                                                \
    fail_msg("gave up waiting for %s", #condition)
