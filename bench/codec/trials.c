#include "trials.h"

#include "codec/patch.h"

#include <time.h>

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void keep_best(double *best, double started) {
    double seconds = seconds_now() - started;
    if (*best == 0 || seconds < *best)
        *best = seconds;
}

void workspace_open(workspace *work) {
    *work = (workspace){.compressor = ZSTD_createCCtx(), .decompressor = ZSTD_createDCtx()};
    if (!work->compressor || !work->decompressor)
        die("out of memory");
}

void workspace_close(workspace *work) {
    buffer *buffers[] = {&work->delta.header, &work->delta.trailer, &work->delta.table,
                         &work->delta.body,   &work->delta.values,  &work->segment_sizes,
                         &work->segments,     &work->positions,     &work->gaps,
                         &work->gathered,     &work->plain};
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
        buffer_free(buffers[i]);
    ZSTD_freeCCtx(work->compressor);
    ZSTD_freeDCtx(work->decompressor);
}

typedef struct {
    const replica *left, *right;
    size_t parts; /* of each tensor, so that one large tensor does not leave a thread idle */
} comparison;

static spw_status compare_part(void *context, size_t index, unsigned worker, spw_error *err) {
    (void)worker;
    const comparison *c = context;
    const size_t t = index / c->parts, part = index % c->parts;
    const uint64_t length = tensor_length(&manifest_of(c->left)->tensors[t]);
    const uint64_t first = length * part / c->parts, end = length * (part + 1) / c->parts;
    if (memcmp(elements_of(c->left, t) + first, elements_of(c->right, t) + first,
               (end - first) * sizeof(uint16_t)) != 0)
        return FAIL(err, SPW_MISMATCH, "memcmp stopped early: a follower is not at the base");
    return SPW_OK;
}

void trial_memcmp(pair *versions, unsigned threads, double *best_seconds) {
    replica *follower = &versions->followers[threads - 1];
    comparison c = {&versions->base, follower, threads};
    double started = seconds_now();
    MUST(pool_run(follower->codec.workers, manifest_of(follower)->tensor_count * c.parts,
                  compare_part, &c, &err));
    keep_best(best_seconds, started);
}

static void encode(const pair *versions, workspace *work, const contender *who, replica *follower) {
    message_clear(&work->delta);
    who->encode(work, versions, &follower->codec);
}

static void time_round_trip(const pair *versions, workspace *work, const contender *who,
                            replica *follower, round_trip *best) {
    double started = seconds_now();
    encode(versions, work, who, follower);
    keep_best(&best->encode_seconds, started);
    best->bytes = message_bytes(&work->delta);

    spw_digest digest;
    MUST(trailer_read(buffer_slice(&work->delta.trailer), &digest, &err));
    if (!digest_equal(&digest, &versions->next.digest))
        die("%s computed the wrong digest", who->name);

    started = seconds_now();
    who->apply(work, follower);
    keep_best(&best->apply_seconds, started);
    pair_verify(versions, follower, who->name);
}

void trial_round_trip(pair *versions, workspace *work, const contender *who, round_trip *best) {
    replica *follower = &versions->followers[who->threads - 1];
    time_round_trip(versions, work, who, follower, best);
    pair_rewind(versions, follower);
}

void trial_anchor(pair *versions, workspace *work, round_trip *best) {
    replica newcomer;
    MUST(replica_open(&newcomer, 1, NULL, &err));
    time_round_trip(versions, work, &sparrow_anchor, &newcomer, best);
    replica_close(&newcomer);
}

static void write_patch(const patch *staged, const replica *source, replica *engine) {
    const manifest *m = manifest_of(source);
    for (size_t t = 0; t < m->tensor_count; t++) {
        tensor_patch owed = patch_of_tensor(staged, t);
        if (owed.whole)
            memcpy(elements_of(engine, t), elements_of(source, t), m->tensors[t].bytes);
        else
            scatter(elements_of(engine, t), owed.indices, (const uint16_t *)owed.values,
                    owed.count);
    }
}

static void time_staging(workspace *work, replica *follower, patch *staged, double *best) {
    patch_mark_written(staged, manifest_of(follower));
    sparrow_stage(work, follower);
    double started = seconds_now();
    patch_add_step(staged, follower);
    keep_best(best, started);
    replica_commit(follower);
}

void trial_patch(pair *versions, workspace *work, patch_times *best) {
    replica *follower = &versions->followers[0];
    patch staged = {0};
    encode(versions, work, &sparrow_adaptive, follower);
    time_staging(work, follower, &staged, &best->build_seconds);
    pair_rewind(versions, follower);
    follower->drafts_patches = true;
    time_staging(work, follower, &staged, &best->finish_seconds);
    follower->drafts_patches = false;
    encode(versions, work, &peer_int32, follower);

    /* The follower's memory now stands for an engine's. Both writes come straight after a rewind,
     * so that they find the caches in the same state. */
    pair_rewind(versions, follower);
    double started = seconds_now();
    write_patch(&staged, &versions->next, follower);
    keep_best(&best->write_seconds, started);
    pair_verify(versions, follower, "the staged patch");

    pair_rewind(versions, follower);
    started = seconds_now();
    int32_scatter(work, follower);
    keep_best(&best->scatter_seconds, started);
    pair_verify(versions, follower, "the scatter");

    pair_rewind(versions, follower);
    patch_free(&staged);
}
