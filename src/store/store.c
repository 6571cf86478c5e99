#include "store/store.h"

#include "base/output.h"
#include "codec/survey.h"
#include "store/stored_json.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define NUMBER_DIGITS 12
#define RECORD_ENDING ".json"
#define ANCHOR_ENDING ".anchor"
#define DELTA_ENDING ".delta"

/* ---- Names ----------------------------------------------------------------------------------- */

typedef struct {
    char text[MAX_BLOB_NAME + 1];
} blob_name;

static blob_name name_of(int64_t number, const char *ending) {
    blob_name name;
    snprintf(name.text, sizeof name.text, "%0*" PRId64 "%.8s", NUMBER_DIGITS, number, ending);
    return name;
}

static blob_name name_of_file(file_key key) {
    assert(key_is_anchor(&key) || key.from.number + 1 == key.to.number);
    return name_of(key.to.number, key_is_anchor(&key) ? ANCHOR_ENDING : DELTA_ENDING);
}

blob_path store_path(const blobs *b, file_key key) {
    return blobs_path(b, name_of_file(key).text);
}

blob_path store_record_path(const blobs *b, int64_t number) {
    return blobs_path(b, name_of(number, RECORD_ENDING).text);
}

blob_path store_incoming_path(const blobs *b) {
    return blobs_path(b, "incoming");
}

/* ---- Records --------------------------------------------------------------------------------- */

static bool read_count(const json_t *record, const char *key, uint64_t *out) {
    const json_t *count = json_object_get(record, key);
    *out = (uint64_t)json_integer_value(count);
    return json_is_integer(count) && json_integer_value(count) >= 0;
}

static bool read_record(const json_t *record, catalog_entry *entry) {
    spw_version *v = &entry->version;
    return json_integer_value(json_object_get(record, "number")) == v->number &&
           read_count(record, "step", &v->step) && read_count(record, "elements", &v->elements) &&
           read_count(record, "changed", &v->changed) &&
           read_count(record, "dense_bytes", &v->dense_bytes) &&
           read_count(record, "delta_bytes", &v->delta_bytes) &&
           stored_json_hex(record, "digest", &v->digest, sizeof v->digest) &&
           stored_json_hex(record, "parent", &v->parent, sizeof v->parent) &&
           stored_json_hex(record, "upload", &entry->upload, sizeof entry->upload);
}

static json_t *make_record(const catalog_entry *entry) {
    const spw_version *v = &entry->version;
    return json_pack("{s:I,s:I,s:I,s:I,s:I,s:I,s:o,s:o,s:o}", "number", (json_int_t)v->number,
                     "step", (json_int_t)v->step, "elements", (json_int_t)v->elements, "changed",
                     (json_int_t)v->changed, "dense_bytes", (json_int_t)v->dense_bytes,
                     "delta_bytes", (json_int_t)v->delta_bytes, "digest",
                     json_hex(&v->digest, sizeof v->digest), "parent",
                     json_hex(&v->parent, sizeof v->parent), "upload",
                     json_hex(&entry->upload, sizeof entry->upload));
}

typedef struct {
    const blobs *blobs;
    catalog *catalog;
} listing;

static spw_status list_file(const listing *l, file_key key, spw_error *err) {
    const uint64_t bytes = blobs_size(l->blobs, name_of_file(key).text);
    return bytes ? catalog_add_file(l->catalog, key, bytes, err) : SPW_OK;
}

static spw_status list_version(void *context, const char *name, spw_error *err) {
    const listing *l = context;
    if (strspn(name, "0123456789") != NUMBER_DIGITS ||
        strcmp(name + NUMBER_DIGITS, RECORD_ENDING) != 0)
        return SPW_OK;
    catalog_entry entry = {
        .version = {.size = sizeof entry.version, .number = strtoll(name, NULL, 10)}};
    const blob_path path = blobs_path(l->blobs, name);
    json_t *record;
    spw_status status = stored_json_load(path.text, &record, err);
    if (status != SPW_OK) /* A live hub may have deleted it a moment ago. */
        return path_exists(path.text) ? status : SPW_OK;
    bool sound = read_record(record, &entry);
    json_decref(record);
    if (!sound)
        return FAIL(err, SPW_FORMAT, "%s is damaged: a field is missing or wrong", path.text);
    TRY(catalog_add(l->catalog, &entry, err));
    TRY(list_file(l, key_of_step(&entry.version), err));
    return list_file(l, key_of_anchor(&entry.version), err);
}

spw_status store_list(const blobs *b, catalog *c, spw_error *err) {
    return blobs_visit(b, list_version, &(listing){b, c}, err);
}

/* ---- Writing --------------------------------------------------------------------------------- */

spw_status store_commit(const blobs *b, const catalog_entry *entry, spw_error *err) {
    const blob_name step = name_of_file(key_of_step(&entry->version)),
                    record = name_of(entry->version.number, RECORD_ENDING);
    /* A version whose record was lost may have left an anchor of other weights here. */
    blobs_remove(b, name_of(entry->version.number, ANCHOR_ENDING).text);
    buffer text = {0};
    spw_status status = stored_json_write(make_record(entry), &text, err);
    if (status == SPW_OK)
        status = blobs_put(b, step.text, store_incoming_path(b).text, err);
    if (status == SPW_OK)
        status = blobs_put_bytes(b, record.text, buffer_slice(&text), err);
    if (status != SPW_OK) {
        blobs_remove(b, record.text);
        blobs_remove(b, step.text);
    }
    buffer_free(&text);
    return status;
}

typedef struct {
    room_request ask;
    void *owner;
    file file;
} anchor_writer;

static spw_status append_to_anchor(void *context, slice record, spw_error *err) {
    anchor_writer *w = context;
    TRY(w->ask(w->owner, w->file.size + record.size, err));
    return file_append(&w->file, record.data, record.size, err);
}

spw_status store_write_anchor(const blobs *b, replica *r, const spw_version *v, room_request ask,
                              void *owner, uint64_t *bytes, spw_error *err) {
    const blob_name name = name_of_file(key_of_anchor(v));
    anchor_writer w = {.ask = ask, .owner = owner};
    encoder_config config = {
        .codec = &r->codec, .next = &r->weights.manifest, .sink = {append_to_anchor, &w}};
    spw_delta_stats stats;
    pending_output d;
    TRY(output_begin(&d, blobs_path(b, name.text).text, err));
    spw_status status = delta_file_create(&w.file, d.path, err);
    if (status == SPW_OK)
        status = encode_model(&config, &r->weights, &stats, err);
    if (status == SPW_OK && !digest_equal(&stats.digest, &r->digest))
        status = FAIL(err, SPW_MISMATCH, "the weights in RAM have changed by themselves");
    if (status == SPW_OK)
        status = file_sync(&w.file, err);
    if (status == SPW_OK)
        status = blobs_put(b, name.text, d.path, err);
    *bytes = w.file.size;
    file_close(&w.file);
    output_discard(&d, status == SPW_OK ? NULL : err);
    return status;
}

void store_remove(const blobs *b, const removal *removals, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const file_key key = removals[i].key;
        const blob_name name =
            removals[i].is_record ? name_of(key.to.number, RECORD_ENDING) : name_of_file(key);
        blobs_remove(b, name.text);
    }
}

/* ---- Reading --------------------------------------------------------------------------------- */

spw_status store_read_header(const blobs *b, int64_t number, delta_header *out, spw_error *err) {
    blob_name name = name_of(number, ANCHOR_ENDING);
    if (!blobs_size(b, name.text))
        name = name_of(number, DELTA_ENDING);
    delta_reader in;
    TRY(delta_reader_open(&in, blobs_path(b, name.text).text, err));
    spw_status status = delta_read_header(&in, out, err);
    delta_reader_close(&in);
    return status;
}

static spw_status check_digest(const blobs *b, file_key key, const spw_digest *found,
                               spw_error *err) {
    if (digest_equal(found, &key.to.digest))
        return SPW_OK;
    return FAIL(err, SPW_FORMAT, "%s is not the file that its record describes",
                store_path(b, key).text);
}

spw_status store_check(const blobs *b, file_key key, spw_error *err) {
    delta_survey survey;
    const spw_status status = survey_delta(store_path(b, key).text, &survey, err);
    /* A read error means damage only if the folder can be opened: descriptors may have run out. */
    if (status != SPW_OK)
        return status == SPW_IO && folder_sync(b->folder, NULL) == SPW_OK ? SPW_FORMAT : status;
    const spw_digest found = survey.stats.digest;
    survey_free(&survey);
    return check_digest(b, key, &found, err);
}

static spw_status replay(const blobs *b, file_key key, replica *r, spw_error *err) {
    TRY(replica_apply_file(r, store_path(b, key).text, err));
    return check_digest(b, key, &r->digest, err);
}

/* Damaged anchors are deleted once an older anchor has rebuilt the newest version. Otherwise
 * retention would trust them, and delete the good anchor before them. */
static spw_status rebuild(const blobs *b, catalog *c, replica *r, const logger *log,
                          spw_error *err) {
    const int64_t head = catalog_head_number(c);
    const catalog_file *anchor = catalog_anchor_for(c, head);
    if (!anchor)
        return FAIL(err, SPW_FORMAT, "an anchor or a delta is missing from %s", b->folder);
    for (spw_status status; (status = replay(b, anchor->key, r, err)) != SPW_OK;) {
        const spw_version *v = &catalog_find(c, anchor->key.to.number)->version;
        anchor = catalog_anchor_for(c, v->number - 1);
        if (!anchor || !catalog_find_file(c, key_of_step(v)))
            return status;
        log_line(log, "%s; trying an older anchor", err->message);
        replica_clear(r);
    }
    const int64_t first = anchor->key.to.number + 1;
    for (int64_t number = first; number <= head; number++)
        TRY(replay(b, key_of_step(&catalog_find(c, number)->version), r, err));
    for (int64_t number = first; number <= head; number++) {
        const file_key damaged = key_of_anchor(&catalog_find(c, number)->version);
        blobs_remove(b, name_of_file(damaged).text);
        catalog_remove_file(c, damaged);
    }
    return SPW_OK;
}

spw_status store_load_head(const blobs *b, catalog *c, replica *r, const logger *log,
                           spw_error *err) {
    spw_error why;
    const spw_status status = c->count ? rebuild(b, c, r, log, &why) : SPW_OK;
    if (status != SPW_OK)
        error_set(err, status, "cannot rebuild version %" PRId64 ": %s", catalog_head_number(c),
                  why.message);
    return status;
}
