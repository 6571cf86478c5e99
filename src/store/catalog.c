#include "store/catalog.h"

#include <assert.h>
#include <stdlib.h>

_Static_assert(sizeof(file_key) == 2 * (sizeof(int64_t) + sizeof(spw_digest)),
               "keys have no padding, so they can be compared as bytes");

void catalog_free(catalog *c) {
    free(c->entries);
    free(c->files);
    *c = (catalog){0};
}

size_t catalog_first_entry(const catalog *c, int64_t number) {
    size_t low = 0, high = c->count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (c->entries[middle].version.number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const catalog_entry *catalog_find(const catalog *c, int64_t number) {
    const size_t at = catalog_first_entry(c, number);
    return at < c->count && c->entries[at].version.number == number ? &c->entries[at] : NULL;
}

const catalog_entry *catalog_head(const catalog *c) {
    return c->count ? &c->entries[c->count - 1] : NULL;
}

const catalog_entry *catalog_child(const catalog *c, int64_t number) {
    const size_t at = c->count - catalog_count_since(c, number);
    return at < c->count && entry_parent_number(&c->entries[at]) == number ? &c->entries[at] : NULL;
}

size_t catalog_first_file(const catalog *c, int64_t number) {
    size_t low = 0, high = c->file_count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (c->files[middle].key.to.number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Where the file is, or where it would go. */
static size_t position_of(const catalog *c, const file_key *key) {
    size_t at = catalog_first_file(c, key->to.number);
    while (at < c->file_count && c->files[at].key.to.number == key->to.number &&
           c->files[at].key.from.number > key->from.number)
        at++;
    return at;
}

const catalog_file *catalog_find_file(const catalog *c, file_key key) {
    const size_t at = position_of(c, &key);
    return at < c->file_count && key_equal(&c->files[at].key, &key) ? &c->files[at] : NULL;
}

uint64_t catalog_base_bytes(const catalog *c) {
    return c->file_count && c->files[0].key.to.number == 0 ? c->files[0].bytes : c->base_bytes;
}

const catalog_entry *catalog_base(const catalog *c) {
    return c->base_bytes ? &c->base : catalog_base_bytes(c) ? c->entries : NULL;
}

spw_status catalog_add(catalog *c, const catalog_entry *entry, spw_error *err) {
    if (entry_parent_number(entry) != catalog_head_number(c)) {
        if (catalog_base(c))
            c->base = *catalog_base(c);
        c->base_bytes = catalog_base_bytes(c);
        c->count = c->file_count = 0;
    }
    if (!ARRAY_RESERVE(c->entries, c->capacity, c->count))
        return FAIL_MEMORY(err);
    c->entries[c->count++] = *entry;
    return SPW_OK;
}

spw_status catalog_add_file(catalog *c, file_key key, uint64_t bytes, spw_error *err) {
    assert(catalog_find(c, key.to.number) && key.from.number < key.to.number);
    catalog_remove_file(c, key);
    if (!ARRAY_RESERVE(c->files, c->file_capacity, c->file_count))
        return FAIL_MEMORY(err);
    const size_t at = position_of(c, &key);
    memmove(c->files + at + 1, c->files + at, (c->file_count++ - at) * sizeof *c->files);
    c->files[at] = (catalog_file){.key = key, .bytes = bytes};
    return SPW_OK;
}

void catalog_remove_file(catalog *c, file_key key) {
    const size_t at = position_of(c, &key);
    if (catalog_find_file(c, key))
        memmove(c->files + at, c->files + at + 1, (--c->file_count - at) * sizeof *c->files);
}

const catalog_file *catalog_anchor_for(const catalog *c, int64_t number) {
    for (const catalog_entry *entry; (entry = catalog_find(c, number));
         number = entry_parent_number(entry)) {
        const catalog_file *anchor = catalog_find_file(c, key_of_anchor(&entry->version));
        if (anchor || !catalog_find_file(c, key_of_step(&entry->version)))
            return anchor;
    }
    return NULL;
}

uint64_t catalog_bytes_since(const catalog *c, int64_t number) {
    uint64_t bytes = 0;
    while (number < catalog_head_number(c)) {
        const catalog_entry *entry = catalog_child(c, number);
        const catalog_file *step =
            entry ? catalog_find_file(c, key_of_step(&entry->version)) : NULL;
        if (!step)
            return UINT64_MAX;
        bytes += step->bytes;
        number = entry->version.number;
    }
    return bytes;
}

int64_t catalog_oldest_whole(const catalog *c) {
    int64_t oldest = SPW_NO_VERSION;
    for (const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c)); anchor;
         anchor = catalog_anchor_for(c, entry_parent_number(catalog_find(c, oldest))))
        oldest = anchor->key.to.number;
    return oldest;
}
