/* An undo journal: the old values that a step overwrote in weights that are changed in place. */
#pragma once

#include "codec/block.h"

#include <pthread.h>

/* The changes to one block: `changed` 32-bit positions in it, then their old values. */
typedef struct {
    const tensor_info *tensor;
    uint64_t first;
    size_t changed;
    uint8_t *data; /* NULL if it lies at `offset` in the scratch file */
    uint64_t offset;
    /* NULL, or this block's part of a patch: ascending 32-bit tensor indices, then new values. */
    uint8_t *draft;
} journal_entry;

typedef struct {
    pthread_mutex_t lock;
    journal_entry *entries;
    size_t count, capacity;
    uint64_t ram_left;
    uint64_t draft_room; /* bytes left for drafts; zero unless the owner sets it */
    const char *scratch_folder;
    file scratch;
} journal;

/* The RAM that a journal, or a patch, may take: enough for 4% of a BF16 model's elements. */
static inline uint64_t change_budget(const manifest *m) {
    return m->tensor_bytes / 8 + 16 * MIB;
}

/* The RAM that drafts may take: enough for 1% of a BF16 model's elements. */
static inline uint64_t draft_budget(const manifest *m) {
    return m->tensor_bytes * 3 / 100 + 16 * MIB;
}

/* Entries beyond `ram_budget` go to a file in `scratch_folder`; see file_create_scratch(). */
void journal_open(journal *j, uint64_t ram_budget, const char *scratch_folder);
void journal_close(journal *j);

/* Records the changes that `coder` has made to `data`, the block's memory. On failure, it undoes
 * those changes. Any thread may call it. */
spw_status journal_add(journal *j, const block *b, const block_coder *coder, uint8_t *data,
                       spw_error *err);

/* What its entries take, in RAM and on disk. */
uint64_t journal_bytes(const journal *j);

/* Moves the entries to `to`, which it opens. They then refer to the tensors of `now`, which must be
 * like those of `was`. */
void journal_move(journal *to, journal *from, const manifest *was, const manifest *now);

/* Restores the old values in a copy of `length` units of one tensor. Any thread may call it. */
spw_status journal_undo_range(const journal *j, const tensor_info *tensor, uint64_t first,
                              size_t length, uint8_t *copy, spw_error *err);

/* Restores the old values. The entries' tensors are those of `weights`. */
spw_status journal_undo(const journal *j, model *weights, spw_error *err);
