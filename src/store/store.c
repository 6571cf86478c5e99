#include "store/store.h"

#include "base/output.h"
#include "codec/survey.h"
#include "store/version_record.h"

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

uint64_t store_size(const blobs *b, file_key key) {
    return blobs_size(b, name_of_file(key).text);
}

bool store_parse_name(const char *name, int64_t *number, bool *is_record) {
    if (strspn(name, "0123456789") != NUMBER_DIGITS)
        return false;
    const char *ending = name + NUMBER_DIGITS;
    *number = strtoll(name, NULL, 10);
    *is_record = strcmp(ending, RECORD_ENDING) == 0;
    return *is_record || strcmp(ending, ANCHOR_ENDING) == 0 || strcmp(ending, DELTA_ENDING) == 0;
}

/* ---- Writing --------------------------------------------------------------------------------- */

spw_status store_commit(const blobs *b, const catalog_entry *entry, spw_error *err) {
    const blob_name step = name_of_file(key_of_step(&entry->version)),
                    record = name_of(entry->version.number, RECORD_ENDING);
    /* A version whose record was lost may have left an anchor of other weights here. */
    blobs_remove(b, name_of(entry->version.number, ANCHOR_ENDING).text);
    spw_status status = blobs_put(b, step.text, store_incoming_path(b).text, err);
    if (status == SPW_OK)
        status = version_record_write(blobs_path(b, record.text).text, entry, err);
    if (status != SPW_OK) {
        blobs_remove(b, record.text);
        blobs_remove(b, step.text);
    }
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
static void delete_anchors_after(const blobs *b, catalog *c, int64_t sound, damage_log *damage) {
    for (size_t i = catalog_first_entry(c, sound + 1); i < c->count; i++) {
        const file_key damaged = key_of_anchor(&c->entries[i].version);
        if (!catalog_find_file(c, damaged))
            continue;
        blobs_remove(b, name_of_file(damaged).text);
        catalog_remove_file(c, damaged);
        damage_mended(damage, DAMAGE_ANCHOR, "deleted %s, as an older anchor takes its place",
                      store_path(b, damaged).text);
    }
}

static spw_status name_missing_file(const blobs *b, const catalog *c, spw_error *err) {
    const catalog_entry *entry = catalog_head(c);
    while (entry > c->entries && catalog_find_file(c, key_of_step(&entry->version)))
        entry--;
    const file_key step = key_of_step(&entry->version);
    const file_key key = entry > c->entries ? step : key_of_anchor(&entry->version);
    return FAIL(err, SPW_FORMAT, "an anchor or a delta is missing, such as %s",
                store_path(b, key).text);
}

/* `reached` is the last version that came out right. */
static spw_status rebuild(const blobs *b, catalog *c, replica *r, damage_log *damage,
                          int64_t *reached, spw_error *err) {
    const int64_t head = catalog_head_number(c);
    const catalog_file *anchor = catalog_anchor_for(c, head);
    if (!anchor)
        return name_missing_file(b, c, err);
    for (spw_status status; (status = replay(b, anchor->key, r, err)) != SPW_OK;) {
        const catalog_entry *entry = catalog_find(c, anchor->key.to.number);
        anchor = catalog_anchor_for(c, entry_parent_number(entry));
        if (status == SPW_NO_MEMORY || !anchor ||
            !catalog_find_file(c, key_of_step(&entry->version)))
            return status;
        damage_found(damage, DAMAGE_ANCHOR, "%s; trying an older anchor", err->message);
        replica_clear(r);
    }
    const int64_t start = anchor->key.to.number;
    *reached = start;
    for (const catalog_entry *next; (next = catalog_child(c, *reached));
         *reached = next->version.number)
        TRY(replay(b, key_of_step(&next->version), r, err));
    delete_anchors_after(b, c, start, damage);
    return SPW_OK;
}

spw_status store_load_head(const blobs *b, catalog *c, replica *r, damage_log *damage,
                           spw_error *err) {
    spw_error why;
    int64_t reached = SPW_NO_VERSION;
    const spw_status status = c->count ? rebuild(b, c, r, damage, &reached, &why) : SPW_OK;
    if (status == SPW_OK)
        return SPW_OK;
    char advice[128] = "";
    if (status != SPW_NO_MEMORY && reached == SPW_NO_VERSION)
        snprintf(advice, sizeof advice, ". Restore a backup, or publish the weights to a new run");
    else if (status != SPW_NO_MEMORY)
        snprintf(advice, sizeof advice,
                 ". Restore a backup, or go on from version %" PRId64
                 " by deleting the later versions' .json files",
                 reached);
    return FAIL(err, status, "cannot rebuild version %" PRId64 ": %s%s", catalog_head_number(c),
                why.message, advice);
}
