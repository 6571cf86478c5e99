/* What a store may answer: an index, a listing or an error. */
#include "bucket/rebuild.h"
#include "bucket/s3_xml.h"
#include "fuzzing.h"

#include <zstd.h>

static spw_status take_key(void *context, const char *key, spw_error *err) {
    (void)context, (void)err;
    uint64_t id, part;
    part_key_parse(key, &id, &part);
    return SPW_OK;
}

static void use(bucket_index *index) {
    bucket_contents *c = &index->contents;
    const int64_t newest = contents_newest(c);
    assert_true(newest == SPW_NO_VERSION || contents_chain(c, newest).start);
    rebuild_check(c, 3, NULL);
    assert_ok(contents_retire(c, &(bucket_needs){.hub = &(catalog){0}}, 1, &test_error));
    contents_drop_retired(c, 1);
    assert_true(newest == SPW_NO_VERSION || contents_chain(c, newest).start);
}

/* The input is the index's text, since few changes to its stored form would pass the checksum. */
void fuzz_one(slice input) {
    buffer stored = {0};
    bucket_index index = {0};
    assert_non_null(buffer_extend(&stored, ZSTD_compressBound(input.size)));
    stored.size = ZSTD_compress(stored.data, stored.size, input.data, input.size, 1);
    if (index_decode(buffer_slice(&stored), &index, NULL) == SPW_OK)
        use(&index);
    index_free(&index);
    s3_xml_read_page(input, take_key, NULL, &(s3_page){0}, NULL);
    buffer_clear(&stored);
    buffer_put(&stored, input.data, input.size);
    buffer_put_u8(&stored, 0);
    s3_xml_read_error((const char *)stored.data);
    buffer_free(&stored);
}

void fuzz_set_up(void) {
    static const char page[] =
        "<ListBucketResult><IsTruncated>true</IsTruncated><Contents><Key>00000000000000ff.1</Key></"
        "Contents>"
        "<NextContinuationToken>a</NextContinuationToken><Code>b</Code></ListBucketResult>";
    fuzz_add_seed((slice){(const uint8_t *)page, sizeof page - 1});
    bucket_index index = {.secrets = json_object()};
    const parcel_kind kinds[] = {PARCEL_ANCHOR, PARCEL_DELTA, PARCEL_CUMULATIVE, PARCEL_DELTA};
    for (int64_t i = 0; i < (int64_t)COUNT_OF(kinds); i++)
        assert_ok(contents_add(&index.contents,
                               &(bucket_file){1, kinds[i], 1, .entry.version.number = i},
                               &test_error));
    buffer stored = {0};
    uint8_t text[4096];
    assert_ok(index_encode(&index, &stored, &test_error));
    fuzz_add_seed((slice){text, ZSTD_decompress(text, sizeof text, stored.data, stored.size)});
    buffer_free(&stored);
    index_free(&index);
}
