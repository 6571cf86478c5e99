/* A real actor whose every job takes the same time and gives the same result. It runs until it is
 * killed. */
#include "base/file.h"
#include "base/thread.h"

#include <err.h>
#include <stdlib.h>

#define CAPACITY 1024
#define IDLE_WAIT_MS 100
#define MOST_RESULT_BYTES MIB

static spw_error why;

static bool has_come(spw_status status) {
    if (status != SPW_OK && status != SPW_TIMEOUT)
        errx(1, "%s", why.message);
    return status == SPW_OK;
}

int main(int argc, char **argv) {
    if (argc != 5)
        errx(2, "usage: bench_sleeper HUB NAME RESULT_FILE MILLISECONDS");
    const spw_client_options options = {.size = sizeof options,
                                        .hub = argv[1],
                                        .name = argv[2],
                                        .threads = 1,
                                        .capacity = CAPACITY};
    const int64_t job_ms = strtoll(argv[4], NULL, 10);
    buffer result = {0};
    spw_follower *f = NULL;
    has_come(file_load(argv[3], MOST_RESULT_BYTES, &result, &why));
    has_come(spw_follower_open(&options, &f, &why));
    static struct {
        const spw_job *job;
        int64_t ends_at;
    } running[CAPACITY];
    for (size_t first = 0, next = 0;;) {
        const spw_update *update;
        if (first == next && has_come(spw_follower_begin_update(f, 0, &update, &why)))
            spw_follower_end_update(f, true);
        for (; first < next && running[first % CAPACITY].ends_at <= clock_ms(); first++)
            has_come(spw_follower_finish_job(f, running[first % CAPACITY].job,
                                             (spw_bytes){result.data, result.size}, 1, &why));
        const int64_t ms =
            first < next ? running[first % CAPACITY].ends_at - clock_ms() : IDLE_WAIT_MS;
        const spw_job *job;
        if (has_come(spw_follower_take_job(f, ms > 0 ? (uint32_t)ms : 0, &job, &why))) {
            running[next % CAPACITY].job = job;
            running[next++ % CAPACITY].ends_at = clock_ms() + job_ms;
        }
    }
}
