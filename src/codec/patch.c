#include "codec/patch.h"

#include <stdlib.h>

/* One tensor's changes: those that the engine had yet to write before the step, and the step's. */
typedef struct {
    tensor_patch *unwritten;
    journal_entry *entries;
    size_t entry_count;
    uint64_t most;    /* an upper bound on the changes, since some may coincide */
    uint64_t drafted; /* how many of those are in drafts */
} sources;

typedef struct {
    const model *weights;
    sources *sources;
    tensor_patch *out;
} merging;

static int by_place(const void *left, const void *right) {
    const journal_entry *a = left, *b = right;
    if (a->tensor != b->tensor)
        return a->tensor < b->tensor ? -1 : 1;
    return (a->first > b->first) - (a->first < b->first);
}

ALWAYS_INLINE void gather(tensor_patch *out, const uint8_t *data, unsigned width) {
    for (size_t i = 0, count = out->count; i < count; i++)
        element_store(out->values, i, width, element_load(data, (size_t)out->indices[i], width));
}

/* A bitmap sorts the indices and drops repeats in one pass. */
static size_t list_indices(const sources *from, uint64_t *bitmap, size_t words, int32_t *indices) {
    for (size_t i = 0; i < from->unwritten->count; i++) {
        uint32_t at = (uint32_t)from->unwritten->indices[i];
        bitmap[at / 64] |= (uint64_t)1 << at % 64;
    }
    for (size_t entry = 0; entry < from->entry_count; entry++) {
        const journal_entry *e = &from->entries[entry];
        for (size_t i = 0; i < e->changed; i++) {
            uint64_t at = e->first + element_load(e->data, i, 4);
            bitmap[at / 64] |= (uint64_t)1 << at % 64;
        }
    }
    return kernel_active()->list_set_bits(bitmap, words, (uint32_t *)indices);
}

static bool sort_and_gather(tensor_patch *out, const sources *from, const tensor_info *tensor,
                            const uint8_t *data) {
    size_t words = (tensor_length(tensor) + 63) / 64;
    uint64_t *bitmap = calloc(words, sizeof *bitmap);
    if (!bitmap)
        return false;
    out->count = list_indices(from, bitmap, words, out->indices);
    WITH_CONSTANT_WIDTH(tensor->type->width, gather(out, data, WIDTH));
    free(bitmap);
    return true;
}

static void join_drafts(tensor_patch *out, const sources *from, unsigned width) {
    for (journal_entry *e = from->entries; e < from->entries + from->entry_count; e++) {
        const size_t index_bytes = e->changed * sizeof *out->indices;
        memcpy(out->indices + out->count, e->draft, index_bytes);
        memcpy(out->values + out->count * width, e->draft + index_bytes, e->changed * width);
        out->count += e->changed;
        free(e->draft);
        e->draft = NULL;
    }
}

static spw_status merge_tensor(void *context, size_t index, unsigned worker, spw_error *err) {
    (void)worker, (void)err;
    const merging *m = context;
    const sources *from = &m->sources[index];
    tensor_patch *out = &m->out[index];
    if (out->whole || from->most == 0)
        return SPW_OK;
    const tensor_info *tensor = &m->weights->manifest.tensors[index];
    const unsigned width = tensor->type->width;
    /* An even number of indices keeps the values aligned. */
    size_t slots = (from->most + POSITION_SLACK) & ~(size_t)1;
    out->indices = malloc(slots * (sizeof(int32_t) + width));
    out->values = out->indices ? (uint8_t *)(out->indices + slots) : NULL;
    if (out->indices && from->drafted == from->most) {
        join_drafts(out, from, width);
    } else if (!out->indices ||
               !sort_and_gather(out, from, tensor, m->weights->places[index].memory)) {
        free(out->indices);
        *out = (tensor_patch){.whole = true};
    }
    free(from->unwritten->indices);
    *from->unwritten = (tensor_patch){0};
    return SPW_OK;
}

/* Finds each tensor's changes, and decides which tensors go whole. */
static void plan(patch *p, replica *r, const merging *m) {
    journal *undo = &r->undo;
    if (undo->count)
        qsort(undo->entries, undo->count, sizeof *undo->entries, by_place);
    uint64_t budget = change_budget(&r->next.manifest);
    for (size_t i = 0, next_entry = 0; i < r->next.manifest.tensor_count; i++) {
        const tensor_info *tensor = &r->next.manifest.tensors[i];
        const tensor_info *old = manifest_tensor_like(&r->weights.manifest, tensor);
        m->out[i].whole = !old;
        if (!old)
            continue;
        sources *from = &m->sources[i];
        from->unwritten = &p->tensors[old - r->weights.manifest.tensors];
        from->most = from->unwritten->count;
        bool whole = from->unwritten->whole;
        for (; next_entry < undo->count && undo->entries[next_entry].tensor == tensor;
             next_entry++) {
            journal_entry *entry = &undo->entries[next_entry];
            from->entries = from->entry_count++ ? from->entries : entry;
            from->most += entry->changed;
            from->drafted += entry->draft ? entry->changed : 0;
            whole |= !entry->data;
        }
        uint64_t bytes = from->most * (sizeof(int32_t) + tensor->type->width);
        bool indexable = tensor_length(tensor) <= INT32_MAX && tensor->type->bits >= 8;
        whole |= bytes && (!indexable || bytes > min_u64(budget, tensor->bytes / 2));
        m->out[i].whole = whole;
        budget -= whole ? 0 : bytes;
    }
}

void patch_add_step(patch *p, replica *r) {
    if (!p->tensors)
        return;
    size_t count = r->next.manifest.tensor_count;
    merging m = {&r->next, calloc(count + 1, sizeof *m.sources), calloc(count + 1, sizeof *m.out)};
    bool possible = m.sources && m.out && r->holds_weights;
    if (possible) {
        plan(p, r, &m);
        pool_run(r->codec.workers, count, merge_tensor, &m, NULL);
    }
    patch_free(p);
    free(m.sources);
    if (possible)
        *p = (patch){m.out, count};
    else
        free(m.out);
}

void patch_mark_written(patch *p, const manifest *m) {
    patch_free(p);
    p->tensors = calloc(m->tensor_count + 1, sizeof *p->tensors);
    p->count = p->tensors ? m->tensor_count : 0;
}

void patch_free(patch *p) {
    for (size_t i = 0; i < p->count; i++)
        free(p->tensors[i].indices);
    free(p->tensors);
    *p = (patch){0};
}
