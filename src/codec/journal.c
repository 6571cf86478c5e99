#include "codec/journal.h"

#include <stdlib.h>

void journal_open(journal *j, uint64_t ram_budget, const char *scratch_folder) {
    *j = (journal){.ram_left = ram_budget, .scratch_folder = scratch_folder};
    pthread_mutex_init(&j->lock, NULL);
}

void journal_close(journal *j) {
    for (size_t i = 0; i < j->count; i++) {
        free(j->entries[i].data);
        free(j->entries[i].draft);
    }
    free(j->entries);
    file_close(&j->scratch);
    pthread_mutex_destroy(&j->lock);
    *j = (journal){0};
}

static void restore(uint8_t *data, const uint8_t *positions, const uint8_t *old_values,
                    size_t changed, unsigned width) {
    for (size_t i = 0; i < changed; i++)
        memcpy(data + element_load(positions, i, 4) * width, old_values + i * width, width);
}

static size_t draft_bytes(const block *b, const block_coder *coder) {
    return (coder->changed + POSITION_SLACK) * sizeof(uint32_t) +
           coder->changed * b->tensor->type->width;
}

static bool take_draft_room(journal *j, size_t bytes) {
    pthread_mutex_lock(&j->lock);
    bool fits = bytes <= j->draft_room;
    j->draft_room -= fits ? bytes : 0;
    pthread_mutex_unlock(&j->lock);
    return fits;
}

ALWAYS_INLINE void gather(uint32_t *indices, size_t count, const uint8_t *data, uint32_t first,
                          unsigned width) {
    for (size_t i = 0; i < count; i++) {
        element_store((uint8_t *)(indices + count), i, width,
                      element_load(data, indices[i], width));
        indices[i] += first;
    }
}

/* Prepares the block's part of a patch now, while the block is in cache and the rest of the delta
 * is still arriving. Done later, it would be slower and could keep an engine waiting. */
static uint8_t *make_draft(journal *j, const block *b, const block_coder *coder,
                           const uint8_t *data) {
    const size_t size = draft_bytes(b, coder), words = (b->length + 63) / 64;
    uint32_t *indices = take_draft_room(j, size) ? malloc(size) : NULL;
    uint64_t *bitmap = indices ? calloc(words, sizeof *bitmap) : NULL;
    if (!bitmap) {
        free(indices);
        return NULL;
    }
    for (size_t i = 0; i < coder->changed; i++)
        bitmap[coder->positions[i] / 64] |= (uint64_t)1 << coder->positions[i] % 64;
    size_t count = kernel_active()->list_set_bits(bitmap, words, indices);
    free(bitmap);
    /* A delta may name an element twice. */
    if (count != coder->changed) {
        free(indices);
        return NULL;
    }
    WITH_CONSTANT_WIDTH(b->tensor->type->width,
                        gather(indices, count, data, (uint32_t)b->first, WIDTH));
    return (uint8_t *)indices;
}

static spw_status keep(journal *j, const block *b, const block_coder *coder, uint8_t *draft,
                       spw_error *err) {
    if (!ARRAY_RESERVE(j->entries, j->capacity, j->count))
        return FAIL_MEMORY(err);
    journal_entry entry = {b->tensor, b->first, coder->changed, NULL, j->scratch.size, draft};
    size_t positions_size = coder->changed * sizeof(uint32_t);
    size_t values_size = coder->changed * b->tensor->type->width;
    if (positions_size + values_size <= j->ram_left &&
        (entry.data = malloc(positions_size + values_size))) {
        j->ram_left -= positions_size + values_size;
        memcpy(entry.data, coder->positions, positions_size);
        memcpy(entry.data + positions_size, coder->old_values, values_size);
    } else {
        if (!j->scratch.path)
            TRY(file_create_scratch(&j->scratch, j->scratch_folder, err));
        TRY(file_append(&j->scratch, coder->positions, positions_size, err));
        TRY(file_append(&j->scratch, coder->old_values, values_size, err));
    }
    j->entries[j->count++] = entry;
    return SPW_OK;
}

spw_status journal_add(journal *j, const block *b, const block_coder *coder, uint8_t *data,
                       spw_error *err) {
    if (coder->changed == 0)
        return SPW_OK;
    uint8_t *draft = make_draft(j, b, coder, data);
    pthread_mutex_lock(&j->lock);
    spw_status status = keep(j, b, coder, draft, err);
    pthread_mutex_unlock(&j->lock);
    if (status != SPW_OK) {
        free(draft);
        restore(data, (const uint8_t *)coder->positions, coder->old_values, coder->changed,
                b->tensor->type->width);
    }
    return status;
}

static size_t entry_bytes(const journal_entry *entry) {
    return entry->changed * (sizeof(uint32_t) + entry->tensor->type->width);
}

uint64_t journal_bytes(const journal *j) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < j->count; i++)
        bytes += entry_bytes(&j->entries[i]);
    return bytes;
}

void journal_move(journal *to, journal *from, const manifest *was, const manifest *now) {
    journal_open(to, 0, from->scratch_folder);
    to->entries = from->entries;
    to->count = to->capacity = from->count;
    to->scratch = from->scratch;
    from->entries = NULL;
    from->count = from->capacity = 0;
    from->scratch = (file){0};
    for (journal_entry *e = to->entries; e < to->entries + to->count; e++) {
        e->tensor = &now->tensors[e->tensor - was->tensors];
        free(e->draft);
        e->draft = NULL;
    }
}

/* `copy` holds the units of the entry's tensor from `first` on. */
static spw_status undo_entry(const journal *j, const journal_entry *entry, uint64_t first,
                             uint64_t length, uint8_t *copy, buffer *loaded, spw_error *err) {
    const unsigned width = entry->tensor->type->width;
    const uint8_t *positions = entry->data;
    if (!positions) {
        buffer_clear(loaded);
        if (!buffer_extend(loaded, entry_bytes(entry)))
            return FAIL_MEMORY(err);
        TRY(file_read(&j->scratch, entry->offset, loaded->data, loaded->size, err));
        positions = loaded->data;
    }
    const uint8_t *old_values = positions + entry->changed * sizeof(uint32_t);
    for (size_t i = 0; i < entry->changed; i++) {
        /* A position before `first` wraps around, and so is out of range too. */
        const uint64_t at = entry->first + element_load(positions, i, 4) - first;
        if (at < length)
            memcpy(copy + at * width, old_values + i * width, width);
    }
    return SPW_OK;
}

spw_status journal_undo_range(const journal *j, const tensor_info *tensor, uint64_t first,
                              size_t length, uint8_t *copy, spw_error *err) {
    const size_t longest = block_max_length(tensor->type);
    buffer loaded = {0};
    spw_status status = SPW_OK;
    for (size_t i = 0; status == SPW_OK && i < j->count; i++) {
        const journal_entry *e = &j->entries[i];
        if (e->tensor == tensor && e->first < first + length && e->first + longest > first)
            status = undo_entry(j, e, first, length, copy, &loaded, err);
    }
    buffer_free(&loaded);
    return status;
}

spw_status journal_undo(const journal *j, model *weights, spw_error *err) {
    buffer loaded = {0};
    spw_status status = SPW_OK;
    for (size_t i = 0; status == SPW_OK && i < j->count; i++) {
        const tensor_info *tensor = j->entries[i].tensor;
        status = undo_entry(j, &j->entries[i], 0, tensor_length(tensor),
                            model_place(weights, tensor)->memory, &loaded, err);
    }
    buffer_free(&loaded);
    return status;
}
