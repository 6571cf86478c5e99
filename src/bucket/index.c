#include "bucket/index.h"

#include "base/text.h"
#include "protocol/limits.h"
#include "store/stored_json.h"
#include "store/version_record.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <zstd.h>

/* A store may send wrong bytes once, so an index is called damaged only after this many reads. */
#define READS_OF_DAMAGED 3
#define MAX_NUMBER (INT64_MAX / 2)

static const char *const kind_names[] = {
    [PARCEL_DELTA] = "delta", [PARCEL_ANCHOR] = "anchor", [PARCEL_CUMULATIVE] = "cumulative"};

void index_free(bucket_index *index) {
    json_decref(index->secrets);
    contents_free(&index->contents);
    *index = (bucket_index){0};
}

object_key part_key(uint64_t id, uint64_t part) {
    object_key key;
    snprintf(key.text, sizeof key.text, PARTS_FOLDER "%016" PRIx64 ".%" PRIu64, id, part);
    return key;
}

bool part_key_parse(const char *name, uint64_t *id, uint64_t *part) {
    char *dot;
    *id = strtoull(name, &dot, 16);
    return *dot == '.' && text_to_u64(dot + 1, part) &&
           strcmp(part_key(*id, *part).text + strlen(PARTS_FOLDER), name) == 0;
}

/* ---- Writing --------------------------------------------------------------------------------- */

static json_t *id_to_json(uint64_t id) {
    return json_sprintf("%016" PRIx64, id);
}

static json_t *file_to_json(const bucket_file *f) {
    return json_pack("{s:o,s:s,s:I,s:o,s:o*}", "id", id_to_json(f->id), "kind", kind_names[f->kind],
                     "bytes", (json_int_t)f->bytes, "version", version_record_to_json(&f->entry),
                     "retired_at", f->retired_at ? json_integer(f->retired_at) : NULL);
}

static json_t *index_to_json(const bucket_index *index) {
    const bucket_owner *o = &index->owner;
    json_t *files = json_array();
    for (size_t i = 0; i < index->contents.count; i++) {
        if (json_array_append_new(files, file_to_json(&index->contents.files[i])) != 0) {
            json_decref(files);
            return NULL;
        }
    }
    return json_pack("{s:i,s:I,s:I,s:o,s:o,s:I,s:I,s:I,s:O,s:o}", "format", BUCKET_FORMAT, "serial",
                     (json_int_t)index->serial, "epoch", (json_int_t)o->epoch, "process",
                     id_to_json(o->process), "folder", id_to_json(o->folder), "first_free",
                     (json_int_t)o->first_free, "last_reserved", (json_int_t)o->last_reserved,
                     "newest", (json_int_t)o->newest, "secrets", index->secrets, "files", files);
}

static spw_status compress(slice text, buffer *out, spw_error *err) {
    ZSTD_CCtx *context = ZSTD_createCCtx();
    size_t size = 0;
    if (context && buffer_extend(out, ZSTD_compressBound(text.size))) {
        ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, 1);
        size = ZSTD_compress2(context, out->data, out->size, text.data, text.size);
    }
    ZSTD_freeCCtx(context);
    out->size = ZSTD_isError(size) ? 0 : size;
    return out->size ? SPW_OK : FAIL_MEMORY(err);
}

spw_status index_encode(const bucket_index *index, buffer *out, spw_error *err) {
    json_t *value = index_to_json(index);
    buffer text = {0};
    json_append(&text, value, JSON_COMPACT);
    json_decref(value);
    buffer_clear(out);
    const spw_status status =
        text.failed ? FAIL_MEMORY(err) : compress(buffer_slice(&text), out, err);
    buffer_free(&text);
    return status;
}

spw_status index_write(const s3_session *s, bucket_index *index, spw_error *err) {
    buffer stored = {0};
    s3_tag tag;
    index->serial++;
    spw_status status = index_encode(index, &stored, err);
    if (status == SPW_OK)
        status = s3_put(s, INDEX_KEY, buffer_slice(&stored), &index->tag, &tag, err);
    if (status == SPW_OK)
        index->tag = tag;
    buffer_free(&stored);
    return status;
}

/* ---- Reading --------------------------------------------------------------------------------- */

static bool read_id(const json_t *object, const char *key, uint64_t *out) {
    const bool is_hex = stored_json_hex(object, key, out, sizeof *out);
    *out = __builtin_bswap64(*out);
    return is_hex;
}

static bool read_number(const json_t *object, const char *key, int64_t least, int64_t *out) {
    const json_t *value = json_object_get(object, key);
    *out = json_integer_value(value);
    return json_is_integer(value) && *out >= least && *out <= MAX_NUMBER;
}

static bool read_kind(const char *name, parcel_kind *out) {
    for (*out = 0; name && *out < COUNT_OF(kind_names); ++*out)
        if (kind_names[*out] && strcmp(name, kind_names[*out]) == 0)
            return true;
    return false;
}

static bool read_file(const json_t *value, bucket_file *f) {
    int64_t bytes;
    if (!read_id(value, "id", &f->id) || !read_number(value, "bytes", 1, &bytes) ||
        !read_kind(json_plain_string(json_object_get(value, "kind")), &f->kind) ||
        !version_record_from_json(json_object_get(value, "version"), &f->entry))
        return false;
    f->bytes = (uint64_t)bytes;
    f->retired_at = json_integer_value(json_object_get(value, "retired_at"));
    const int64_t number = f->entry.version.number;
    return f->bytes <= MAX_PIECES * PIECE_BYTES && number <= MAX_NUMBER &&
           (number || f->kind == PARCEL_ANCHOR);
}

static bool read_index(const json_t *value, bucket_index *out) {
    bucket_owner *o = &out->owner;
    const json_t *files = json_object_get(value, "files");
    out->secrets = json_incref(json_object_get(value, "secrets"));
    for (size_t i = 0; i < json_array_size(files); i++) {
        bucket_file f = {0};
        if (!read_file(json_array_get(files, i), &f) ||
            (i && f.entry.version.number < out->contents.files[i - 1].entry.version.number) ||
            contents_add(&out->contents, &f, NULL) != SPW_OK)
            return false;
    }
    return json_is_array(files) && json_is_object(out->secrets) &&
           read_number(value, "serial", 0, (int64_t *)&out->serial) &&
           read_number(value, "epoch", 0, (int64_t *)&o->epoch) &&
           read_id(value, "process", &o->process) && read_id(value, "folder", &o->folder) &&
           read_number(value, "first_free", 0, &o->first_free) &&
           read_number(value, "last_reserved", SPW_NO_VERSION, &o->last_reserved) &&
           read_number(value, "newest", SPW_NO_VERSION, &o->newest);
}

/* A parser's message would quote the text, and so a secret. */
static json_t *parse(slice stored) {
    const unsigned long long size = ZSTD_getFrameContentSize(stored.data, stored.size);
    uint8_t *text = size && size <= MAX_BUCKET_INDEX ? malloc(size) : NULL;
    json_t *value = NULL;
    const bool is_parsed = text && ZSTD_decompress(text, size, stored.data, stored.size) == size &&
                           json_parse_object((slice){text, size}, &value, NULL) == SPW_OK;
    free(text);
    return is_parsed ? value : NULL;
}

spw_status index_decode(slice stored, bucket_index *out, spw_error *err) {
    json_t *value = parse(stored);
    const json_int_t format = json_integer_value(json_object_get(value, "format"));
    const bool is_sound = format == BUCKET_FORMAT && read_index(value, out);
    json_decref(value);
    if (format > BUCKET_FORMAT)
        return FAIL(err, SPW_REFUSED,
                    INDEX_KEY
                    " has format %lld, and Sparrow %s reads format %d: it needs a newer Sparrow",
                    format, spw_release(), BUCKET_FORMAT);
    return is_sound ? SPW_OK : FAIL(err, SPW_FORMAT, INDEX_KEY " is damaged, or is not Sparrow's");
}

static spw_status read_once(const s3_session *s, const s3_tag *known, buffer *stored,
                            bucket_index *out, spw_error *err) {
    index_free(out);
    out->tag = known ? *known : (s3_tag){0};
    TRY(s3_get(s, INDEX_KEY, MAX_BUCKET_INDEX, stored, &out->tag, err));
    if (!out->tag.text[0] || (known && strcmp(known->text, out->tag.text) == 0))
        return SPW_OK;
    return index_decode(buffer_slice(stored), out, err);
}

spw_status index_read(const s3_session *s, const s3_tag *known, bucket_index *out, spw_error *err) {
    buffer stored = {0};
    spw_status status = SPW_FORMAT;
    for (int reads = 0; status == SPW_FORMAT && reads < READS_OF_DAMAGED; reads++)
        status = read_once(s, known, &stored, out, err);
    buffer_free(&stored);
    return status;
}
