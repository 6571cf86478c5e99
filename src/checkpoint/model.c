#include "checkpoint/model.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAPPED_FROM_BYTES (256 * KIB)

/* Large tensors are mapped, so that freeing them returns the memory, and so that they can have
 * huge pages: a sparse step touches every small one. */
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

static void free_tensor(uint8_t *memory, uint64_t bytes) {
    if (bytes < MAPPED_FROM_BYTES)
        free(memory);
    else if (memory)
        munmap(memory, bytes);
}

static spw_status place_tensors(model *out, const model *lender, bool whole, spw_error *err) {
    const manifest *m = &out->manifest;
    uint64_t ram = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    if (whole && m->tensor_bytes > ram)
        return FAIL(err, SPW_NO_MEMORY, "the model takes %.1f GiB, and this machine has %.1f GiB",
                    (double)m->tensor_bytes / GIB, (double)ram / GIB);
    out->places = calloc(m->tensor_count + 1, sizeof *out->places);
    if (!out->places)
        return FAIL_MEMORY(err);
    for (size_t i = 0; i < m->tensor_count; i++) {
        const tensor_info *old =
            lender ? manifest_tensor_like(&lender->manifest, &m->tensors[i]) : NULL;
        tensor_place *place = &out->places[i];
        place->borrowed = old != NULL;
        place->memory =
            old ? model_place(lender, old)->memory : allocate_tensor(m->tensors[i].bytes, whole);
        if (!place->memory)
            return FAIL_MEMORY(err);
    }
    return SPW_OK;
}

static spw_status make_model(model *out, manifest *m, const model *lender, bool whole,
                             spw_error *err) {
    *out = (model){.manifest = *m};
    *m = (manifest){0};
    spw_status status = place_tensors(out, lender, whole, err);
    if (status != SPW_OK)
        model_free(out);
    return status;
}

spw_status model_allocate(model *out, manifest *m, const model *lender, spw_error *err) {
    return make_model(out, m, lender, true, err);
}

spw_status model_reserve(model *out, manifest *m, const model *lender, spw_error *err) {
    return make_model(out, m, lender, false, err);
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
            free_tensor(weights->places[i].memory, weights->manifest.tensors[i].bytes);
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
