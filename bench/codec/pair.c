#include "pair.h"

#include "checkpoint/checkpoint.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("bench_codec: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(1);
}

static void load(replica *r, unsigned threads, const char *folder, const char *name) {
    char path[PATH_MAX];
    model checkpoint;
    MUST(path_join(path, folder, name, &err));
    MUST(checkpoint_open(&checkpoint, path, NULL, &err));
    MUST(replica_open(r, threads, NULL, &err));
    MUST(replica_load(r, &checkpoint, &err));
    model_free(&checkpoint);
}

/* The peers are written for this much. */
static void check_comparable(const manifest *base, const manifest *next) {
    if (base->tensor_count != next->tensor_count)
        die("the two versions have different tensors");
    for (const tensor_info *t = next->tensors; t < next->tensors + next->tensor_count; t++) {
        if (!manifest_tensor_like(base, t))
            die("the base has no tensor like \"%s\"", t->name);
        if (t->type != dtype_named("BF16") || tensor_length(t) > INT32_MAX)
            die("\"%s\" is not a BF16 tensor of under 2^31 elements", t->name);
    }
}

void pair_load(pair *versions, const char *folder) {
    load(&versions->base, 1, folder, "base.safetensors");
    load(&versions->next, 1, folder, "next.safetensors");
    check_comparable(manifest_of(&versions->base), manifest_of(&versions->next));
    if (digest_equal(&versions->base.digest, &versions->next.digest))
        die("the two versions are the same");
    for (unsigned i = 0; i < MOST_THREADS; i++)
        load(&versions->followers[i], i + 1, folder, "base.safetensors");
}

void pair_close(pair *versions) {
    replica_close(&versions->base);
    replica_close(&versions->next);
    for (unsigned i = 0; i < MOST_THREADS; i++)
        replica_close(&versions->followers[i]);
}

void pair_verify(const pair *versions, const replica *follower, const char *contender_name) {
    const manifest *m = manifest_of(&versions->next);
    for (size_t i = 0; i < m->tensor_count; i++)
        if (memcmp(elements_of(follower, i), elements_of(&versions->next, i),
                   m->tensors[i].bytes) != 0)
            die("%s got \"%s\" wrong", contender_name, m->tensors[i].name);
}

void pair_rewind(const pair *versions, replica *follower) {
    const manifest *m = manifest_of(&versions->base);
    for (size_t i = 0; i < m->tensor_count; i++)
        memcpy(elements_of(follower, i), elements_of(&versions->base, i), m->tensors[i].bytes);
    follower->digest = versions->base.digest;
}
