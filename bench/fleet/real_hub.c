/* bench_hub SPARROW FOLDER: a real hub process, with its run under FOLDER, a real trainer, and a
 * crowd of actors to which versions are being published. */
#include "crowd.h"

#include "base/file.h"
#include "base/thread.h"
#include "sim/random.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define ACTORS 1000
#define BATCH_JOBS 4000
#define OPEN_BATCHES 4
#define ELEMENTS (16 * MIB)
#define VERSION_EVERY_MS 4000
#define WARM_UP_MS 4000
#define MEASURED_MS 20000
#define PATIENCE_MS 60000
#define TARGET_RATE 2000

typedef struct {
    char folder[PATH_MAX];
    pid_t hub;
    spw_publisher *trainer;
    crowd *crowd;
    rng random;
    uint16_t *weights;
    spw_version newest;
    int64_t publish_at;
    uint64_t submitted, consumed; /* batches */
} bench;

typedef struct {
    char text[PATH_MAX + 16];
} url_name;

static url_name url_of(const bench *b, const char *role) {
    url_name name;
    snprintf(name.text, sizeof name.text, "@%s/%.8s.url", b->folder, role);
    return name;
}

static spw_status start_hub(bench *b, const char *command, spw_error *err) {
    char log[PATH_MAX];
    TRY(path_join(log, b->folder, "hub.log", err));
    b->hub = fork();
    if (b->hub < 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot start the hub");
    if (b->hub == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        int log_fd = open(log, O_WRONLY | O_CREAT, 0600);
        if (log_fd >= 0 && dup2(log_fd, STDERR_FILENO) >= 0)
            execl(command, command, "hub", "--dir", b->folder, "--listen", "127.0.0.1:0", NULL);
        _exit(1);
    }
    for (int64_t deadline = clock_ms() + PATIENCE_MS; clock_ms() < deadline; usleep(10000))
        if (path_exists(url_of(b, "actor").text + 1) && path_exists(url_of(b, "trainer").text + 1))
            return SPW_OK;
    return FAIL(err, SPW_TIMEOUT, "%s did not start a hub", command);
}

/* 1% of the elements move to a neighbouring value. */
static spw_status publish(bench *b, spw_error *err) {
    for (size_t i = 0; i < ELEMENTS / 100; i++)
        b->weights[random_between(&b->random, 0, ELEMENTS - 1)] ^= 1;
    const spw_tensor tensor = {"w", "BF16", (const uint64_t[]){ELEMENTS}, 1};
    b->publish_at = clock_ms() + VERSION_EVERY_MS;
    TRY(spw_publisher_begin(b->trainer, &tensor, 1, NULL, err));
    TRY(spw_publisher_put(b->trainer, "w", 0, b->weights, ELEMENTS * sizeof *b->weights, err));
    TRY(spw_publisher_end(b->trainer, err));
    return spw_publisher_wait(b->trainer, PATIENCE_MS, &b->newest, err);
}

static spw_status submit(bench *b, spw_error *err) {
    static const uint8_t prompt[KIB];
    static spw_bytes jobs[BATCH_JOBS];
    for (size_t i = 0; i < BATCH_JOBS; i++)
        jobs[i] = (spw_bytes){prompt, sizeof prompt};
    int64_t min_version = b->newest.number ? b->newest.number - 1 : 0;
    return spw_publisher_submit(b->trainer, b->submitted++, min_version, jobs, BATCH_JOBS, err);
}

static spw_status consume(bench *b, spw_error *err) {
    const spw_result *results;
    size_t count;
    spw_status status = spw_publisher_collect(b->trainer, b->consumed, 50, &results, &count, err);
    if (status != SPW_OK)
        return status == SPW_TIMEOUT ? SPW_OK : status;
    for (size_t i = 0; i < count; i++)
        if (results[i].payload.size != CROWD_RESULT_BYTES)
            return FAIL(err, SPW_REFUSED, "a job has no result: %s", results[i].dropped);
    spw_publisher_release(b->trainer, b->consumed++);
    return SPW_OK;
}

static spw_status train_for(bench *b, int64_t ms, spw_error *err) {
    for (int64_t end = clock_ms() + ms; clock_ms() < end;) {
        while (b->submitted < b->consumed + OPEN_BATCHES)
            TRY(submit(b, err));
        if (clock_ms() >= b->publish_at)
            TRY(publish(b, err));
        TRY(consume(b, err));
    }
    return SPW_OK;
}

/* Forgets what has been counted, and tells how many actors are connected. */
static size_t reset_tally(bench *b) {
    crowd_tally tally = crowd_take_tally(b->crowd);
    buffer_free(&tally.lease_waits);
    buffer_free(&tally.acknowledgement_waits);
    return tally.connected;
}

static int compare_waits(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static void print_waits(const char *what, buffer *waits) {
    size_t count = waits->size / sizeof(uint32_t);
    if (count) {
        qsort(waits->data, count, sizeof(uint32_t), compare_waits);
        const uint32_t *sorted = (const uint32_t *)waits->data;
        printf("| %s | median %u ms, p99 %u ms |\n", what, sorted[count / 2],
               sorted[count * 99 / 100]);
    }
    buffer_free(waits);
}

static long hub_status_field(const bench *b, const char *name) {
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/status", b->hub);
    FILE *status = fopen(line, "r");
    long value = -1;
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, name, strlen(name)) == 0)
            value = strtol(line + strlen(name), NULL, 10);
    if (status)
        fclose(status);
    return value;
}

static double hub_cpu_seconds(const bench *b) {
    clockid_t clock;
    struct timespec used = {0};
    if (clock_getcpuclockid(b->hub, &clock) == 0)
        clock_gettime(clock, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static spw_status measure(bench *b, spw_error *err) {
    reset_tally(b);
    int64_t began = clock_ms(), first_version = b->newest.number;
    double cpu_before = hub_cpu_seconds(b);
    TRY(train_for(b, MEASURED_MS, err));
    crowd_tally t = crowd_take_tally(b->crowd);
    double seconds = (double)(clock_ms() - began) / 1000, rate = (double)t.acknowledged / seconds;
    printf("\nMeasured: a real hub on loopback, for %.0f s.\n\n| | |\n|---|---|\n", seconds);
    printf("| Actors connected | %zu, with %d slots each |\n", t.connected, CROWD_CAPACITY);
    printf("| Durable results a second | %.0f, of %d KiB each (target %d: %s) |\n", rate,
           (int)(CROWD_RESULT_BYTES / KIB), TARGET_RATE, rate >= TARGET_RATE ? "met" : "missed");
    print_waits("Wait for a lease", &t.lease_waits);
    print_waits("Wait for an acknowledgement", &t.acknowledgement_waits);
    printf("| Versions | %ld published; %lu downloads, %.0f MB in all |\n",
           b->newest.number - first_version, t.versions_fetched, (double)t.bytes_fetched / 1e6);
    printf("| Refusals, revocations, disconnections | %lu, %lu, %lu |\n", t.refused, t.revoked,
           t.disconnections);
    printf("| The hub | %ld threads, %ld MiB at most (the model is %d MiB), %.0f%% of a core |\n",
           hub_status_field(b, "Threads:"), hub_status_field(b, "VmHWM:") / 1024,
           (int)(ELEMENTS * sizeof *b->weights / MIB),
           100 * (hub_cpu_seconds(b) - cpu_before) / seconds);
    return SPW_OK;
}

static spw_status run(bench *b, const char *command, spw_error *err) {
    TRY(start_hub(b, command, err));
    if (!(b->weights = malloc(ELEMENTS * sizeof *b->weights)))
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < ELEMENTS; i++)
        b->weights[i] = (uint16_t)random_between(&b->random, 0x3B00, 0x3CFF);
    const url_name trainer_url = url_of(b, "trainer");
    spw_client_options options = {.size = sizeof options, .hub = trainer_url.text, .in_flight = 1};
    TRY(spw_publisher_open(&options, &b->trainer, err));
    TRY(spw_publisher_wait(b->trainer, PATIENCE_MS, NULL, err));
    TRY(publish(b, err));
    TRY(crowd_open(url_of(b, "actor").text, ACTORS, &b->newest, &b->crowd, err));
    for (int64_t deadline = clock_ms() + PATIENCE_MS; reset_tally(b) < ACTORS; usleep(100000))
        if (clock_ms() > deadline)
            return FAIL(err, SPW_TIMEOUT, "the actors did not all connect");
    TRY(train_for(b, WARM_UP_MS, err));
    return measure(b, err);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s SPARROW FOLDER\n", argv[0]);
        return 2;
    }
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    bench b = {.newest.size = sizeof b.newest};
    spw_error err;
    if (path_join(b.folder, argv[2], "hub-XXXXXX", &err) != SPW_OK || !mkdtemp(b.folder)) {
        fprintf(stderr, "cannot make a folder in %s\n", argv[2]);
        return 1;
    }
    spw_status status = run(&b, argv[1], &err);
    if (status != SPW_OK)
        fprintf(stderr, "%s\n", err.message);
    if (b.hub > 0 && kill(b.hub, SIGKILL) == 0)
        waitpid(b.hub, NULL, 0);
    crowd_close(b.crowd);
    spw_publisher_close(b.trainer);
    free(b.weights);
    path_remove(b.folder);
    return status != SPW_OK;
}
