/* What is written or hashed a slice at a time is of one version, whatever steps come in between. */
#include "base/text.h"
#include "codec/gradual.h"
#include "deltas.h"
#include "net/strong_hash.h"
#include "synthetic.h"
#include "testing.h"

#include <stdio.h>
#include <unistd.h>

/* The first takes two slices. */
static const synthetic_tensor tensors[] = {
    {"a", "BF16", 9000001}, {"b", "F32", 5000}, {"c", "I64", 70}, {"empty", "BF16", 0}};

static synthetic trained;
static replica held;
static model wanted;
static record_list written;
static char base_path[64];
static gradual_config config;

static int set_up(void **state) {
    (void)state;
    synthetic_open(&trained, tensors, COUNT_OF(tensors), 1);
    assert_ok(replica_open(&held, 2, NULL, &test_error));
    assert_ok(replica_load(&held, &trained.weights, &test_error));
    snprintf(base_path, sizeof base_path, "/tmp/sparrow-gradual-%d", (int)getpid());
    config = (gradual_config){.replica = &held, .sink = record_list_sink(&written)};
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    record_list_free(&written);
    model_free(&wanted);
    replica_close(&held);
    synthetic_close(&trained);
    path_remove(base_path);
    return 0;
}

static void move_to(const model *next) {
    record_list delta = {0};
    encode_delta(&held.codec, &held.weights, next, SPW_ADAPTIVE, &delta);
    assert_ok(stage_delta(&held, &delta, &test_error));
    replica_commit(&held);
    record_list_free(&delta);
}

static void step(double share) {
    synthetic_step(&trained, share);
    move_to(&trained.weights);
}

static void use_as_base(const model *base) {
    spw_delta_stats stats;
    assert_ok(encode_to_file((encoder_config){.codec = &held.codec, .next = &base->manifest}, base,
                             base_path, &stats, &test_error));
    config.base = base_path;
    config.base_digest = stats.digest;
}

/* A step comes before each slice, and `share` of one makes a journal that spills to disk. */
static void write_while_stepping(double share) {
    gradual_writer *w;
    clone_model(&wanted, &held.weights);
    assert_ok(gradual_open(&config, &w, &test_error));
    for (bool finished = false; !finished; share = 0.01) {
        step(share);
        assert_ok(gradual_continue(w, &finished, &test_error));
    }
    gradual_close(w);
    assert_int_equal(held.history.count, 0);
}

static void an_anchor_has_the_encoders_own_bytes(void **state) {
    (void)state;
    record_list plain = {0};
    write_while_stepping(1);
    encode_delta(&held.codec, NULL, &wanted, SPW_ADAPTIVE, &plain);
    assert_int_equal(written.count, plain.count);
    for (size_t i = 0; i < plain.count; i++) {
        assert_int_equal(written.records[i].size, plain.records[i].size);
        assert_memory_equal(written.records[i].data, plain.records[i].data, plain.records[i].size);
    }
    record_list_free(&plain);
}

static void a_cumulative_delta_leads_from_a_base_with_other_tensors(void **state) {
    (void)state;
    const synthetic_tensor others[] = {tensors[0], {"b", "F32", 4000}, {"gone", "F32", 10}};
    synthetic base;
    synthetic_open(&base, others, COUNT_OF(others), 1);
    use_as_base(&base.weights);
    step(0.03);
    write_while_stepping(0.01);
    assert_ok(replica_load(&held, &base.weights, &test_error));
    assert_ok(stage_delta(&held, &written, &test_error));
    assert_true(held.stats.delta_bytes < held.stats.dense_bytes / 20);
    replica_commit(&held);
    assert_same_weights(&held.weights, &wanted);
    synthetic_close(&base);
}

static void a_damaged_base_or_other_tensors_end_the_writer(void **state) {
    (void)state;
    gradual_writer *w;
    bool finished = false;
    spw_status status = SPW_OK;
    use_as_base(&trained.weights);
    config.base_digest.bytes[0] ^= 1;
    assert_ok(gradual_open(&config, &w, &test_error));
    while (status == SPW_OK && !finished)
        status = gradual_continue(w, &finished, &test_error);
    assert_fails(status, SPW_FORMAT, "other weights");
    gradual_close(w);

    synthetic other;
    synthetic_open_small(&other, 2);
    assert_ok(gradual_open(&config, &w, &test_error));
    move_to(&other.weights);
    assert_fails(gradual_continue(w, &finished, &test_error), SPW_CANCELLED, "replaced");
    gradual_close(w);
    synthetic_close(&other);
}

static void a_strong_hash_is_of_the_weights_when_it_began(void **state) {
    (void)state;
    sha256 before, after;
    strong_hasher h;
    assert_ok(strong_hash_of(&held, &before, &test_error));
    assert_ok(strong_hasher_open(&h, &held, &test_error));
    for (bool finished = false; !finished;) {
        step(0.01);
        assert_false(history_is_full(&held.history));
        assert_ok(strong_hasher_continue(&h, &finished, &test_error));
    }
    step(1);
    assert_true(history_is_full(&held.history));
    strong_hasher_close(&h);
    assert_ok(strong_hash_of(&held, &after, &test_error));
    assert_true(sha256_equal(&h.hash, &before) && !sha256_equal(&after, &before));
    held.weights.places[0].memory[held.weights.manifest.tensors[0].bytes - 1] ^= 1;
    assert_ok(strong_hash_of(&held, &before, &test_error));
    assert_false(sha256_equal(&after, &before));
}

/* The value was worked out from docs/internals/protocol.md, with Python's hashlib. */
static void the_strong_hash_is_as_specified(void **state) {
    (void)state;
    manifest m = {0};
    assert_ok(manifest_add_shard(&m, DEFAULT_SHARD, "", &test_error));
    assert_ok(
        manifest_add_tensor(&m, "w", dtype_named("U8"), &(uint64_t){600000}, 1, 0, &test_error));
    assert_ok(manifest_add_file(&m, "config.json", (slice){(const uint8_t *)"{}", 2}, &test_error));
    assert_ok(manifest_seal(&m, &test_error));
    assert_ok(replica_begin_filling(&held, &m, &test_error));
    memset(held.weights.places[0].memory, 7, 600000);
    assert_ok(replica_end_filling(&held, &test_error));
    sha256 hash;
    char hex[2 * sizeof hash + 1];
    assert_ok(strong_hash_of(&held, &hash, &test_error));
    hex_encode(hash.bytes, sizeof hash, hex);
    assert_string_equal(hex, "b2b01a8b0a3b8db3418d8e0a68fecc13d2c457c69217c36a0a644f73c9317c74");
}

int main(void) {
#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
    const struct CMUnitTest tests[] = {
        TEST(an_anchor_has_the_encoders_own_bytes),
        TEST(a_cumulative_delta_leads_from_a_base_with_other_tensors),
        TEST(a_damaged_base_or_other_tensors_end_the_writer),
        TEST(the_strong_hash_is_as_specified),
        TEST(a_strong_hash_is_of_the_weights_when_it_began),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
