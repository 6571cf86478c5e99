/* Writes checkpoints that transformers loads. */
#include "checkpoint/checkpoint.h"

#include "base/text.h"
#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"

#include <stdio.h>
#include <stdlib.h>

/* Shards that are all called NAME-00001-of-00002.safetensors and so on are indexed by
 * NAME.safetensors.index.json. Any others get the index that loaders look for first. */
static void name_index(const manifest *m, char *out, size_t capacity) {
    const char *first = m->shards[0].name, *numbered = strstr(first, "-0");
    size_t stem = numbered && !text_starts_with(first, "model") ? (size_t)(numbered - first) : 0;
    for (size_t i = 1; stem && i < m->shard_count; i++)
        if (strncmp(m->shards[i].name, first, stem + 1) != 0)
            stem = 0;
    if (!stem || snprintf(out, capacity, "%.*s" INDEX_ENDING, (int)stem, first) >= (int)capacity)
        snprintf(out, capacity, DEFAULT_INDEX);
}

static spw_status save_in(const char *folder, const char *name, slice contents, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, err));
    return file_save(path, contents, 0666, err);
}

static spw_status write_index(const manifest *m, const char *folder, spw_error *err) {
    buffer text = {0};
    json_t *map = json_object();
    for (size_t i = 0; i < m->tensor_count; i++)
        text.failed |= json_object_set_new(map, m->tensors[i].name,
                                           json_string(m->shards[m->tensors[i].shard].name));
    json_t *index = json_pack("{s:{s:I},s:o}", "metadata", "total_size",
                              (json_int_t)m->tensor_bytes, "weight_map", map);
    json_append(&text, index, JSON_INDENT(2));
    buffer_put_u8(&text, '\n');
    json_decref(index);
    char name[NAME_MAX + 1];
    name_index(m, name, sizeof name);
    spw_status status = buffer_status(&text, err);
    if (status == SPW_OK && text.size > MAX_INDEX_BYTES)
        status = FAIL(err, SPW_FORMAT, "the index would be above the limit of %d MiB",
                      (int)(MAX_INDEX_BYTES / MIB));
    if (status == SPW_OK)
        status = save_in(folder, name, buffer_slice(&text), err);
    buffer_free(&text);
    return status;
}

static spw_status write_side_files(const manifest *m, const char *folder, spw_error *err) {
    char templates[PATH_MAX];
    TRY(path_join(templates, folder, TEMPLATE_FOLDER, err));
    for (size_t i = 0; i < m->file_count; i++) {
        const side_file *f = &m->files[i];
        if (strchr(f->name, '/'))
            TRY(folder_create(templates, 0777, err));
        TRY(save_in(folder, f->name, (slice){f->data, f->size}, err));
    }
    return path_exists(templates) ? folder_sync(templates, err) : SPW_OK;
}

static spw_status flatten(manifest *out, const manifest *m, spw_error *err) {
    out->lone_file = true;
    TRY(manifest_add_shard(out, DEFAULT_SHARD, m->shards[0].metadata, err));
    for (size_t i = 0; i < m->tensor_count; i++) {
        const tensor_info *t = &m->tensors[i];
        TRY(manifest_add_tensor(out, t->name, t->type, t->shape, t->rank, 0, err));
    }
    return manifest_seal(out, err);
}

static spw_status create_files(model *out, const manifest *m, const char *path, bool lone_file,
                               spw_error *err) {
    TRY(lone_file ? flatten(&out->manifest, m, err) : manifest_copy(&out->manifest, m, err));
    m = &out->manifest;
    out->places = calloc(m->tensor_count + 1, sizeof *out->places);
    out->files = calloc(m->shard_count, sizeof *out->files);
    if (!out->places || !out->files)
        return FAIL_MEMORY(err);
    if (!lone_file) {
        TRY(folder_create(path, 0777, err));
        TRY(write_side_files(m, path, err));
        if (manifest_is_sharded(m))
            TRY(write_index(m, path, err));
    }
    for (size_t i = 0; i < m->shard_count; i++) {
        char shard[PATH_MAX];
        TRY(path_join(shard, path, m->shards[i].name, err));
        TRY(file_create(&out->files[i], lone_file ? path : shard, 0666, err));
        TRY(safetensors_lay_out(out, i, err));
    }
    return SPW_OK;
}

spw_status checkpoint_create(model *out, const manifest *m, const char *path, bool lone_file,
                             spw_error *err) {
    *out = (model){0};
    spw_status status = create_files(out, m, path, lone_file, err);
    if (status != SPW_OK)
        model_free(out);
    return status;
}

spw_status checkpoint_sync(const model *weights, const char *path, spw_error *err) {
    for (size_t i = 0; i < weights->manifest.shard_count; i++)
        TRY(file_sync(&weights->files[i], err));
    return path_is_folder(path) ? folder_sync(path, err) : SPW_OK;
}

spw_status checkpoint_save(const model *weights, const char *path, spw_error *err) {
    model saved;
    TRY(checkpoint_create(&saved, &weights->manifest, path, false, err));
    spw_status status = SPW_OK;
    for (size_t i = 0; status == SPW_OK && i < saved.manifest.tensor_count; i++) {
        const tensor_info *tensor = &saved.manifest.tensors[i];
        status = model_write(&saved, tensor, 0, weights->places[i].memory, tensor->bytes, err);
    }
    if (status == SPW_OK)
        status = checkpoint_sync(&saved, path, err);
    model_free(&saved);
    return status;
}
