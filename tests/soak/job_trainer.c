/* The trainer of jobs.py:  job_trainer HUB NAME FIRST_STEP LAG
 *
 * It trains until it is killed or locked out, and checks nothing: it prints what it published and
 * what it was given. The weights before step s are bytes of s % 251. */
#include <sparrow.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JOBS 12
#define WEIGHT_BYTES 100000
#define TOO_LONG 5000
#define FOR_EVER UINT32_MAX

static spw_publisher *publisher;
static spw_error err;

static void require(spw_status status) {
    if (status == SPW_OK)
        return;
    fprintf(stderr, "%s\n", err.message);
    exit(1);
}

static void print_version(int64_t number, const spw_digest *digest) {
    printf("%" PRId64 "\t", number);
    for (size_t i = 0; i < sizeof digest->bytes; i++)
        printf("%02x", digest->bytes[i]);
}

static int64_t publish(uint64_t step) {
    static uint8_t weights[WEIGHT_BYTES];
    memset(weights, (int)(step % 251), sizeof weights);
    const spw_tensor tensor = {"w", "U8", (const uint64_t[]){WEIGHT_BYTES}, 1};
    spw_version version = {.size = sizeof version};
    spw_status status;
    do {
        require(spw_publisher_wait(publisher, FOR_EVER, NULL, &err));
        require(spw_publisher_begin(publisher, &tensor, 1, NULL, &err));
        status = spw_publisher_put(publisher, "w", 0, weights, sizeof weights, &err);
        if (status == SPW_OK)
            status = spw_publisher_end(publisher, &err);
        if (status == SPW_OK)
            status = spw_publisher_wait(publisher, FOR_EVER, &version, &err);
    } while (status == SPW_REFUSED);
    require(status);
    printf("version\t%" PRIu64 "\t", step);
    print_version(version.number, &version.digest);
    printf("\n");
    return version.number;
}

/* The example actor takes 10 ms a character, and fails one prompt in every fifth batch. */
static void submit(const char *name, uint64_t step, int64_t min_version) {
    for (uint64_t i = 0; i < JOBS; i++) {
        char prompt[TOO_LONG];
        memset(prompt, '.', sizeof prompt);
        size_t size = (size_t)snprintf(prompt, 100, "%.32s/%" PRIu64 "/%" PRIu64, name, step, i);
        prompt[size] = '.';
        size = step % 5 == 4 && i == step % JOBS ? TOO_LONG : size + (step * 7 + i * 13) % 20;
        require(spw_publisher_submit(publisher, step, min_version, &(spw_bytes){prompt, size}, 1,
                                     &err));
    }
}

static void consume(uint64_t step) {
    const spw_result *results;
    size_t count;
    require(spw_publisher_collect(publisher, step, FOR_EVER, &results, &count, &err));
    for (const spw_result *r = results; r < results + count; r++) {
        if (r->dropped) {
            printf("dropped\t%" PRIu64 "\t%s\n", step, r->dropped);
            continue;
        }
        printf("result\t%" PRIu64 "\t%.*s", step, (int)r->payload.size,
               (const char *)r->payload.data);
        for (size_t i = 0; i < r->version_count; i++) {
            printf("\t");
            print_version(r->versions[i].number, &r->versions[i].digest);
        }
        printf("\n");
    }
    printf("trained\t%" PRIu64 "\n", step);
    spw_publisher_release(publisher, step);
}

int main(int argc, char **argv) {
    if (argc != 5)
        return 2;
    const char *name = argv[2];
    uint64_t step = strtoull(argv[3], NULL, 10), lag = strtoull(argv[4], NULL, 10);
    setvbuf(stdout, NULL, _IOLBF, 0);
    spw_client_options options = {.size = sizeof options,
                                  .hub = argv[1],
                                  .name = name,
                                  .timeout_ms = FOR_EVER,
                                  .lease_ms = 2000};
    require(spw_publisher_open(&options, &publisher, &err));
    for (uint64_t unsubmitted = step;; step++) {
        int64_t version = publish(step);
        for (; unsubmitted <= step + lag; unsubmitted++)
            submit(name, unsubmitted, version);
        consume(step);
    }
}
