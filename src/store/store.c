#include "store/store.h"

#include "base/text.h"
#include "store/stored_json.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define NUMBER_DIGITS 12
#define RECORD_ENDING ".json"

static stored_path path_of(const store *s, int64_t number, const char *ending) {
    stored_path path;
    snprintf(path.text, sizeof path.text, "%s/%0*" PRId64 "%.8s", s->folder, NUMBER_DIGITS, number,
             ending);
    return path;
}

stored_path store_path(const store *s, int64_t number, stored_kind kind) {
    return path_of(s, number, kind == STORED_DELTA ? ".delta" : ".anchor");
}

stored_path store_record_path(const store *s, int64_t number) {
    return path_of(s, number, RECORD_ENDING);
}

stored_path store_incoming_path(const store *s) {
    stored_path path;
    snprintf(path.text, sizeof path.text, "%s/incoming", s->folder);
    return path;
}

#define RECORD_COUNTS(v)                                                                           \
    {                                                                                              \
        {"step", &(v)->step}, {"elements", &(v)->elements}, {"changed", &(v)->changed},            \
            {"dense_bytes", &(v)->dense_bytes}, {                                                  \
            "delta_bytes", &(v)->delta_bytes                                                       \
        }                                                                                          \
    }

typedef struct {
    const char *key;
    uint64_t *value;
} record_count;

static bool read_record(const json_t *record, store_entry *entry) {
    spw_version *v = &entry->version;
    const record_count counts[] = RECORD_COUNTS(v);
    bool sound = json_integer_value(json_object_get(record, "number")) == v->number;
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const json_t *count = json_object_get(record, counts[i].key);
        sound &= json_is_integer(count) && json_integer_value(count) >= 0;
        *counts[i].value = (uint64_t)json_integer_value(count);
    }
    return sound && stored_json_hex(record, "digest", &v->digest, sizeof v->digest) &&
           stored_json_hex(record, "parent", &v->parent, sizeof v->parent) &&
           stored_json_hex(record, "upload", &entry->upload, sizeof entry->upload);
}

static json_t *make_record(store_entry entry) {
    spw_version *v = &entry.version;
    json_t *record = json_pack("{s:I,s:o,s:o,s:o}", "number", (json_int_t)v->number, "digest",
                               json_hex(&v->digest, sizeof v->digest), "parent",
                               json_hex(&v->parent, sizeof v->parent), "upload",
                               json_hex(&entry.upload, sizeof entry.upload));
    const record_count counts[] = RECORD_COUNTS(v);
    for (size_t i = 0; record && i < COUNT_OF(counts); i++) {
        if (json_object_set_new(record, counts[i].key,
                                json_integer((json_int_t)*counts[i].value))) {
            json_decref(record);
            record = NULL;
        }
    }
    return record;
}

static spw_status load_entry(void *context, const char *name, spw_error *err) {
    store *s = context;
    if (strspn(name, "0123456789") != NUMBER_DIGITS ||
        strcmp(name + NUMBER_DIGITS, RECORD_ENDING) != 0)
        return SPW_OK;
    store_entry entry = {
        .version = {.size = sizeof entry.version, .number = strtoll(name, NULL, 10)}};
    int64_t number = entry.version.number;
    stored_path path = store_record_path(s, number);
    json_t *record;
    spw_status status = stored_json_load(path.text, &record, err);
    if (status != SPW_OK) /* a live hub may have just cleaned it up */
        return path_exists(path.text) ? status : SPW_OK;
    bool sound = read_record(record, &entry);
    json_decref(record);
    if (!sound)
        return FAIL(err, SPW_FORMAT, "%s is damaged: a field is missing or wrong", path.text);
    for (stored_kind kind = 0; kind < STORED_KINDS; kind++) {
        struct stat info;
        if (stat(store_path(s, number, kind).text, &info) == 0)
            entry.bytes[kind] = (uint64_t)info.st_size;
    }
    /* What lies before a gap leads nowhere. */
    if (number != store_head_number(s) + 1)
        s->count = 0;
    TRY(store_reserve(s, err));
    store_add(s, &entry);
    return SPW_OK;
}

spw_status store_open(store *s, const char *folder, uint64_t limit, spw_error *err) {
    *s = (store){.limit = limit};
    if (snprintf(s->folder, sizeof s->folder, "%s", folder) >= (int)sizeof s->folder)
        return FAIL(err, SPW_INVALID, "the path %s is too long", folder);
    return folder_visit(folder, load_entry, s, err);
}

void store_close(store *s) {
    free(s->entries);
    *s = (store){0};
}

store_entry *store_find(const store *s, int64_t number) {
    if (s->count == 0 || number < s->entries[0].version.number || number > store_head_number(s))
        return NULL;
    return &s->entries[number - s->entries[0].version.number];
}

store_entry *store_head(const store *s) {
    return s->count ? &s->entries[s->count - 1] : NULL;
}

bool store_has_chain(const store *s, int64_t from, int64_t to) {
    for (; to > from; to--) {
        const store_entry *entry = store_find(s, to);
        if (!entry || !entry->bytes[STORED_DELTA])
            return false;
    }
    return to == from;
}

int64_t store_anchor_for(const store *s, int64_t number) {
    for (const store_entry *entry; (entry = store_find(s, number)); number--) {
        if (entry->bytes[STORED_ANCHOR])
            return number;
        if (!entry->bytes[STORED_DELTA])
            break;
    }
    return SPW_NO_VERSION;
}

int64_t store_oldest_whole(const store *s) {
    int64_t oldest = store_anchor_for(s, store_head_number(s));
    for (int64_t older; oldest > 0 && (older = store_anchor_for(s, oldest - 1)) != SPW_NO_VERSION;)
        oldest = older;
    return oldest;
}

spw_status store_reserve(store *s, spw_error *err) {
    return ARRAY_RESERVE(s->entries, s->capacity, s->count) ? SPW_OK : FAIL_MEMORY(err);
}

spw_status store_write(const store *s, const store_entry *entry, spw_error *err) {
    int64_t number = entry->version.number;
    stored_path path = store_path(s, number, store_uploaded_kind(number));
    /* A version whose record was lost may have left an anchor, of other weights. */
    path_remove(store_path(s, number, STORED_ANCHOR).text);
    if (rename(store_incoming_path(s).text, path.text) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot write %s", path.text);
    spw_status status = folder_sync(s->folder, err);
    if (status == SPW_OK)
        status =
            stored_json_save(store_record_path(s, number).text, make_record(*entry), 0666, err);
    if (status != SPW_OK) {
        path_remove(store_record_path(s, number).text);
        path_remove(path.text);
    }
    return status;
}

void store_add(store *s, const store_entry *entry) {
    s->entries[s->count++] = *entry;
}

void store_remove_file(store *s, store_entry *entry, stored_kind kind) {
    path_remove(store_path(s, entry->version.number, kind).text);
    entry->bytes[kind] = 0;
}

static spw_status replay_file(const store *s, int64_t number, stored_kind kind, replica *r,
                              spw_error *err) {
    stored_path path = store_path(s, number, kind);
    TRY(replica_apply_file(r, path.text, err));
    if (!digest_equal(&r->digest, &store_find(s, number)->version.digest))
        return FAIL(err, SPW_FORMAT, "%s is not the file that its record describes", path.text);
    return SPW_OK;
}

static spw_status load_sound_anchor(const store *s, int64_t *anchor, replica *r, const logger *log,
                                    spw_error *err) {
    *anchor = store_anchor_for(s, store_head_number(s));
    if (*anchor == SPW_NO_VERSION)
        return FAIL(err, SPW_FORMAT, "an anchor or a delta is missing from %s", s->folder);
    for (;;) {
        replica_clear(r);
        spw_status status = replay_file(s, *anchor, STORED_ANCHOR, r, err);
        int64_t older = store_anchor_for(s, *anchor - 1);
        if (status == SPW_OK || older == SPW_NO_VERSION || !store_has_chain(s, older, *anchor))
            return status;
        log_line(log, "%s; trying an older anchor", err->message);
        *anchor = older;
    }
}

spw_status store_load_head(store *s, replica *r, const logger *log, spw_error *err) {
    int64_t head = store_head_number(s), anchor;
    if (head == SPW_NO_VERSION)
        return SPW_OK;
    spw_error why;
    spw_status status = load_sound_anchor(s, &anchor, r, log, &why);
    for (int64_t number = anchor + 1; status == SPW_OK && number <= head; number++)
        status = replay_file(s, number, STORED_DELTA, r, &why);
    if (status != SPW_OK)
        return FAIL(err, status, "cannot rebuild version %" PRId64 ": %s", head, why.message);
    /* Clean-up would trust a damaged anchor, and delete the sound one before it. */
    for (int64_t number = anchor + 1; number <= head; number++)
        if (store_find(s, number)->bytes[STORED_ANCHOR])
            store_remove_file(s, store_find(s, number), STORED_ANCHOR);
    return SPW_OK;
}
