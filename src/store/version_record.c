#include "store/version_record.h"

#include "base/output.h"
#include "store/stored_json.h"

static bool read_count(const json_t *record, const char *key, uint64_t *out) {
    const json_t *count = json_object_get(record, key);
    *out = (uint64_t)json_integer_value(count);
    return json_is_integer(count) && json_integer_value(count) >= 0;
}

static bool read_origin(const json_t *record, base_origin *out) {
    const char *repository = json_plain_string(json_object_get(record, "repository")),
               *revision = json_plain_string(json_object_get(record, "revision"));
    return !repository || (revision && origin_set(out, repository, revision, NULL) == SPW_OK);
}

bool version_record_from_json(const json_t *record, catalog_entry *entry) {
    spw_version *v = &entry->version;
    uint64_t number;
    if (!read_count(record, "number", &number))
        return false;
    *entry = (catalog_entry){.version = {.size = sizeof *v, .number = (int64_t)number}};
    if (json_object_get(record, "skipped") &&
        !(read_count(record, "skipped", &entry->skipped) && entry->skipped < number))
        return false;
    entry->has_integers = json_is_true(json_object_get(record, "integers"));
    return read_origin(record, &entry->origin) && read_count(record, "step", &v->step) &&
           read_count(record, "elements", &v->elements) &&
           read_count(record, "changed", &v->changed) &&
           read_count(record, "dense_bytes", &v->dense_bytes) &&
           read_count(record, "delta_bytes", &v->delta_bytes) &&
           stored_json_hex(record, "digest", &v->digest, sizeof v->digest) &&
           stored_json_hex(record, "parent", &v->parent, sizeof v->parent) &&
           stored_json_hex(record, "upload", &entry->upload, sizeof entry->upload);
}

json_t *version_record_to_json(const catalog_entry *entry) {
    const spw_version *v = &entry->version;
    const base_origin *origin = entry->origin.repository[0] ? &entry->origin : NULL;
    return json_pack(
        "{s:I,s:I,s:I,s:I,s:I,s:I,s:o,s:o,s:o,s:s*,s:s*,s:o*,s:o*}", "number",
        (json_int_t)v->number, "step", (json_int_t)v->step, "elements", (json_int_t)v->elements,
        "changed", (json_int_t)v->changed, "dense_bytes", (json_int_t)v->dense_bytes, "delta_bytes",
        (json_int_t)v->delta_bytes, "digest", json_hex(&v->digest, sizeof v->digest), "parent",
        json_hex(&v->parent, sizeof v->parent), "upload",
        json_hex(&entry->upload, sizeof entry->upload), "repository",
        origin ? origin->repository : NULL, "revision", origin ? origin->revision : NULL, "skipped",
        entry->skipped ? json_integer((json_int_t)entry->skipped) : NULL, "integers",
        entry->has_integers ? json_true() : NULL);
}

static spw_status parse(buffer *text, const char *path, catalog_entry *entry,
                        version_record_state *state, spw_error *err) {
    const bool corrected = stored_json_undo_flip(text);
    json_t *record;
    const spw_status status = stored_json_parse(buffer_slice(text), path, &record, err);
    if (status != SPW_OK)
        return stored_json_is_newer(buffer_slice(text)) ? status : SPW_OK;
    const int64_t number = entry->version.number;
    if (version_record_from_json(record, entry) && entry->version.number == number)
        *state = corrected                                   ? VERSION_RECORD_CORRECTED
                 : stored_json_is_sealed(buffer_slice(text)) ? VERSION_RECORD_SOUND
                                                             : VERSION_RECORD_UNSEALED;
    json_decref(record);
    return SPW_OK;
}

spw_status version_record_read(const char *path, int64_t number, catalog_entry *entry,
                               version_record_state *state, spw_error *err) {
    *entry = (catalog_entry){.version = {.size = sizeof entry->version, .number = number}};
    *state = VERSION_RECORD_LOST;
    file f;
    spw_status status = file_open(&f, path, err);
    if (status != SPW_OK)
        return path_exists(path) ? status : SPW_OK;
    buffer text = {0};
    if (f.size && f.size <= MAX_STORED_JSON) {
        if (!buffer_extend(&text, f.size))
            status = FAIL_MEMORY(err);
        else if (file_read(&f, 0, text.data, text.size, NULL) == SPW_OK)
            status = parse(&text, path, entry, state, err);
    }
    buffer_free(&text);
    file_close(&f);
    return status;
}

spw_status version_record_write(const char *path, const catalog_entry *entry, spw_error *err) {
    buffer text = {0};
    spw_status status = stored_json_write(version_record_to_json(entry), &text, err);
    if (status == SPW_OK)
        status = output_replace_file(path, buffer_slice(&text), 0666, err);
    buffer_free(&text);
    return status;
}
