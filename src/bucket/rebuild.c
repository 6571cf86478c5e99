#include "bucket/rebuild.h"

#include "base/text.h"
#include "codec/survey.h"
#include "protocol/limits.h"

#include <inttypes.h>

#define DOWNLOADS_OF_DAMAGED 3

spw_status rebuild_read_index(const s3_session *s, bucket_index *out, spw_error *err) {
    TRY(index_read(s, NULL, out, err));
    return out->tag.text[0] ? SPW_OK
                            : FAIL(err, SPW_INVALID, "it holds no run: there is no " INDEX_KEY);
}

spw_status rebuild_check(const bucket_contents *c, int64_t number, spw_error *err) {
    const int64_t newest = contents_newest(c);
    if (contents_chain(c, number).start)
        return SPW_OK;
    if (newest == SPW_NO_VERSION)
        return FAIL(err, SPW_REFUSED, "it has no version yet");
    int64_t oldest = newest;
    for (const bucket_file *start = contents_chain(c, newest).start; start;
         start = contents_chain(c, entry_parent_number(&start->entry)).start)
        oldest = start->entry.version.number;
    return FAIL(err, SPW_REFUSED,
                "that version is not there: it keeps versions %" PRId64 " to %" PRId64
                ", and those that are pinned. A hub that took over may have skipped the number",
                oldest, newest);
}

/* ---- One file -------------------------------------------------------------------------------- */

typedef struct {
    const bucket_file *stored;
    file copy;
} download;

static spw_status download_part(const s3_session *s, void *context, size_t part, spw_error *err) {
    const download *d = context;
    const uint64_t offset = part * PART_BYTES,
                   size = min_u64(PART_BYTES, d->stored->bytes - offset);
    const object_key key = part_key(d->stored->id, part);
    buffer body = {0};
    s3_tag tag = {0};
    spw_status status = s3_get(s, key.text, size, &body, &tag, err);
    if (status == SPW_OK && body.size != size)
        status = FAIL(err, SPW_FORMAT, "%s is %s", key.text, tag.text[0] ? "too short" : "missing");
    if (status == SPW_OK)
        status = file_write(&d->copy, offset, body.data, size, err);
    buffer_free(&body);
    return status;
}

static spw_status check_copy(const bucket_file *f, const char *path, spw_error *err) {
    delta_survey survey;
    const spw_status status = survey_delta(path, &survey, err);
    if (status != SPW_OK && status != SPW_FORMAT)
        return status;
    const bool is_sound =
        status == SPW_OK && digest_equal(&survey.stats.digest, &f->entry.version.digest);
    if (status == SPW_OK)
        survey_free(&survey);
    return is_sound ? SPW_OK
                    : FAIL(err, SPW_FORMAT, "the parts of %016" PRIx64 " are damaged", f->id);
}

static spw_status download_once(const s3_session *s, const bucket_file *f, const char *path,
                                spw_error *err) {
    download d = {.stored = f};
    path_remove(path);
    TRY(file_create(&d.copy, path, 0666, err));
    spw_status status = s3_in_parallel(s, parts_in(f->bytes), download_part, &d, err);
    if (status == SPW_OK)
        status = file_sync(&d.copy, err);
    file_close(&d.copy);
    return status == SPW_OK ? check_copy(f, path, err) : status;
}

spw_status rebuild_download(const s3_session *s, const bucket_file *f, const char *path,
                            spw_error *err) {
    spw_status status = SPW_FORMAT;
    for (int tries = 0; status == SPW_FORMAT && tries < DOWNLOADS_OF_DAMAGED; tries++)
        status = download_once(s, f, path, err);
    if (status != SPW_OK)
        path_remove(path);
    if (status != SPW_OK && status != SPW_CANCELLED)
        error_prefix(err, "cannot get version %" PRId64, f->entry.version.number);
    return status;
}

/* ---- One version ----------------------------------------------------------------------------- */

static bool deltas_lead(const bucket_contents *c, int64_t held, int64_t number) {
    for (const bucket_file *f; number > held && (f = contents_find(c, PARCEL_DELTA, number));)
        number = bucket_file_needs(f);
    return number == held;
}

/* Lists the places in `c` of the files on the way, the last first. */
static void list_files(const rebuilder *r, const bucket_contents *c, int64_t number, buffer *out) {
    const int64_t held = r->held.version.number;
    const bool by_deltas = r->replica->holds_weights && deltas_lead(c, held, number);
    while (number != (by_deltas ? held : SPW_NO_VERSION)) {
        const bucket_file *f =
            by_deltas ? contents_find(c, PARCEL_DELTA, number) : contents_last_step(c, number);
        buffer_put_u64(out, (uint64_t)(f - c->files));
        if (r->work)
            r->work->total += f->bytes;
        number = bucket_file_needs(f);
    }
}

static spw_status apply_file(rebuilder *r, const bucket_file *f, spw_error *err) {
    TRY(rebuild_download(r->session, f, r->path, err));
    if (f->kind == PARCEL_ANCHOR)
        replica_clear(r->replica);
    TRY(replica_apply_file(r->replica, r->path, err));
    r->held = f->entry;
    if (r->on_applied)
        TRY(r->on_applied(r->owner, f, err));
    return progress_add(r->work, f->bytes, err);
}

spw_status rebuild_version(rebuilder *r, const bucket_contents *c, int64_t number, spw_error *err) {
    TRY(rebuild_check(c, number, err));
    buffer places = {0};
    list_files(r, c, number, &places);
    spw_status status = buffer_status(&places, err);
    for (size_t i = places.size / sizeof(uint64_t); status == SPW_OK && i-- > 0;)
        status = apply_file(r, &c->files[element_load(places.data, i, sizeof(uint64_t))], err);
    buffer_free(&places);
    path_remove(r->path);
    return status;
}
