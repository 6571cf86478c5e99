/* Both ends of links.py:  sized_jobs trainer HUB SEED STEPS  or  sized_jobs actor HUB NAME
 *
 * A job begins with a header that says how long it takes and how large its result is. Both print a
 * line of JSON for each job, and check nothing. */
#include <sparrow.h>

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <threads.h>

#define JOBS 48
#define CAPACITY 2
#define MOST_JOB_BYTES 2000000
#define MOST_RESULT_BYTES 8000000
#define WEIGHT_BYTES 100000
#define FOR_EVER UINT32_MAX

typedef struct {
    uint32_t id, duration_ms, result_bytes;
} header;

static spw_error err;
static uint8_t filler[MOST_RESULT_BYTES];

static void require(spw_status status, const spw_error *why) {
    if (status == SPW_OK)
        return;
    fprintf(stderr, "%s\n", why->message);
    exit(1);
}

static void print_line(void *user, const char *line) {
    (void)user;
    fprintf(stderr, "%s\n", line);
}

/* One in eight has the largest size, and the rest up to a twentieth of it. */
static uint32_t draw_size(unsigned short seed[3], uint32_t most) {
    const bool is_large = nrand48(seed) % 8 == 0;
    return is_large ? most : (uint32_t)sizeof(header) + (uint32_t)nrand48(seed) % (most / 20);
}

static int64_t publish(spw_publisher *p, uint32_t step) {
    const spw_tensor tensor = {"w", "U8", (const uint64_t[]){WEIGHT_BYTES}, 1};
    spw_version version = {.size = sizeof version};
    memset(filler, (int)step, WEIGHT_BYTES);
    require(spw_publisher_wait(p, FOR_EVER, NULL, &err), &err);
    require(spw_publisher_begin(p, &tensor, 1, NULL, &err), &err);
    require(spw_publisher_put(p, "w", 0, filler, WEIGHT_BYTES, &err), &err);
    require(spw_publisher_end(p, &err), &err);
    require(spw_publisher_wait(p, FOR_EVER, &version, &err), &err);
    return version.number;
}

static void submit(spw_publisher *p, uint32_t step, int64_t version, unsigned short seed[3]) {
    for (uint32_t i = 0; i < JOBS; i++) {
        header h = {.id = step * JOBS + i, .duration_ms = 200 + (uint32_t)nrand48(seed) % 3000};
        h.result_bytes = draw_size(seed, MOST_RESULT_BYTES);
        memcpy(filler, &h, sizeof h);
        const spw_bytes job = {filler, draw_size(seed, MOST_JOB_BYTES)};
        require(spw_publisher_submit(p, step, version, &job, 1, &err), &err);
    }
}

static void consume(spw_publisher *p, uint32_t step) {
    const spw_result *results;
    size_t count;
    require(spw_publisher_collect(p, step, FOR_EVER, &results, &count, &err), &err);
    for (const spw_result *r = results; r < results + count; r++) {
        header h = {.id = UINT32_MAX};
        if (r->dropped)
            print_line(NULL, r->dropped);
        else
            memcpy(&h, r->payload.data, sizeof h);
        printf("{\"id\": %" PRIu32 ", \"bytes\": %zu, \"asked\": %" PRIu32 "}\n", h.id,
               r->payload.size, h.result_bytes);
    }
    spw_publisher_release(p, step);
}

static void train(const spw_client_options *options, unsigned short seed[3], uint32_t steps) {
    spw_publisher *p;
    require(spw_publisher_open(options, &p, &err), &err);
    int64_t version = publish(p, 0);
    printf("{\"jobs\": %" PRIu32 "}\n", steps * JOBS);
    getchar(); /* until the actors are ready */
    submit(p, 0, version, seed);
    for (uint32_t step = 0; step < steps; step++) {
        if (step + 1 < steps)
            submit(p, step + 1, version, seed);
        consume(p, step);
        version = publish(p, step + 1);
    }
    spw_publisher_close(p);
}

static int run_jobs(void *follower) {
    spw_error own;
    uint8_t *result = calloc(1, MOST_RESULT_BYTES);
    while (result) {
        const spw_job *job;
        const spw_status status = spw_follower_take_job(follower, 100, &job, &own);
        if (status == SPW_TIMEOUT) {
            thrd_sleep(&(struct timespec){.tv_nsec = 10000000}, NULL);
            continue;
        }
        require(status, &own);
        header h;
        memcpy(&h, job->payload.data, sizeof h);
        printf("{\"id\": %" PRIu32 "}\n", h.id);
        thrd_sleep(&(struct timespec){h.duration_ms / 1000, h.duration_ms % 1000 * 1000000L}, NULL);
        memcpy(result, &h, sizeof h);
        const spw_bytes sent = {result, h.result_bytes};
        require(spw_follower_finish_job(follower, job, sent, h.duration_ms, &own), &own);
    }
    exit(1);
}

static void act(const spw_client_options *options) {
    spw_follower *f;
    require(spw_follower_open(options, &f, &err), &err);
    for (size_t i = 0; i < CAPACITY; i++)
        if (thrd_create(&(thrd_t){0}, run_jobs, f) != thrd_success)
            exit(1);
    for (const spw_update *update;; spw_follower_end_update(f, 1))
        require(spw_follower_begin_update(f, FOR_EVER, &update, &err), &err);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    spw_client_options options = {.size = sizeof options, .log = print_line};
    if (argc == 5 && strcmp(argv[1], "trainer") == 0) {
        options.hub = argv[2];
        unsigned short seed[3] = {1, (unsigned short)strtoul(argv[3], NULL, 10), 1};
        train(&options, seed, (uint32_t)strtoul(argv[4], NULL, 10));
    } else if (argc == 4 && strcmp(argv[1], "actor") == 0) {
        options.hub = argv[2];
        options.name = argv[3];
        options.capacity = CAPACITY;
        act(&options);
    } else {
        return 2;
    }
    return 0;
}
