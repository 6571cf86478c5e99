/* A whole actor on the public API:  actor HUB [NAME]
 *
 * Its engine is a toy. It "loads" weights by adding up their bytes, and answers a prompt with that
 * sum and the prompt in capitals, at one character every 10 ms. SIGTERM, which is how a spot host
 * gives notice, hands the running job back at once. */
#include <sparrow.h>

#include <ctype.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>

#define MAX_PROMPT 4096
#define POLL_MS 100
#define LEAVE_MS 5000

static volatile sig_atomic_t stopping;

static void on_signal(int number) {
    (void)number;
    stopping = 1;
}

static void print_line(void *user, const char *line) {
    (void)user;
    fprintf(stderr, "%s\n", line);
}

static uint64_t load(const spw_update *update) {
    uint64_t sum = 0;
    for (size_t t = 0; t < update->tensor_count; t++)
        for (size_t i = 0; i < update->tensors[t].bytes; i++)
            sum += ((const uint8_t *)update->tensors[t].whole)[i];
    return sum;
}

static void run_job(spw_follower *follower, const spw_job *job, uint64_t weights) {
    const unsigned char *prompt = job->payload.data;
    if (job->payload.size > MAX_PROMPT) {
        spw_follower_fail_job(follower, job, "the prompt is too long");
        return;
    }
    char answer[32 + MAX_PROMPT];
    size_t size = (size_t)sprintf(answer, "%" PRIu64 " ", weights);
    spw_error err;
    for (size_t i = 0; i < job->payload.size; i++) {
        /* Failing the job would cost it an attempt. Leaving hands it back for free. */
        if (stopping)
            return;
        if (spw_follower_progress(follower, job, i, &err) != SPW_OK) {
            spw_follower_fail_job(follower, job, err.message);
            return;
        }
        nanosleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
        answer[size++] = (char)toupper(prompt[i]);
    }
    if (spw_follower_finish_job(follower, job, (spw_bytes){answer, size}, job->payload.size,
                                &err) != SPW_OK)
        print_line(NULL, err.message);
}

static spw_status serve(spw_follower *follower, spw_error *err) {
    uint64_t weights = 0;
    while (!stopping) {
        const spw_update *update;
        const spw_job *job;
        spw_status status = spw_follower_begin_update(follower, 0, &update, err);
        if (status == SPW_OK) {
            weights = load(update);
            spw_follower_end_update(follower, 1);
        } else if (status == SPW_TIMEOUT) {
            status = spw_follower_take_job(follower, POLL_MS, &job, err);
            if (status == SPW_OK)
                run_job(follower, job, weights);
        }
        if (status != SPW_OK && status != SPW_TIMEOUT)
            return status;
    }
    return spw_follower_leave(follower, LEAVE_MS, err);
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: %s URL|@FILE [NAME]\n", argv[0]);
        return 2;
    }
    signal(SIGTERM, on_signal);
    signal(SIGINT, on_signal);
    spw_client_options options = {.size = sizeof options,
                                  .hub = argv[1],
                                  .name = argv[2],
                                  .log = print_line,
                                  .whole_tensors = 1,
                                  .capacity = 1};
    spw_follower *follower = NULL;
    spw_error err;
    spw_status status = spw_follower_open(&options, &follower, &err);
    if (status == SPW_OK)
        status = serve(follower, &err);
    if (status != SPW_OK)
        print_line(NULL, err.message);
    spw_follower_close(follower);
    return status == SPW_OK ? 0 : 1;
}
