/* Deltas: records, the header, segments and blocks. A delta either gives weights with the digest
 * that it promises, or leaves the base as it was.
 *
 * An input is a byte of options, then pieces: a kind and a blob. Framing, checksums and the
 * compression of the header's table are added here, or no mutation would get past them. */
#include "fuzzing.h"

#include "checkpoint/checkpoint.h"
#include "codec/recode.h"
#include "codec/survey.h"

#include <stdio.h>

enum {
    TO_FOLDER = 1,  /* use spw_apply() too, which is slow */
    WITH_HEADER = 2 /* begin with a sound header, so that mutations go to the segments */
};

/* Kinds from 1 to 3 are the bodies of such records. */
enum {
    RAW_BYTES = 0,
    PLAIN_HEADER = 4, /* flags, the table as a blob, and the side files' frames */
    PIECE_KINDS
};

static const synthetic_tensor tensors[] = {
    {"a", "BF16", TILE_ELEMENTS + 70},
    {"b", "F32", 300},
    {"c", "F8_E5M2", 500},
    {"d", "I64", 40},
    {"e", "F16", 0},
    {"f", "F16", 129},
    {"g", "I8", 3000},
    {"g_scale", "BF16", 3},
    {"h", "I32", 200},
    {"h_scale", "BF16", 1},
};

static model base;
static replica follower;
static buffer sound_header;

static void put_piece(buffer *seed, uint8_t kind, slice body) {
    buffer_put_u8(seed, kind);
    buffer_put_blob(seed, body.data, body.size);
}

static void put_plain_header(buffer *seed, slice body) {
    reader in = reader_of(body);
    buffer plain = {0};
    buffer_put_u8(&plain, read_u8(&in));
    read_slice(&in, body.data[0] & 1 ? sizeof(spw_digest) : 0);
    size_t size = read_varint(&in);
    slice frame = read_slice(&in, read_u32(&in));
    buffer_put_varint(&plain, size);
    assert_int_equal(ZSTD_decompress(buffer_extend(&plain, size), size, frame.data, frame.size),
                     size);
    buffer_put(&plain, in.at, in.left);
    put_piece(seed, PLAIN_HEADER, buffer_slice(&plain));
    buffer_free(&plain);
}

static void add_seeds(const model *from, const model *next, spw_encoding encoding) {
    record_list delta = {0};
    encode_delta(&follower.codec, from, next, encoding, &delta);
    if (!sound_header.size)
        buffer_put(&sound_header, delta.records[0].data, delta.records[0].size);
    for (unsigned options = 0; options <= WITH_HEADER; options++) {
        buffer seed = {0};
        buffer_put_u8(&seed, (uint8_t)options);
        for (size_t i = options == WITH_HEADER; i < delta.count; i++) {
            record_kind kind;
            slice body;
            assert_ok(record_open(buffer_slice(&delta.records[i]), &kind, &body, &test_error));
            if (kind == RECORD_HEADER)
                put_plain_header(&seed, body);
            else
                put_piece(&seed, (uint8_t)kind, body);
        }
        fuzz_add_seed(buffer_slice(&seed));
        buffer_free(&seed);
    }
    record_list_free(&delta);
}

static void add_config(model *weights, const char *name) {
    assert_ok(manifest_add_file(&weights->manifest, name, (slice){(const uint8_t *)"{}", 2},
                                &test_error));
}

void fuzz_set_up(void) {
    synthetic s;
    synthetic_open(&s, tensors, COUNT_OF(tensors), 1);
    add_config(&s.weights, "config.json");
    clone_model(&base, &s.weights);
    assert_ok(checkpoint_save(&base, fuzz_path("base").text, &test_error));
    assert_ok(replica_open(&follower, 1, NULL, &test_error));
    follower.drafts_patches = true;
    assert_ok(replica_load(&follower, &base, &test_error));
    const double shares[] = {0, 0.002, 0.02, 0.1};
    for (size_t i = 0; i < COUNT_OF(shares); i++) {
        synthetic_step(&s, shares[i]);
        add_seeds(&base, &s.weights, SPW_ADAPTIVE);
        if (i == 1)
            add_seeds(&base, &s.weights, SPW_VARINT);
    }
    add_seeds(NULL, &s.weights, SPW_ADAPTIVE);
    memset(s.weights.places[0].memory, 0, s.weights.manifest.tensors[0].bytes);
    add_seeds(&base, &s.weights, SPW_DENSE);
    synthetic_close(&s);

    synthetic_open(&s, (synthetic_tensor[]){{"d", "I64", 40}, {"new", "F4", 6}}, 2, 2);
    add_config(&s.weights, TEMPLATE_FOLDER "/tools.jinja");
    assert_ok(manifest_add_shard(&s.weights.manifest, "m-02.safetensors", "", &test_error));
    s.weights.manifest.tensors[1].shard = 1;
    add_seeds(&base, &s.weights, SPW_ADAPTIVE);
    add_seeds(NULL, &s.weights, SPW_ADAPTIVE);
    synthetic_close(&s);
}

static void pack_header(buffer *record, slice plain) {
    reader in = reader_of(plain);
    const uint8_t flags = read_u8(&in);
    const slice table = read_blob(&in);
    buffer_put_u8(record, flags);
    if (flags & 1)
        buffer_put(record, &follower.digest, sizeof follower.digest);
    buffer_put_varint(record, table.size);
    const size_t room = ZSTD_compressBound(table.size);
    uint8_t *frame = buffer_extend(record, 4 + room);
    const size_t size = ZSTD_compress(frame + 4, room, table.data, table.size, 1);
    element_store(frame, 0, 4, size);
    record->size -= room - size;
    buffer_put(record, in.at, in.left);
}

/* As the hub does for a part that has no base. What cannot be recoded stays as it is. */
static void recode(buffer *record) {
    buffer out = {0};
    if (segment_recode(follower.codec.coders, &base.manifest, &base, SPW_ADAPTIVE, true,
                       buffer_slice(record), &out, &test_error) == SPW_OK) {
        buffer_clear(record);
        buffer_put(record, out.data, out.size);
    }
    buffer_free(&out);
}

static void write_delta(const char *path, unsigned options, bool recoded, reader in) {
    file out;
    buffer record = {0};
    remove(path);
    assert_ok(delta_file_create(&out, path, &test_error));
    if (options & WITH_HEADER)
        assert_ok(file_append(&out, sound_header.data, sound_header.size, &test_error));
    while (in.left) {
        const unsigned kind = read_u8(&in) % PIECE_KINDS;
        /* A length that a mutation made too long takes what is left. */
        const size_t size = read_varint(&in);
        slice piece = read_slice(&in, min_u64(size, in.left));
        if (kind != RAW_BYTES) {
            record_begin(&record, kind == PLAIN_HEADER ? RECORD_HEADER : kind);
            if (kind == PLAIN_HEADER)
                pack_header(&record, piece);
            else
                buffer_put(&record, piece.data, piece.size);
            assert_ok(record_finish(&record, &test_error));
            if (recoded)
                recode(&record);
            piece = buffer_slice(&record);
        }
        assert_ok(file_append(&out, piece.data, piece.size, &test_error));
    }
    buffer_free(&record);
    file_close(&out);
}

/* Returns whether the delta was sound. */
static bool apply_in_ram(const char *path) {
    delta_reader in;
    assert_ok(delta_reader_open(&in, path, &test_error));
    const bool sound = replica_apply_records(&follower, &in, &test_error) == SPW_OK;
    if (sound)
        assert_memory_equal(digest_of(&follower.next).bytes, &follower.stats.digest,
                            sizeof(spw_digest));
    replica_abort(&follower);
    assert_same_weights(&follower.weights, &base);
    delta_reader_close(&in);
    return sound;
}

static spw_status count_entry(void *count, const char *name, spw_error *err) {
    (void)name, (void)err;
    ++*(size_t *)count;
    return SPW_OK;
}

static void apply_to_folder(const char *path, bool sound) {
    const spw_file_options options = {.size = sizeof options, .threads = 1};
    const path_text out = fuzz_path("out");
    spw_digest promised, found;
    if (spw_apply(fuzz_path("base").text, &path, 1, out.text, &options, &promised, &test_error) ==
        SPW_OK) {
        assert_true(sound);
        assert_ok(spw_digest_checkpoint(out.text, &options, &found, &test_error));
        assert_memory_equal(&promised, &found, sizeof found);
        path_remove(out.text);
    }
    size_t entries = 0;
    assert_ok(folder_visit(fuzz_path("").text, count_entry, &entries, &test_error));
    assert_int_equal(entries, 2); /* the base and the delta */
}

void fuzz_one(slice input) {
    reader in = reader_of(input);
    const unsigned options = read_u8(&in);
    const path_text path = fuzz_path("step.delta");
    write_delta(path.text, options, false, in);
    const bool sound = apply_in_ram(path.text);
    if (options & WITH_HEADER) {
        write_delta(path.text, options, true, in);
        assert_int_equal(apply_in_ram(path.text), sound);
        write_delta(path.text, options, false, in);
    }
    delta_survey survey;
    if (survey_delta(path.text, &survey, &test_error) != SPW_OK) {
        assert_false(sound);
        return;
    }
    survey_free(&survey);
    if (options & TO_FOLDER)
        apply_to_folder(path.text, sound);
}
