/* Finds the weights and side files of a checkpoint, as transformers and PEFT would. */
#include "checkpoint/checkpoint.h"

#include "base/text.h"
#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define ADAPTER_SHARD "adapter_model.safetensors"

typedef struct {
    model *out;
    const char *folder;
    const logger *log;
    buffer offsets;
    size_t file_capacity;
} opening;

static spw_status open_shard(opening *o, const char *path, const char *name, spw_error *err) {
    model *out = o->out;
    size_t index = out->manifest.shard_count;
    if (!ARRAY_RESERVE(out->files, o->file_capacity, index))
        return FAIL_MEMORY(err);
    TRY(file_open(&out->files[index], path, err));
    spw_status status =
        safetensors_read(&out->files[index], name, &out->manifest, &o->offsets, err);
    if (status != SPW_OK)
        file_close(&out->files[index]);
    return status;
}

static spw_status open_shard_in_folder(opening *o, const char *name, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, o->folder, name, err));
    return open_shard(o, path, name, err);
}

static bool folder_has(const char *folder, const char *name) {
    char path[PATH_MAX];
    return path_join(path, folder, name, NULL) == SPW_OK && path_exists(path);
}

/* Sealing sorts the tensors, so their offsets are matched up again by name. */
static spw_status seal(opening *o, spw_error *err) {
    manifest *m = &o->out->manifest;
    o->out->places = calloc(m->tensor_count + 1, sizeof *o->out->places);
    const char **names = (const char **)calloc(m->tensor_count + 1, sizeof *names);
    spw_status status = o->out->places && names ? SPW_OK : FAIL_MEMORY(err);
    size_t count = m->tensor_count;
    for (size_t i = 0; status == SPW_OK && i < count; i++)
        names[i] = m->tensors[i].name;
    if (status == SPW_OK && (status = manifest_seal(m, err)))
        error_prefix(err, "%s", o->folder);
    for (size_t i = 0; status == SPW_OK && i < count; i++)
        model_place(o->out, manifest_tensor(m, names[i]))->offset =
            element_load(o->offsets.data, i, 8);
    free((void *)names);
    return status;
}

/* Editors on Windows add a byte order mark, and PowerShell writes UTF-16. */
static spw_status parse_index(slice text, json_t **index, spw_error *err) {
    if (text.size >= 2 &&
        (memcmp(text.data, "\xFF\xFE", 2) == 0 || memcmp(text.data, "\xFE\xFF", 2) == 0))
        return FAIL(err, SPW_FORMAT, "the file is in UTF-16: save it as UTF-8");
    size_t mark = text.size >= 3 && memcmp(text.data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    return json_parse_object((slice){text.data + mark, text.size - mark}, index, err);
}

static spw_status load_weight_map(const char *path, json_t **map, spw_error *err) {
    buffer text = {0};
    json_t *index = NULL;
    spw_status status = file_load(path, MAX_INDEX_BYTES, &text, err);
    if (status == SPW_OK && (status = parse_index(buffer_slice(&text), &index, err)))
        error_prefix(err, "%s", path);
    buffer_free(&text);
    TRY(status);
    *map = json_incref(json_object_get(index, "weight_map"));
    json_decref(index);
    if (json_object_size(*map))
        return SPW_OK;
    json_decref(*map);
    return FAIL(err, SPW_FORMAT, "%s has no weight_map, or an empty one", path);
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static spw_status open_listed_shards(opening *o, const char *index, json_t *map, const char **names,
                                     spw_error *err) {
    size_t count = 0;
    const char *tensor;
    json_t *value;
    json_object_foreach(map, tensor, value) {
        const char *name = json_plain_string(value);
        if (!name || strchr(name, '/'))
            return FAIL(err, SPW_FORMAT, "%s: the shard of \"%s\" is not a file in the folder",
                        index, tensor);
        names[count++] = name;
    }
    qsort((void *)names, count, sizeof *names, by_text);
    for (size_t i = 0; i < count; i++) {
        if (i && strcmp(names[i], names[i - 1]) == 0)
            continue;
        if (!folder_has(o->folder, names[i]))
            return FAIL(err, SPW_IO, "the shard %s is missing, though %s lists it", names[i],
                        index);
        TRY(open_shard_in_folder(o, names[i], err));
    }
    TRY(seal(o, err));
    json_object_foreach(map, tensor, value) {
        if (!manifest_tensor(&o->out->manifest, tensor))
            return FAIL(err, SPW_FORMAT, "%s lists tensor \"%s\", which no shard holds", index,
                        tensor);
    }
    return SPW_OK;
}

static spw_status open_sharded(opening *o, const char *index_name, spw_error *err) {
    char index[PATH_MAX];
    json_t *map;
    TRY(path_join(index, o->folder, index_name, err));
    TRY(load_weight_map(index, &map, err));
    const char **names = (const char **)calloc(json_object_size(map), sizeof *names);
    spw_status status = names ? open_listed_shards(o, index, map, names, err) : FAIL_MEMORY(err);
    free((void *)names);
    json_decref(map);
    return status;
}

/* Whether to load the index although model.safetensors exists: only if the index lists that file
 * among several shards. Any other index is left from another save, and transformers ignores it. */
static bool index_outranks_single(const opening *o) {
    char index[PATH_MAX];
    json_t *map, *value;
    if (path_join(index, o->folder, DEFAULT_INDEX, NULL) != SPW_OK ||
        load_weight_map(index, &map, NULL) != SPW_OK)
        return false;
    bool lists_single = false;
    const char *tensor, *other = NULL;
    json_object_foreach(map, tensor, value) {
        const char *shard = json_plain_string(value);
        if (shard && strcmp(shard, DEFAULT_SHARD) == 0)
            lists_single = true;
        else if (shard)
            other = shard;
    }
    if (!lists_single && other && folder_has(o->folder, other))
        log_line(o->log,
                 "%s holds both " DEFAULT_SHARD " and shards; using " DEFAULT_SHARD
                 ", as transformers does. Delete it if the shards are the newer save",
                 o->folder);
    json_decref(map);
    return lists_single && other;
}

/* What a folder holds, for when none of the usual names is there. */
typedef struct {
    size_t indexes, shards;
    char index[NAME_MAX + 1], shard[NAME_MAX + 1], pickle[NAME_MAX + 1];
} folder_contents;

static spw_status note_entry(void *context, const char *name, spw_error *err) {
    (void)err;
    folder_contents *found = context;
    if (name[0] == '.')
        return SPW_OK;
    if (text_ends_with(name, INDEX_ENDING) && !found->indexes++)
        snprintf(found->index, sizeof found->index, "%s", name);
    if (text_ends_with(name, ".safetensors") && !found->shards++)
        snprintf(found->shard, sizeof found->shard, "%s", name);
    bool pickled =
        text_ends_with(name, ".bin") || text_ends_with(name, ".pt") || text_ends_with(name, ".pth");
    if (pickled && !found->pickle[0])
        snprintf(found->pickle, sizeof found->pickle, "%s", name);
    return SPW_OK;
}

static spw_status open_single(opening *o, const char *name, spw_error *err) {
    TRY(open_shard_in_folder(o, name, err));
    return seal(o, err);
}

static spw_status open_weights(opening *o, spw_error *err) {
    const bool single = folder_has(o->folder, DEFAULT_SHARD);
    const bool indexed = folder_has(o->folder, DEFAULT_INDEX);
    if (folder_has(o->folder, ADAPTER_SHARD)) {
        if (!single && !indexed)
            return open_single(o, ADAPTER_SHARD, err);
        log_line(o->log,
                 "%s holds both a model and an adapter; leaving out " ADAPTER_SHARD
                 ". Save each in a folder of its own",
                 o->folder);
    }
    if (single && !index_outranks_single(o))
        return open_single(o, DEFAULT_SHARD, err);
    if (indexed)
        return open_sharded(o, DEFAULT_INDEX, err);

    folder_contents found = {0};
    TRY(folder_visit(o->folder, note_entry, &found, err));
    if (found.indexes == 1)
        return open_sharded(o, found.index, err);
    if (found.shards && strstr(found.shard, "-of-") && !found.indexes)
        return FAIL(err, SPW_FORMAT, "%s holds shards such as %s, but no " DEFAULT_INDEX, o->folder,
                    found.shard);
    if (found.shards == 1)
        return open_single(o, found.shard, err);
    if (found.shards)
        return FAIL(err, SPW_FORMAT,
                    "%s holds %zu .safetensors files and no index that says which are the model: "
                    "name one file",
                    o->folder, found.shards);
    if (found.pickle[0])
        return FAIL(err, SPW_FORMAT,
                    "%s has no .safetensors file. %s is a PyTorch pickle, which Sparrow never "
                    "loads: save the model as safetensors",
                    o->folder, found.pickle);
    if (folder_has(o->folder, "snapshots"))
        return FAIL(err, SPW_FORMAT,
                    "%s is a model's cache: name one of the folders in its snapshots/", o->folder);
    return FAIL(err, SPW_FORMAT, "%s has no .safetensors file", o->folder);
}

/* Side files are sent to every actor, so they must not contain a hub's URL with its token. */
static bool holds_hub_url(const char *name, slice contents) {
    static const char scheme[] = "sparrow://";
    const size_t token_digits = 32, length = sizeof scheme - 1;
    const uint8_t *end = contents.data + contents.size;
    for (const uint8_t *at = contents.data;
         (at = memmem(at, (size_t)(end - at), scheme, length));) {
        at += length;
        if ((size_t)(end - at) > token_digits && at[token_digits] == '@')
            return true;
    }
    return text_ends_with(name, ".url");
}

static spw_status add_side_file(opening *o, const char *name, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, o->folder, name, err));
    struct stat info;
    if (stat(path, &info) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot open %s", path);
    if (!S_ISREG(info.st_mode))
        return SPW_OK;
    if ((uint64_t)info.st_size > MAX_SIDE_FILE_BYTES) {
        log_line(o->log, "leaving out %s: it is above the limit of %d MiB for a side file", path,
                 (int)(MAX_SIDE_FILE_BYTES / MIB));
        return SPW_OK;
    }
    buffer contents = {0};
    spw_status status = file_load(path, MAX_SIDE_FILE_BYTES, &contents, err);
    if (status == SPW_OK && holds_hub_url(name, buffer_slice(&contents)))
        log_line(o->log, "leaving out %s: it holds a hub's URL, which is a secret", path);
    else if (status == SPW_OK &&
             (status = manifest_add_file(&o->out->manifest, name, buffer_slice(&contents), err)))
        error_prefix(err, "%s", o->folder);
    buffer_free(&contents);
    return status;
}

static bool may_be_side_file(const char *name) {
    return name[0] != '.' && !is_weights_file_name(name);
}

static spw_status visit_template(void *context, const char *name, spw_error *err) {
    char relative[PATH_MAX];
    TRY(path_join(relative, TEMPLATE_FOLDER, name, err));
    return may_be_side_file(name) ? add_side_file(context, relative, err) : SPW_OK;
}

static spw_status visit_side_file(void *context, const char *name, spw_error *err) {
    opening *o = context;
    if (strcmp(name, TEMPLATE_FOLDER) != 0)
        return may_be_side_file(name) ? add_side_file(o, name, err) : SPW_OK;
    char path[PATH_MAX];
    TRY(path_join(path, o->folder, name, err));
    return folder_visit(path, visit_template, o, err);
}

static spw_status open_any(opening *o, const char *path, spw_error *err) {
    if (!path_is_folder(path)) {
        if (text_ends_with(path, INDEX_ENDING))
            return FAIL(err, SPW_INVALID, "%s is an index: name the folder that holds it", path);
        o->out->manifest.lone_file = true;
        TRY(open_shard(o, path, DEFAULT_SHARD, err));
        return seal(o, err);
    }
    TRY(open_weights(o, err));
    if (folder_has(path, HUB_KEY_FILE))
        return FAIL(err, SPW_INVALID,
                    "%s is also a hub's folder, whose secrets would travel with the model: keep "
                    "the two apart",
                    path);
    TRY(folder_visit(path, visit_side_file, o, err));
    return manifest_seal(&o->out->manifest, err);
}

spw_status checkpoint_open(model *out, const char *path, const logger *log, spw_error *err) {
    *out = (model){0};
    opening o = {.out = out, .folder = path, .log = log};
    spw_status status = open_any(&o, path, err);
    buffer_free(&o.offsets);
    if (status != SPW_OK)
        model_free(out);
    return status;
}
