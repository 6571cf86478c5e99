/* Any two versions of a tensor, cut anywhere: every kernel codes the same bytes, and they decode.
 *
 * An input has a dtype, an encoding, a length, a cut, a pattern that fills the base, and runs of
 * changes. */
#include "fuzzing.h"

#include "base/cpu.h"

/* Enough for three tiles and several of the digest's chunks. */
#define MAX_LENGTH 40000
#define MAX_RUNS 64

static const char *const dtypes[] = {"BF16",    "F16", "F32", "F8_E4M3", "F8_E5M2",
                                     "F8_E8M0", "U8",  "I16", "I32",     "F64"};

static replica follower;

void fuzz_set_up(void) {
    assert_ok(replica_open(&follower, 1, NULL, &test_error));
    seeded random = {1};
    for (size_t i = 0; i < 3 * COUNT_OF(dtypes); i++) {
        buffer seed = {0};
        buffer_put_u8(&seed, (uint8_t)(i / 3));
        buffer_put_u8(&seed, 0);
        buffer_put_u8(&seed, (uint8_t)(i % 3 * 4));
        buffer_put_u32(&seed, 20000);
        buffer_put_u32(&seed, (uint32_t)i * 7);
        buffer_put_u8(&seed, 120);
        seeded_fill(&random, buffer_extend(&seed, 120), 120);
        for (unsigned run = 0; run < 8; run++)
            for (unsigned field = 0; field < 4; field++)
                buffer_put_varint(&seed, 1 + seeded_below(&random, field == 3 ? 3 : 100));
        fuzz_add_seed(buffer_slice(&seed));
        buffer_free(&seed);
    }
}

static void make_base(model *out, const dtype *type, uint64_t length, slice pattern) {
    manifest m = {0};
    assert_ok(manifest_add_shard(&m, DEFAULT_SHARD, "", &test_error));
    assert_ok(manifest_add_tensor(&m, "weight", type, &length, 1, 0, &test_error));
    const uint64_t none = 0;
    assert_ok(manifest_add_tensor(&m, "weight_scale", type, &none, 1, 0, &test_error));
    assert_ok(manifest_seal(&m, &test_error));
    assert_ok(model_allocate(out, &m, NULL, &test_error));
    const size_t size = length * type->width;
    memset(out->places[0].memory, 0, size);
    for (size_t at = 0; pattern.size && at < size; at += pattern.size)
        memcpy(out->places[0].memory + at, pattern.data, min_u64(pattern.size, size - at));
}

/* A run is a start, a stride, a count, and a zigzag number to add. */
static void make_changes(reader *in, uint8_t *data, size_t length, unsigned width) {
    for (unsigned run = 0; in->left && run < MAX_RUNS; run++) {
        uint64_t at = read_varint(in) % length, stride = read_varint(in) % length + 1;
        uint64_t count = read_varint(in), zigzag = read_varint(in);
        for (; count && at < length; count--, at += stride)
            element_store(data, at, width,
                          element_load(data, at, width) + (zigzag >> 1 ^ -(zigzag & 1)));
    }
}

static void use_kernel(isa set) {
    isa_activate(set);
    follower.codec.coders[0].kernel = kernel_active();
}

static void encode_in_two(const model *next, spw_encoding encoding, size_t cut, record_list *out) {
    assert_ok(replica_begin_encoding(&follower, &next->manifest, encoding, record_list_sink(out),
                                     &test_error));
    const tensor_info *tensor = follower.next.manifest.tensors;
    const uint8_t *data = next->places[0].memory;
    assert_ok(encoder_put(follower.encoder, tensor, cut, tensor_length(tensor) - cut,
                          data + cut * tensor->type->width, &test_error));
    assert_ok(encoder_put(follower.encoder, tensor, 0, cut, data, &test_error));
    assert_ok(encoder_finish(follower.encoder, &follower.stats, &test_error));
    assert_same_weights(&follower.next, next);
    replica_abort(&follower);
}

void fuzz_one(slice input) {
    reader in = reader_of(input);
    const dtype *type = dtype_named(dtypes[read_u8(&in) % COUNT_OF(dtypes)]);
    const spw_encoding encoding = read_u8(&in) % (SPW_DENSE + 1);
    /* Most lengths are short, since those run a hundred times as fast. */
    const unsigned halvings = read_u8(&in) % 12;
    const size_t length = (read_u32(&in) % MAX_LENGTH >> halvings) + 1;
    const size_t cut = read_u32(&in) % length;
    model base, next;
    make_base(&base, type, length, read_blob(&in));
    clone_model(&next, &base);
    make_changes(&in, next.places[0].memory, length, type->width);
    assert_ok(replica_load(&follower, &base, &test_error));

    hash128 portable = 0;
    for (isa set = ISA_PORTABLE; set < ISA_COUNT; set++) {
        if (!isa_supported(set))
            continue;
        use_kernel(set);
        record_list delta = {0};
        encode_in_two(&next, encoding, cut, &delta);
        assert_ok(stage_delta(&follower, &delta, &test_error));
        assert_same_weights(&follower.next, &next);
        assert_memory_equal(digest_of(&next).bytes, &follower.stats.digest, sizeof(spw_digest));
        replica_abort(&follower);
        assert_same_weights(&follower.weights, &base);
        hash128 coded = 0;
        for (size_t i = 0; i < delta.count; i++)
            coded += hash_bytes(delta.records[i].data, delta.records[i].size, i);
        portable = set == ISA_PORTABLE ? coded : portable;
        assert_true(coded == portable);
        record_list_free(&delta);
    }
    model_free(&next);
    model_free(&base);
}
