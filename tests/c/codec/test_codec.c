/* Seeded properties of encoding and decoding. */
#include "base/cpu.h"
#include "codec/exponents.h"
#include "codec/kernels/list.h"
#include "deltas.h"
#include "synthetic.h"
#include "testing.h"

static const char *const dtypes[] = {
    "BF16", "F16",     "F32",     "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0",
    "F4",   "F6_E2M3", "F6_E3M2", "BOOL",    "U8",          "I8",      "U16",         "I16",
    "U32",  "I32",     "U64",     "I64",     "F64",         "C64"};
static const double shares[] = {0, 0.0002, 0.01, 0.1, 0.9, 1};

static replica follower;

static int open_follower(void **state) {
    (void)state;
    return replica_open(&follower, 2, NULL, NULL) != SPW_OK;
}

static int close_follower(void **state) {
    (void)state;
    replica_close(&follower);
    return 0;
}

static uint64_t count_changes(const model *base, const model *next) {
    uint64_t changed = 0;
    for (size_t i = 0; i < next->manifest.tensor_count; i++) {
        const tensor_info *tensor = &next->manifest.tensors[i];
        const uint8_t *old = base->places[i].memory, *new = next->places[i].memory;
        for (size_t at = 0; at < tensor_length(tensor); at++)
            WITH_CONSTANT_WIDTH(tensor->type->width, changed += element_load(old, at, WIDTH) !=
                                                                element_load(new, at, WIDTH));
    }
    return changed;
}

static void assert_leads_to(const record_list *delta, const model *base, const model *next) {
    if (base)
        assert_ok(replica_load(&follower, base, &test_error));
    else
        replica_clear(&follower);
    assert_ok(stage_delta(&follower, delta, &test_error));
    replica_commit(&follower);
    assert_same_weights(&follower.weights, next);
    assert_memory_equal(&follower.digest, digest_of(next).bytes, sizeof(spw_digest));
}

static spw_delta_stats round_trip(const model *base, const model *next, spw_encoding encoding) {
    record_list delta = {0};
    spw_delta_stats stats = encode_delta(&follower.codec, base, next, encoding, &delta);
    assert_leads_to(&delta, base, next);
    assert_int_equal(stats.changed, base ? count_changes(base, next) : stats.elements);
    assert_int_equal(follower.stats.changed, stats.changed);
    record_list_free(&delta);
    return stats;
}

static void round_trip_every_way(const synthetic_tensor *tensors, size_t count, double share,
                                 uint64_t seed) {
    synthetic s;
    model base;
    synthetic_open(&s, tensors, count, seed);
    clone_model(&base, &s.weights);
    synthetic_step(&s, share);
    for (spw_encoding encoding = SPW_ADAPTIVE; encoding <= SPW_DENSE; encoding++)
        round_trip(&base, &s.weights, encoding);
    round_trip(NULL, &s.weights, SPW_ADAPTIVE);
    model_free(&base);
    synthetic_close(&s);
}

static void every_dtype_length_share_and_encoding_round_trips(void **state) {
    (void)state;
    seeded random = {1};
    for (size_t i = 0; i < COUNT_OF(dtypes) * COUNT_OF(shares); i++) {
        const char *type = dtypes[i / COUNT_OF(shares)];
        synthetic_tensor tensors[] = {
            {"a", type, 1},
            {"b", type, 0},
            {"c", type, 63},
            {"d", type, 64},
            {"e", type, 65},
            {"f", type, 100 + i * 13},
            {"g", type, TILE_ELEMENTS + seeded_below(&random, 3) - 1},
            {"h", type, 2 * TILE_ELEMENTS + i * 101},
            {"c_scale", "BF16", 1},
            {"h_scale", "BF16", 3},
        };
        for (size_t j = 0; dtype_named(type)->bits < 8 && j < COUNT_OF(tensors); j++)
            tensors[j].elements *= 4;
        round_trip_every_way(tensors, COUNT_OF(tensors), shares[i % COUNT_OF(shares)], i);
    }
}

static void the_largest_blocks_round_trip(void **state) {
    (void)state;
    const char *const widths[] = {"F8_E4M3", "BF16", "F32", "I64", "I8"};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        for (size_t j = 2; j < COUNT_OF(shares); j++) {
            const uint64_t length = block_max_length(dtype_named(widths[i])) + j % 2;
            const synthetic_tensor tensors[] = {{"w", widths[i], length}, {"w_scale", "F32", 1}};
            round_trip_every_way(tensors, 2, shares[j], j);
        }
    }
}

static block only_block(const record_list *delta, const manifest *m) {
    segment_reader segment;
    block b;
    assert_int_equal(delta->count, 3);
    assert_ok(segment_open(&segment, m, buffer_slice(&delta->records[1]), &test_error));
    assert_ok(segment_next(&segment, &b, &test_error));
    assert_false(segment_has_more(&segment));
    return b;
}

/* Each pattern is the old value of one change and the new value of another. The changes lie among
 * random elements, so that the dense encoding does not take over. */
static void all_65536_bf16_patterns_round_trip(void **state) {
    (void)state;
    const uint16_t moves[] = {1, 0xFFFF, 0x80, 0x7FFF, 0x8000, 0x8001};
    synthetic s;
    synthetic_open_bf16(&s, 8 * 65536, 1);
    synthetic_step(&s, 1);
    for (size_t pattern = 0; pattern < 65536; pattern++)
        element_store(s.weights.places[0].memory, 8 * pattern, 2, pattern);
    for (size_t i = 0; i < COUNT_OF(moves); i++) {
        model next;
        clone_model(&next, &s.weights);
        for (size_t pattern = 0; pattern < 65536; pattern++)
            element_store(next.places[0].memory, 8 * pattern, 2, pattern + moves[i]);
        for (spw_encoding encoding = SPW_ADAPTIVE; encoding <= SPW_DENSE; encoding++) {
            record_list delta = {0};
            assert_int_equal(
                encode_delta(&follower.codec, &s.weights, &next, encoding, &delta).changed, 65536);
            assert_int_equal(only_block(&delta, &next.manifest).encoding, encoding + 1);
            assert_leads_to(&delta, &s.weights, &next);
            record_list_free(&delta);
        }
        model_free(&next);
    }
    synthetic_close(&s);
}

/* As when a few rows of an embedding are trained, or one weight flips its sign. */
static void clustered_changes_and_outliers_round_trip(void **state) {
    (void)state;
    seeded random = {2};
    for (unsigned trial = 0; trial < 64; trial++) {
        synthetic s;
        model base;
        synthetic_open(&s, &(synthetic_tensor){"weight", dtypes[trial % 8], 70000}, 1, trial);
        const tensor_info *tensor = s.weights.manifest.tensors;
        uint8_t *data = s.weights.places[0].memory;
        clone_model(&base, &s.weights);
        synthetic_step(&s, 0.3);
        size_t kept = seeded_below(&random, tensor->bytes);
        memcpy(data, base.places[0].memory, kept);
        size_t from = kept + seeded_below(&random, min_u64(9000, tensor->bytes - kept));
        memcpy(data + from, base.places[0].memory + from, tensor->bytes - from);
        for (unsigned i = 0; i < trial % 5; i++)
            data[seeded_below(&random, tensor->bytes)] ^= 0x80;
        round_trip(&base, &s.weights, SPW_ADAPTIVE);
        model_free(&base);
        synthetic_close(&s);
    }
}

static size_t payload_size(const model *base, const model *next, spw_encoding encoding) {
    static uint8_t out[2 * BLOCK_MAX_BYTES];
    const tensor_info *tensor = next->manifest.tensors;
    block b = {.tensor = tensor,
               .length = tensor_length(tensor),
               .may_be_integer = dtype_is_code(tensor->type)};
    range_hasher hasher = hasher_start(tensor, 0, next->places[0].memory, tensor->bytes);
    assert_ok(block_encode(follower.codec.coders, &b, encoding, base->places[0].memory,
                           next->places[0].memory, &hasher, out, &test_error));
    assert_in_range(b.payload.size, 0, block_payload_limit(&b));
    return b.payload.size;
}

static void an_adaptive_block_is_no_larger_than_the_forced_ones(void **state) {
    (void)state;
    seeded random = {3};
    for (unsigned trial = 0; trial < 3 * COUNT_OF(dtypes) * COUNT_OF(shares); trial++) {
        synthetic s;
        model base;
        uint64_t elements = 4 + 4 * seeded_below(&random, trial % 2 ? 10 : 5000);
        synthetic_open(&s, &(synthetic_tensor){"w", dtypes[trial / 3 % COUNT_OF(dtypes)], elements},
                       1, trial);
        const uint64_t bytes = s.weights.manifest.tensor_bytes;
        clone_model(&base, &s.weights);
        synthetic_step(&s, shares[trial / 3 / COUNT_OF(dtypes)]);
        if (trial % 3 == 0)
            memset(s.weights.places[0].memory, 0, seeded_below(&random, bytes));
        size_t adaptive = payload_size(&base, &s.weights, SPW_ADAPTIVE);
        assert_in_range(adaptive, 0, payload_size(&base, &s.weights, SPW_VARINT));
        assert_in_range(adaptive, 0,
                        max_u64(payload_size(&base, &s.weights, SPW_DENSE), bytes / 16));
        model_free(&base);
        synthetic_close(&s);
    }
}

static void a_late_step_takes_under_8_bits_a_change(void **state) {
    (void)state;
    synthetic s;
    model base;
    synthetic_open_bf16(&s, 2 * MIB, 1);
    clone_model(&base, &s.weights);
    synthetic_step(&s, 0.01);
    spw_delta_stats stats = round_trip(&base, &s.weights, SPW_ADAPTIVE);
    assert_in_range(stats.delta_bytes, 1, stats.changed);
    assert_in_range(round_trip(NULL, &base, SPW_ADAPTIVE).delta_bytes, 1,
                    stats.dense_bytes * 72 / 100);
    model_free(&base);
    synthetic_close(&s);
}

static void unrelated_weights_take_at_most_a_hundredth_above_raw(void **state) {
    (void)state;
    for (size_t type = 0; type < COUNT_OF(dtypes); type++) {
        synthetic s;
        model base;
        synthetic_open(&s, &(synthetic_tensor){"weight", dtypes[type], 100000}, 1, type);
        clone_model(&base, &s.weights);
        synthetic_step(&s, 1);
        spw_delta_stats stats = round_trip(&base, &s.weights, SPW_ADAPTIVE);
        assert_in_range(stats.delta_bytes, stats.dense_bytes * 99 / 100,
                        stats.dense_bytes * 101 / 100);
        model_free(&base);
        synthetic_close(&s);
    }
}

/* The sample may be of other data, which gives common symbols the longest codes. */
static void zstd_reads_every_frame_of_exponents(void **state) {
    (void)state;
    static uint8_t plane[BLOCK_MAX_LENGTH], frame[2 * BLOCK_MAX_LENGTH], back[BLOCK_MAX_LENGTH];
    static uint64_t pairs[PAIR_TABLE_ENTRIES];
    const size_t lengths[] = {1024, 1027, 20000, 128 * KIB, 128 * KIB + 1, BLOCK_MAX_LENGTH};
    seeded random = {4};
    unsigned written = 0;
    for (unsigned trial = 0; trial < 240; trial++) {
        const size_t length = lengths[trial % 8 % COUNT_OF(lengths)];
        const size_t highest = trial % 5 ? 1 + seeded_below(&random, 128) : 128;
        const size_t spread = 1 + seeded_below(&random, trial % 3 ? 4 : 129);
        byte_sample sample = {0};
        for (size_t i = 0; i < length; i++) {
            const size_t below = trial % 2 ? trailing_zeros(seeded_next(&random)) * spread / 2
                                           : seeded_below(&random, spread);
            plane[i] = (uint8_t)(highest - min_u64(below, highest));
            sample.counts[trial % 7 ? plane[i] : plane[i] ^ 3] += i < 4096;
        }
        const size_t size = exponents_compress(plane, length, &sample, pairs, frame);
        written += size > 0;
        if (size) {
            assert_int_equal(ZSTD_decompress(back, length, frame, size), length);
            assert_memory_equal(back, plane, length);
        }
        plane[seeded_below(&random, length)] = 129;
        assert_int_equal(exponents_compress(plane, length, &sample, pairs, frame), 0);
    }
    assert_in_range(written, 200, 240);
}

static void an_anchor_is_within_a_hundredth_of_zstd_and_keeps_padding_small(void **state) {
    (void)state;
    static uint8_t exponents[BLOCK_MAX_LENGTH], frame[BLOCK_MAX_LENGTH];
    synthetic s;
    synthetic_open_bf16(&s, BLOCK_MAX_LENGTH, 1);
    uint8_t *data = s.weights.places[0].memory;
    ZSTD_CCtx *zstd = ZSTD_createCCtx();
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_minMatch, 7);
    ZSTD_CCtx_setParameter(zstd, ZSTD_c_hashLog, 6);
    for (size_t i = 0; i < BLOCK_MAX_LENGTH; i++)
        exponents[i] = (uint8_t)(element_load(data, i, 2) >> 7);
    const size_t usual =
        BLOCK_MAX_LENGTH + ZSTD_compress2(zstd, frame, sizeof frame, exponents, sizeof exponents);
    assert_in_range(round_trip(NULL, &s.weights, SPW_ADAPTIVE).delta_bytes, 1, usual * 101 / 100);
    memset(data + BLOCK_MAX_BYTES / 8 * 7, 0, BLOCK_MAX_BYTES / 8);
    assert_in_range(round_trip(NULL, &s.weights, SPW_ADAPTIVE).delta_bytes, 1, usual * 89 / 100);
    ZSTD_freeCCtx(zstd);
    synthetic_close(&s);
}

static void assert_same_records(const record_list *a, const record_list *b) {
    assert_int_equal(a->count, b->count);
    for (size_t i = 0; i < a->count; i++) {
        assert_int_equal(a->records[i].size, b->records[i].size);
        assert_memory_equal(a->records[i].data, b->records[i].data, a->records[i].size);
    }
}

static void the_bytes_depend_on_neither_kernel_nor_threads(void **state) {
    (void)state;
    const synthetic_tensor tensors[] = {{"a", "BF16", 4 * MIB + 77}, {"b", "F16", 70001},
                                        {"c", "F32", 300000},        {"d", "F8_E4M3", 50001},
                                        {"e", "F8_E8M0", 999},       {"f", "I64", 5000}};
    const isa best = isa_active();
    synthetic s;
    model base;
    record_list first = {0};
    synthetic_open(&s, tensors, COUNT_OF(tensors), 1);
    clone_model(&base, &s.weights);
    synthetic_step(&s, 0.02);
    encode_delta(&follower.codec, &base, &s.weights, SPW_ADAPTIVE, &first);
    assert_in_range(first.count, 4, 99);
    for (isa set = ISA_PORTABLE; set < ISA_COUNT; set++) {
        for (unsigned threads = 1; isa_supported(set) && threads <= 5; threads += 4) {
            record_list delta = {0};
            replica_close(&follower);
            isa_activate(set);
            assert_ok(replica_open(&follower, threads, NULL, &test_error));
            encode_delta(&follower.codec, &base, &s.weights, SPW_ADAPTIVE, &delta);
            assert_same_records(&delta, &first);
            assert_leads_to(&delta, &base, &s.weights);
            record_list_free(&delta);
        }
    }
    isa_activate(best);
    record_list_free(&first);
    model_free(&base);
    synthetic_close(&s);
}

#define RANKS 3

/* Cuts fall anywhere, or close together, or on the edges of the digest's chunks. */
static uint64_t draw_length(seeded *random, const tensor_info *tensor, uint64_t first) {
    const uint64_t chunk = CHUNK_BYTES / tensor->type->width;
    const uint64_t choices[] = {seeded_below(random, 3), seeded_below(random, 200),
                                seeded_below(random, 3 * chunk), chunk - first % chunk};
    return min_u64(choices[seeded_below(random, COUNT_OF(choices))], tensor_length(tensor) - first);
}

static void encode_apart(const model *base, const model *next, seeded *random, record_list *out) {
    const encoder_config config = {.codec = &follower.codec,
                                   .next = &next->manifest,
                                   .base = base,
                                   .base_digest = follower.digest,
                                   .sink = record_list_sink(out)};
    encoder *ranks[RANKS];
    for (size_t i = 0; i < RANKS; i++)
        assert_ok(encoder_open(&config, &ranks[i], &test_error));
    assert_ok(encoder_write_header(ranks[0], &test_error));
    for (size_t i = 0; i < next->manifest.tensor_count; i++) {
        const tensor_info *tensor = &next->manifest.tensors[i];
        for (uint64_t first = 0, length; first < tensor_length(tensor); first += length) {
            encoder *rank = ranks[seeded_below(random, RANKS)];
            length = draw_length(random, tensor, first);
            assert_ok(encoder_put(rank, tensor, first, length,
                                  next->places[i].memory + first * tensor->type->width,
                                  &test_error));
            if (seeded_below(random, 3) == 0)
                assert_ok(encoder_flush(rank, &test_error));
        }
    }
    for (size_t i = 0; i < RANKS; i++) {
        assert_ok(encoder_flush(ranks[i], &test_error));
        encoder_close(ranks[i]);
    }
}

static void pieces_encoded_apart_and_shuffled_give_the_same_digest(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 24; seed++) {
        synthetic s;
        model old;
        record_list delta = {0};
        synthetic_open_small(&s, seed);
        clone_model(&old, &s.weights);
        const model *base = seed % 4 ? &old : NULL;
        assert_ok(replica_load(&follower, &old, &test_error));
        synthetic_step(&s, shares[seed % COUNT_OF(shares)]);
        encode_apart(base, &s.weights, &s.random, &delta);
        for (size_t i = delta.count - 1; i > 1; i--) {
            buffer *other = &delta.records[1 + seeded_below(&s.random, i)], moved = *other;
            *other = delta.records[i];
            delta.records[i] = moved;
        }
        buffer trailer = {0};
        const spw_digest whole = digest_of(&s.weights);
        assert_ok(trailer_write(&trailer, &whole, &test_error));
        assert_ok(record_list_sink(&delta).write(&delta, buffer_slice(&trailer), &test_error));
        assert_leads_to(&delta, base, &s.weights);
        buffer_free(&trailer);
        record_list_free(&delta);
        model_free(&old);
        synthetic_close(&s);
    }
}

static void lists_of_any_32_bit_values_round_trip(void **state) {
    (void)state;
    enum {
        MOST = 300
    };
    seeded random = {4};
    for (unsigned trial = 0; trial < 5000; trial++) {
        uint32_t values[MOST], copy[MOST], spare[MOST + 64], found[MOST + 64];
        uint8_t stream[16 * MOST + BITS_SLACK] = {0};
        const size_t count = 1 + seeded_below(&random, MOST);
        const double nonzero = seeded_fraction(&random) * 1.2 - 0.1;
        const uint32_t usual = trial % 3 ? 0 : (uint32_t)seeded_next(&random) >> trial / 3 % 32;
        for (size_t i = 0; i < count; i++) {
            uint32_t value = (uint32_t)seeded_next(&random) >> trial % 32;
            value = seeded_below(&random, 99) ? value : UINT32_MAX >> seeded_below(&random, 4);
            copy[i] = values[i] = seeded_fraction(&random) < nonzero ? value : usual;
        }
        bit_writer out = {.at = stream, .limit = stream + 16 * MOST};
        list_put(&out, copy, count, spare);
        bit_reader in = {.data = stream,
                         .limit = 8 * (size_t)(out.at - stream) + out.pending_count};
        list_get(&in, found, count, &(lookahead){0});
        assert_int_equal(in.position, in.limit);
        assert_memory_equal(found, values, count * sizeof *values);

        in = (bit_reader){.data = stream, .limit = seeded_below(&random, in.limit)};
        list_get(&in, found, count, &(lookahead){0});
        assert_true(bits_failed(&in));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_dtype_length_share_and_encoding_round_trips),
        cmocka_unit_test(the_largest_blocks_round_trip),
        cmocka_unit_test(all_65536_bf16_patterns_round_trip),
        cmocka_unit_test(clustered_changes_and_outliers_round_trip),
        cmocka_unit_test(an_adaptive_block_is_no_larger_than_the_forced_ones),
        cmocka_unit_test(a_late_step_takes_under_8_bits_a_change),
        cmocka_unit_test(unrelated_weights_take_at_most_a_hundredth_above_raw),
        cmocka_unit_test(zstd_reads_every_frame_of_exponents),
        cmocka_unit_test(an_anchor_is_within_a_hundredth_of_zstd_and_keeps_padding_small),
        cmocka_unit_test(the_bytes_depend_on_neither_kernel_nor_threads),
        cmocka_unit_test(pieces_encoded_apart_and_shuffled_give_the_same_digest),
        cmocka_unit_test(lists_of_any_32_bit_values_round_trip),
    };
    return cmocka_run_group_tests(tests, open_follower, close_follower);
}
