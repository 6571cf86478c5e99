/* A real follower that runs jobs under leases, and waits where an engine would work. It reports
 * each version's arrival, each pause and each job, until it is killed. */
#include "codec/patch.h"
#include "engine.h"
#include "scale.h"

#include <err.h>
#include <math.h>
#include <stdlib.h>

#define IDLE_WAIT_MS 1000
/* While jobs run, the wait for another does not end when a version is staged. */
#define IN_FLIGHT_WAIT_MS 20

__typeof__(patch_add_step) __real_patch_add_step, __wrap_patch_add_step;

/* The follower calls this once a version is decoded and committed. It is made to last as long as it
 * would for the full-size model. */
void __wrap_patch_add_step(patch *p, replica *r) {
    double began = scaled_now();
    printf("{\"event\":\"arrival\",\"digest\":\"%s\",\"at\":%.4f}\n",
           digest_hex(&r->stats.digest).text, began);
    __real_patch_add_step(p, r);
    scaled_wait_until(began + setting("stage_seconds"));
}

static void activate_if_staged(spw_follower *f, engine *e) {
    const spw_update *update;
    spw_error err;
    spw_status status = spw_follower_begin_update(f, 0, &update, &err);
    if (status == SPW_TIMEOUT)
        return;
    driver_check(status, &err);
    double began = scaled_now();
    int64_t version = update->version->number;
    /* A full-size model takes longer to get from a relay than this small one has. */
    static bool has_joined;
    scaled_wait_until(began + setting("pause_seconds") +
                      (has_joined ? 0 : setting("join_seconds")));
    has_joined = true;
    engine_pause(e, began, scaled_now());
    spw_follower_end_update(f, true);
    printf("{\"event\":\"pause\",\"version\":%" PRId64 ",\"began\":%.4f,\"at\":%.4f}\n", version,
           began, scaled_now());
}

static void send_result(spw_follower *f, const task *t) {
    printf("{\"event\":\"job\",\"batch\":%" PRIu64 ",\"tokens\":%" PRIu64
           ",\"began\":%.4f,\"at\":%.4f}\n",
           t->job->batch, t->tokens, t->began_at, scaled_now());
    size_t size = (size_t)((double)t->tokens * setting("bytes_per_token"));
    void *result = calloc(size + 1, 1);
    if (!result)
        errx(1, "out of memory");
    spw_error err;
    driver_check(spw_follower_finish_job(f, t->job, (spw_bytes){result, size}, t->tokens, &err),
                 &err);
    free(result);
}

static void await_job_or_ending(spw_follower *f, engine *e) {
    double left_ms = 1000 * (engine_next_end(e) - scaled_now()) / setting("speedup");
    const double most_ms = setting("in_flight") != 0 ? IN_FLIGHT_WAIT_MS : IDLE_WAIT_MS;
    const spw_job *job;
    spw_error err;
    spw_status status =
        spw_follower_take_job(f, (uint32_t)fmax(0, fmin(ceil(left_ms), most_ms)), &job, &err);
    if (status == SPW_TIMEOUT)
        return;
    driver_check(status, &err);
    engine_start(e, job, scaled_now());
}

int main(int argc, char **argv) {
    spw_client_options options = driver_parse(argc, argv).options;
    options.threads = 1;
    options.streams = (uint32_t)setting("streams");
    options.capacity = (uint32_t)fmin(setting("capacity"), LEDGER_MAX_CAPACITY);
    static engine gpu;
    engine_open(&gpu);
    spw_follower *f;
    spw_error err;
    driver_check(spw_follower_open(&options, &f, &err), &err);
    for (;;) {
        for (task ended; engine_take_ended(&gpu, scaled_now(), &ended);)
            send_result(f, &ended);
        if (gpu.count == 0 || setting("in_flight") != 0)
            activate_if_staged(f, &gpu);
        await_job_or_ending(f, &gpu);
    }
}
