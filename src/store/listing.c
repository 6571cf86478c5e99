#include "store/listing.h"

#include "base/hash.h"
#include "codec/survey.h"
#include "store/version_record.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    const blobs *blobs;
    catalog *catalog;
    damage_log *damage;
    bool mends;
    int64_t *numbers; /* of the versions that have a file of any kind, in order */
    size_t count, capacity;
    int64_t newest; /* the last that has a record; later files were never committed */
} listing;

static spw_status note_name(void *context, const char *name, spw_error *err) {
    listing *l = context;
    int64_t number;
    bool is_record;
    if (!store_parse_name(name, &number, &is_record))
        return SPW_OK;
    if (is_record)
        l->newest = number;
    if (l->count && l->numbers[l->count - 1] == number)
        return SPW_OK;
    if (!ARRAY_RESERVE(l->numbers, l->capacity, l->count))
        return FAIL_MEMORY(err);
    l->numbers[l->count++] = number;
    return SPW_OK;
}

/* ---- Damaged records ------------------------------------------------------------------------- */

static bool read_last_digest(const blobs *b, file_key key, spw_digest *out) {
    uint8_t trailer[RECORD_FRAME_BYTES + sizeof *out];
    file f = {0};
    const bool read =
        file_open(&f, store_path(b, key).text, NULL) == SPW_OK && f.size >= sizeof trailer &&
        file_read(&f, f.size - sizeof trailer, trailer, sizeof trailer, NULL) == SPW_OK;
    file_close(&f);
    return read && trailer_read((slice){trailer, sizeof trailer}, out, NULL) == SPW_OK;
}

/* The digests of different weights are never this alike, so a digest that is has been damaged. */
static bool correct_digest(spw_digest *recorded, const spw_digest *sound) {
    size_t differing = 0;
    for (size_t i = 0; i < sizeof sound->bytes; i++)
        differing += recorded->bytes[i] != sound->bytes[i];
    if (differing == 1)
        *recorded = *sound;
    return differing == 1;
}

/* A record with no checksum is compared with its files and its parent's record. */
static bool correct_unsealed(const listing *l, spw_version *v) {
    const catalog_entry *parent = catalog_find(l->catalog, v->number - 1);
    bool corrected = parent && correct_digest(&v->parent, &parent->version.digest);
    spw_digest stored;
    if (read_last_digest(l->blobs, key_of_step(v), &stored) ||
        read_last_digest(l->blobs, key_of_anchor(v), &stored))
        corrected |= correct_digest(&v->digest, &stored);
    return corrected;
}

/* Only the record had the step's label and the upload's id. */
static bool describe_from_files(const listing *l, int64_t number, catalog_entry *entry) {
    const catalog_entry *parent = catalog_head(l->catalog);
    spw_version v = {.size = sizeof v, .number = number};
    delta_survey found;
    if (survey_delta(store_path(l->blobs, key_of_step(&v)).text, &found, NULL) != SPW_OK &&
        survey_delta(store_path(l->blobs, key_of_anchor(&v)).text, &found, NULL) != SPW_OK)
        return false;
    /* Across numbers that have no files, only the digest shows that they were skipped. */
    if (parent && parent->version.number != number - 1 &&
        !(found.header.has_base && digest_equal(&found.header.base, &parent->version.digest)))
        parent = NULL;
    v.step = parent ? parent->version.step : 0;
    if (found.header.has_base || parent)
        v.parent = found.header.has_base ? found.header.base : parent->version.digest;
    v.digest = found.stats.digest;
    v.elements = found.stats.elements;
    v.changed = found.stats.changed;
    v.dense_bytes = found.stats.dense_bytes;
    v.delta_bytes = found.stats.delta_bytes;
    bool has_integers = false;
    for (size_t i = 0; i < found.header.manifest.tensor_count; i++)
        has_integers |= found.tensors[i].blocks[BLOCK_INTEGER] > 0;
    survey_free(&found);
    *entry = (catalog_entry){
        v, .upload = (uint64_t)hash_bytes(&v.digest, sizeof v.digest, (uint64_t)number),
        .skipped = parent ? (uint64_t)(number - 1 - parent->version.number) : 0,
        .has_integers = has_integers};
    return true;
}

static void report(const listing *l, const catalog_entry *entry, version_record_state state) {
    const blob_path path = store_record_path(l->blobs, entry->version.number);
    if (state == VERSION_RECORD_LOST)
        damage_found(l->damage, DAMAGE_RECORD,
                     "%s is missing or unreadable; the weights are intact, but their step is not "
                     "known, and is now given as %" PRIu64,
                     path.text, entry->version.step);
    else
        damage_found(l->damage, DAMAGE_RECORD, "%s has a flipped bit", path.text);
    /* If the disk is full, the hub's background check writes it later. */
    if (l->mends && version_record_write(path.text, entry, NULL) == SPW_OK)
        damage_mended(l->damage, DAMAGE_RECORD, "wrote %s again", path.text);
}

/* Whether the newest version can do without this one shows when it is rebuilt. */
static spw_status do_without(const listing *l, int64_t number, spw_error *err) {
    const blob_path path = store_record_path(l->blobs, number);
    if (!path_exists(path.text)) /* A live hub may have deleted it a moment ago. */
        return SPW_OK;
    if (number == l->newest)
        return FAIL(err, SPW_FORMAT,
                    "cannot rebuild version %" PRId64 ": %s is damaged, and so are its weights. "
                    "Restore a backup, or delete that file to go on from the version before",
                    number, path.text);
    damage_found(l->damage, DAMAGE_RECORD, "%s is unreadable, and so are its weights", path.text);
    if (l->mends)
        damage_mended(l->damage, DAMAGE_RECORD,
                      "doing without the versions up to %" PRId64 ", whose files you can delete",
                      number);
    return SPW_OK;
}

/* ---- The catalog ----------------------------------------------------------------------------- */

static spw_status list_file(const listing *l, file_key key, spw_error *err) {
    const uint64_t bytes = store_size(l->blobs, key);
    return bytes ? catalog_add_file(l->catalog, key, bytes, err) : SPW_OK;
}

static spw_status list_version(const listing *l, int64_t number, spw_error *err) {
    catalog_entry entry;
    version_record_state state;
    TRY(version_record_read(store_record_path(l->blobs, number).text, number, &entry, &state, err));
    if (state == VERSION_RECORD_UNSEALED && correct_unsealed(l, &entry.version))
        state = VERSION_RECORD_CORRECTED;
    if (state == VERSION_RECORD_LOST && !describe_from_files(l, number, &entry))
        return do_without(l, number, err);
    if (state == VERSION_RECORD_CORRECTED || state == VERSION_RECORD_LOST)
        report(l, &entry, state);
    TRY(catalog_add(l->catalog, &entry, err));
    TRY(list_file(l, key_of_step(&entry.version), err));
    return list_file(l, key_of_anchor(&entry.version), err);
}

static spw_status list_all(listing *l, spw_error *err) {
    l->newest = SPW_NO_VERSION;
    spw_status status = blobs_visit(l->blobs, note_name, l, err);
    for (size_t i = 0; status == SPW_OK && i < l->count && l->numbers[i] <= l->newest; i++)
        status = list_version(l, l->numbers[i], err);
    free(l->numbers);
    return status;
}

spw_status listing_read(const blobs *b, catalog *c, damage_log *damage, spw_error *err) {
    return list_all(&(listing){b, c, damage, .mends = false}, err);
}

spw_status listing_read_and_mend(const blobs *b, catalog *c, damage_log *damage, spw_error *err) {
    return list_all(&(listing){b, c, damage, .mends = true}, err);
}
