/* A real publisher which waits where a trainer would work. It publishes version 0,
 * and starts on an order. It reports each version, and each batch as it takes it.
 *
 * Versions after the one in the file "base" alternate between those in "odd" and "even". */
#include "checkpoint/checkpoint.h"
#include "checkpoint/digest.h"
#include "scale.h"

#include <err.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define SLICE_BYTES MIB
#define SEGMENT_WEIGHT_BYTES (8 * MIB)
#define FOR_EVER UINT32_MAX

static spw_publisher *publisher;
static spw_error why;

static void require(spw_status status) {
    driver_check(status, &why);
}

#define MOST_TENSORS 3

/* A checkpoint that ends with its tensors, in the order of their names. */
typedef struct {
    spw_tensor tensors[MOST_TENSORS];
    size_t count;
    model described;
    slice data;
} version_file;

static version_file map_weights(const char *path) {
    version_file v = {0};
    require(checkpoint_open(&v.described, path, NULL, &why));
    const manifest *m = &v.described.manifest;
    if (m->tensor_count > MOST_TENSORS)
        errx(1, "%s has too many tensors", path);
    for (const tensor_info *t = m->tensors; t < m->tensors + m->tensor_count; t++)
        v.tensors[v.count++] = (spw_tensor){t->name, t->type->name, t->shape, t->rank};
    int fd = open(path, O_RDONLY);
    if (fd < 0)
        err(1, "cannot open %s", path);
    size_t length = (size_t)lseek(fd, 0, SEEK_END);
    const uint8_t *data = mmap(NULL, length, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (data == MAP_FAILED)
        errx(1, "cannot map the weights in %s", path);
    close(fd);
    v.data = (slice){data + length - m->tensor_bytes, m->tensor_bytes};
    return v;
}

/* The weights are handed over at an even pace, so sending overlaps the extraction. They run one
 * segment ahead: at full size the first leaves almost at once, and here it is an eighth of all. */
static void publish(const version_file *v, uint16_t step, double extraction_seconds) {
    double began = scaled_now();
    require(spw_publisher_begin(publisher, v->tensors, v->count, NULL, &why));
    /* No two versions may be equal, or a follower that is behind would have nothing to fetch. */
    uint16_t first = (uint16_t)(element_load(v->data.data, 0, sizeof first) ^ step);
    require(spw_publisher_put(publisher, v->tensors[0].name, 0, &first, sizeof first, &why));
    for (size_t i = 0, start = 0; i < v->count; i++) {
        const size_t size = v->described.manifest.tensors[i].bytes;
        for (size_t at = i ? 0 : sizeof first, end; at < size; at = end) {
            end = min_u64(size, at - at % SLICE_BYTES + SLICE_BYTES);
            double due = ((double)(start + end) - SEGMENT_WEIGHT_BYTES) / (double)v->data.size;
            scaled_wait_until(began + extraction_seconds * due);
            require(spw_publisher_put(publisher, v->tensors[i].name, at, v->data.data + start + at,
                                      end - at, &why));
        }
        start += size;
    }
    scaled_wait_until(began + extraction_seconds);
    require(spw_publisher_end(publisher, &why));
    printf("{\"event\":\"extraction\",\"version\":%u,\"began\":%.4f,\"at\":%.4f}\n", step, began,
           scaled_now());
}

static void await_commit(void) {
    spw_version v = {.size = sizeof v};
    require(spw_publisher_wait(publisher, PATIENCE_MS, &v, &why));
    printf("{\"event\":\"version\",\"version\":%" PRId64 ",\"digest\":\"%s\",\"bytes\":%" PRIu64
           "}\n",
           v.number, digest_hex(&v.digest).text, v.delta_bytes);
}

static int64_t least_version(uint64_t batch) {
    return (int64_t)fmax(0, (double)batch - setting("max_lag"));
}

static void submit(uint64_t batch) {
    size_t count = (size_t)setting("prompts");
    spw_bytes *jobs = calloc(count, sizeof *jobs);
    if (!jobs)
        errx(1, "out of memory");
    for (size_t i = 0; i < count; i++)
        jobs[i] = (spw_bytes){"prompt", sizeof "prompt"};
    require(spw_publisher_submit(publisher, batch, least_version(batch), jobs, count, &why));
    free(jobs);
}

/* Returns when it had the whole batch. */
static double collect(uint64_t batch) {
    const spw_result *results;
    size_t count;
    require(spw_publisher_collect(publisher, batch, FOR_EVER, &results, &count, &why));
    double at = scaled_now();
    for (const spw_result *r = results; r < results + count; r++)
        if (r->dropped || r->versions[0].number < least_version(batch))
            errx(1, "batch %" PRIu64 ": %s", batch, r->dropped ? r->dropped : "a result is stale");
    printf("{\"event\":\"batch\",\"batch\":%" PRIu64 ",\"at\":%.4f}\n", batch, at);
    return at;
}

static spw_encoding chosen_encoding(void) {
    static const char *const names[] = {
        [SPW_ADAPTIVE] = "adaptive", [SPW_VARINT] = "varint", [SPW_DENSE] = "dense"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(setting_text("encoding"), names[i]) == 0)
            return (spw_encoding)i;
    errx(2, "there is no encoding \"%s\"", setting_text("encoding"));
}

int main(int argc, char **argv) {
    spw_client_options options = driver_parse(argc, argv).options;
    options.threads = 1;
    options.in_flight = setting("in_flight") != 0;
    options.encoding = chosen_encoding();
    const version_file weights[] = {map_weights(setting_text("even")),
                                    map_weights(setting_text("odd"))};
    const uint16_t steps = (uint16_t)setting("batches");
    require(spw_publisher_open(&options, &publisher, &why));
    require(spw_publisher_wait(publisher, PATIENCE_MS, NULL, &why));
    const version_file base = map_weights(setting_text("base"));
    publish(&base, 0, 0);
    await_commit();
    driver_next_order();
    for (uint16_t step = 0, submitted = 0; step < steps; step++) {
        while (submitted <= step + setting("max_lag") + 1)
            submit(submitted++);
        double taken_at = collect(step);
        if (step + 1 == steps)
            break;
        if (step > 0)
            await_commit();
        scaled_wait_until(taken_at + setting("train_seconds"));
        publish(&weights[(step + 1) % 2], step + 1, setting("extract_seconds"));
        spw_publisher_release(publisher, step);
    }
    spw_publisher_close(publisher);
    return 0;
}
