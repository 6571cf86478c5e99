#include "bucket/contents.h"

#include <stdlib.h>

static int64_t number_of(const bucket_file *f) {
    return f->entry.version.number;
}

/* The index after the last file that leads to this version or an earlier one. */
static size_t end_of(const bucket_contents *c, int64_t number) {
    size_t low = 0, high = c->count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (number_of(&c->files[middle]) <= number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

spw_status contents_add(bucket_contents *c, const bucket_file *f, spw_error *err) {
    if (c->count == MAX_BUCKET_FILES)
        return FAIL(err, SPW_REFUSED, "it holds the limit of %d files: unpin some versions",
                    MAX_BUCKET_FILES);
    if (!ARRAY_RESERVE(c->files, c->capacity, c->count))
        return FAIL_MEMORY(err);
    const size_t at = end_of(c, number_of(f));
    memmove(c->files + at + 1, c->files + at, (c->count++ - at) * sizeof *f);
    c->files[at] = *f;
    return SPW_OK;
}

void contents_remove(bucket_contents *c, const bucket_file *f) {
    const size_t at = (size_t)(f - c->files);
    memmove(c->files + at, f + 1, (--c->count - at) * sizeof *f);
}

spw_status contents_copy(bucket_contents *to, const bucket_contents *from, spw_error *err) {
    for (size_t i = 0; i < from->count; i++)
        TRY(contents_add(to, &from->files[i], err));
    return SPW_OK;
}

void contents_free(bucket_contents *c) {
    free(c->files);
    *c = (bucket_contents){0};
}

const bucket_file *contents_find(const bucket_contents *c, parcel_kind kind, int64_t number) {
    for (size_t i = end_of(c, number); i > 0 && number_of(&c->files[i - 1]) == number; i--)
        if (c->files[i - 1].kind == kind)
            return &c->files[i - 1];
    return NULL;
}

const bucket_file *contents_find_id(const bucket_contents *c, uint64_t id) {
    for (size_t i = c->count; i-- > 0;)
        if (c->files[i].id == id)
            return &c->files[i];
    return NULL;
}

/* ---- Chains ---------------------------------------------------------------------------------- */

const bucket_file *contents_last_step(const bucket_contents *c, int64_t number) {
    const bucket_file *f = contents_find(c, PARCEL_ANCHOR, number);
    if (!f && contents_find(c, PARCEL_ANCHOR, 0))
        f = contents_find(c, PARCEL_CUMULATIVE, number);
    return f ? f : contents_find(c, PARCEL_DELTA, number);
}

int64_t bucket_file_needs(const bucket_file *f) {
    return f->kind == PARCEL_DELTA        ? entry_parent_number(&f->entry)
           : f->kind == PARCEL_CUMULATIVE ? 0
                                          : SPW_NO_VERSION;
}

bucket_chain contents_chain(const bucket_contents *c, int64_t number) {
    bucket_chain chain = {0};
    while ((chain.start = contents_last_step(c, number)) && chain.start->kind == PARCEL_DELTA) {
        chain.steps++;
        chain.step_bytes += chain.start->bytes;
        number = bucket_file_needs(chain.start);
    }
    return chain;
}

int64_t contents_newest(const bucket_contents *c) {
    int64_t newest = SPW_NO_VERSION;
    for (const bucket_file *f = c->files; f && f < c->files + c->count; f++)
        if (f->kind == PARCEL_DELTA ? bucket_file_needs(f) == newest
                                    : f == contents_last_step(c, number_of(f)))
            newest = number_of(f);
    return newest;
}

uint64_t contents_bytes(const bucket_contents *c) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < c->count; i++)
        bytes += c->files[i].bytes;
    return bytes;
}

/* ---- Retention ------------------------------------------------------------------------------- */

static void keep_chain(const bucket_contents *c, int64_t number, bool *kept) {
    for (const bucket_file *f; (f = contents_last_step(c, number)) && !kept[f - c->files];
         number = bucket_file_needs(f))
        kept[f - c->files] = true;
}

/* A start among the hub's versions is needed later, once the hub's oldest version has passed it. */
static bool is_served(const bucket_contents *c, const bucket_file *f, const bucket_needs *needs) {
    return f == contents_find(c, f->kind, number_of(f)) && catalog_find(needs->hub, number_of(f));
}

spw_status contents_retire(bucket_contents *c, const bucket_needs *needs, int64_t now,
                           spw_error *err) {
    bool *kept = calloc(c->count + 1, sizeof *kept);
    if (!kept)
        return FAIL_MEMORY(err);
    keep_chain(c, 0, kept);
    keep_chain(c, contents_newest(c), kept);
    keep_chain(c, catalog_oldest_whole(needs->hub), kept);
    for (size_t i = 0; i < needs->pin_count; i++)
        keep_chain(c, needs->pins[i], kept);
    for (size_t i = 0; i < c->count; i++) {
        bucket_file *f = &c->files[i];
        f->retired_at = kept[i] || is_served(c, f, needs) ? 0 : f->retired_at ? f->retired_at : now;
    }
    free(kept);
    return SPW_OK;
}

bool contents_drop_retired(bucket_contents *c, int64_t time) {
    const size_t before = c->count;
    c->count = 0;
    for (size_t i = 0; i < before; i++)
        if (!c->files[i].retired_at || c->files[i].retired_at > time)
            c->files[c->count++] = c->files[i];
    return c->count < before;
}
