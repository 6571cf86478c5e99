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

static spw_status undo_entry(const journal *j, const journal_entry *entry, model *weights,
                             buffer *loaded, spw_error *err) {
    const unsigned width = entry->tensor->type->width;
    const uint8_t *data = entry->data;
    if (!data) {
        buffer_clear(loaded);
        if (!buffer_extend(loaded, entry->changed * (sizeof(uint32_t) + width)))
            return FAIL_MEMORY(err);
        TRY(file_read(&j->scratch, entry->offset, loaded->data, loaded->size, err));
        data = loaded->data;
    }
    restore(model_place(weights, entry->tensor)->memory + entry->first * width, data,
            data + entry->changed * sizeof(uint32_t), entry->changed, width);
    return SPW_OK;
}

spw_status journal_undo(const journal *j, model *weights, spw_error *err) {
    buffer loaded = {0};
    spw_status status = SPW_OK;
    for (size_t i = 0; status == SPW_OK && i < j->count; i++)
        status = undo_entry(j, &j->entries[i], weights, &loaded, err);
    buffer_free(&loaded);
    return status;
}
