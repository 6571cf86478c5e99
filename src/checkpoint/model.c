#include "checkpoint/model.h"

#include "base/room.h"
#include "base/text.h"

#include <stdlib.h>
#include <sys/mman.h>

#define MAPPED_FROM_BYTES (256 * KIB)
#define SHARED_ALIGNMENT 64

typedef enum {
    MEMORY_PRIVATE,
    MEMORY_SHARED,
    MEMORY_RESERVED
} memory_kind;

/* Large tensors use mmap, so that freeing them returns the memory, and so that they can have huge
 * pages, which help because even a sparse step touches every 4 KiB page. */
static uint8_t *allocate_tensor(uint64_t bytes, bool whole) {
    if (bytes < MAPPED_FROM_BYTES)
        return malloc(bytes ? bytes : 1);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (whole ? 0 : MAP_NORESERVE);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, whole ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
    return memory;
}

static void free_tensor(const tensor_place *place, uint64_t bytes) {
    if (place->shared)
        shared_memory_release(place->shared, place->offset, bytes);
    else if (bytes < MAPPED_FROM_BYTES)
        free(place->memory);
    else if (place->memory)
        munmap(place->memory, bytes);
}

/* Fails early. Linux would overcommit the memory, then kill the process when it is written. */
static spw_status require_ram(uint64_t bytes, spw_error *err) {
    ram_room room = ram_room_read("");
    if (!room.by_cgroup && bytes > room.limit)
        return FAIL(err, SPW_NO_MEMORY, "the model takes %s of RAM, and this machine has %s",
                    human_bytes(bytes).text, human_bytes(room.limit).text);
    if (room.by_cgroup && bytes > room.limit - min_u64(room.own, room.limit))
        return FAIL(err, SPW_NO_MEMORY,
                    "the model takes %s of RAM beside the %s that this process holds, and its "
                    "container or control group allows %s",
                    human_bytes(bytes).text, human_bytes(room.own).text,
                    human_bytes(room.limit).text);
    return SPW_OK;
}

static uint64_t aligned(uint64_t bytes) {
    return (bytes + SHARED_ALIGNMENT - 1) / SHARED_ALIGNMENT * SHARED_ALIGNMENT;
}

/* Adds the bytes of the tensors that `lender` lacks to `*lacking`. True if there are any. */
static bool borrow_tensors(model *out, const model *lender, uint64_t *lacking) {
    const manifest *m = &out->manifest;
    bool any_left = false;
    for (size_t i = 0; i < m->tensor_count; i++) {
        const tensor_info *old =
            lender ? manifest_tensor_like(&lender->manifest, &m->tensors[i]) : NULL;
        if (old)
            out->places[i] = *model_place(lender, old);
        else
            *lacking += aligned(m->tensors[i].bytes);
        out->places[i].borrowed = old != NULL;
        any_left |= !old;
    }
    return any_left;
}

/* All tensors share one mapping, since a large model could exceed the limit on mappings. */
static spw_status share_tensors(model *out, uint64_t bytes, spw_error *err) {
    shared_memory *shared;
    TRY(shared_memory_create(bytes, &shared, err));
    uint64_t offset = 0;
    for (size_t i = 0; i < out->manifest.tensor_count; i++) {
        if (out->places[i].borrowed)
            continue;
        out->places[i] = (tensor_place){.memory = shared->start + offset,
                                        .offset = offset,
                                        .shared = shared_memory_retain(shared)};
        offset += aligned(out->manifest.tensors[i].bytes);
    }
    shared_memory_release(shared, 0, 0);
    return SPW_OK;
}

static spw_status place_tensors(model *out, const model *lender, memory_kind kind, spw_error *err) {
    const manifest *m = &out->manifest;
    out->places = calloc(m->tensor_count + 1, sizeof *out->places);
    if (!out->places)
        return FAIL_MEMORY(err);
    uint64_t lacking = 0;
    if (!borrow_tensors(out, lender, &lacking))
        return SPW_OK;
    if (kind != MEMORY_RESERVED)
        TRY(require_ram(lacking, err));
    if (kind == MEMORY_SHARED)
        return share_tensors(out, lacking, err);
    for (size_t i = 0; i < m->tensor_count; i++) {
        tensor_place *place = &out->places[i];
        if (!place->borrowed)
            place->memory = allocate_tensor(m->tensors[i].bytes, kind == MEMORY_PRIVATE);
        if (!place->memory)
            return FAIL_MEMORY(err);
    }
    return SPW_OK;
}

static spw_status make_model(model *out, manifest *m, const model *lender, memory_kind kind,
                             spw_error *err) {
    *out = (model){.manifest = *m};
    *m = (manifest){0};
    spw_status status = place_tensors(out, lender, kind, err);
    if (status != SPW_OK)
        model_free(out);
    return status;
}

spw_status model_allocate(model *out, manifest *m, const model *lender, spw_error *err) {
    return make_model(out, m, lender, MEMORY_PRIVATE, err);
}

spw_status model_share(model *out, manifest *m, const model *lender, spw_error *err) {
    return make_model(out, m, lender, MEMORY_SHARED, err);
}

spw_status model_reserve(model *out, manifest *m, const model *lender, spw_error *err) {
    return make_model(out, m, lender, MEMORY_RESERVED, err);
}

void model_inherit(model *heir, model *lender) {
    for (size_t i = 0; i < heir->manifest.tensor_count; i++) {
        if (!heir->places[i].borrowed)
            continue;
        heir->places[i].borrowed = false;
        const char *name = heir->manifest.tensors[i].name;
        model_place(lender, manifest_tensor(&lender->manifest, name))->borrowed = true;
    }
    model_free(lender);
}

void model_free(model *weights) {
    for (size_t i = 0; weights->places && i < weights->manifest.tensor_count; i++)
        if (!weights->places[i].borrowed)
            free_tensor(&weights->places[i], weights->manifest.tensors[i].bytes);
    for (size_t i = 0; weights->files && i < weights->manifest.shard_count; i++)
        file_close(&weights->files[i]);
    free(weights->places);
    free(weights->files);
    manifest_free(&weights->manifest);
    *weights = (model){0};
}

spw_status model_view(const model *weights, const tensor_info *tensor, uint64_t offset, size_t size,
                      uint8_t *scratch, const uint8_t **data, spw_error *err) {
    const tensor_place *place = model_place(weights, tensor);
    *data = place->memory ? place->memory + offset : scratch;
    if (place->memory)
        return SPW_OK;
    return file_read(&weights->files[tensor->shard], place->offset + offset, scratch, size, err);
}

spw_status model_write(model *weights, const tensor_info *tensor, uint64_t offset,
                       const uint8_t *data, size_t size, spw_error *err) {
    const tensor_place *place = model_place(weights, tensor);
    if (!place->memory)
        return file_write(&weights->files[tensor->shard], place->offset + offset, data, size, err);
    if (place->memory + offset != data)
        memcpy(place->memory + offset, data, size);
    return SPW_OK;
}
