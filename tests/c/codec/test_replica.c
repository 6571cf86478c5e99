/* A replica's steps commit or leave no trace, and its patches bring an engine along. */
#include "codec/coverage.h"
#include "codec/patch.h"
#include "deltas.h"
#include "synthetic.h"
#include "testing.h"

#include <stdlib.h>

typedef struct {
    synthetic trainer;
    replica follower;
    record_list delta;
    model engine; /* at first, the weights that the follower starts with */
    patch owed;
} scene;

static int open_scene(void **state) {
    scene *s = *state = calloc(1, sizeof *s);
    if (!s)
        return 1;
    synthetic_open_small(&s->trainer, 1);
    clone_model(&s->engine, &s->trainer.weights);
    assert_ok(replica_open(&s->follower, 3, NULL, &test_error));
    assert_ok(replica_load(&s->follower, &s->engine, &test_error));
    patch_mark_written(&s->owed, &s->engine.manifest);
    return 0;
}

static int open_drafting_scene(void **state) {
    int failed = open_scene(state);
    if (!failed)
        ((scene *)*state)->follower.drafts_patches = true;
    return failed;
}

static int close_scene(void **state) {
    scene *s = *state;
    patch_free(&s->owed);
    model_free(&s->engine);
    record_list_free(&s->delta);
    replica_close(&s->follower);
    synthetic_close(&s->trainer);
    free(s);
    return 0;
}

static void encode_towards(scene *s, const model *next, spw_encoding encoding) {
    record_list_free(&s->delta);
    encode_delta(&s->follower.codec, &s->follower.weights, next, encoding, &s->delta);
}

static void train(scene *s, double share, spw_encoding encoding) {
    synthetic_step(&s->trainer, share);
    encode_towards(s, &s->trainer.weights, encoding);
}

static void assert_abort_restores(scene *s) {
    replica_abort(&s->follower);
    assert_true(s->follower.holds_weights);
    assert_same_weights(&s->follower.weights, &s->engine);
    assert_memory_equal(&s->follower.digest, digest_of(&s->engine).bytes, sizeof(spw_digest));
}

/* Feeds the delta to a step whose journal may take only `budget` bytes of RAM. */
static spw_status stage_within(scene *s, uint64_t budget) {
    replica *r = &s->follower;
    assert_int_equal(s->delta.count, 3);
    assert_ok(replica_begin_applying(r, buffer_slice(&s->delta.records[0]), &test_error));
    r->undo.ram_left = budget;
    slice segment = buffer_slice(&s->delta.records[1]);
    TRY(applier_feed(r->applier, &segment, 1, &test_error));
    return replica_check_applied(r, NULL, &test_error);
}

static void abort_restores_a_whole_step_from_ram_or_disk(void **state) {
    scene *s = *state;
    const double shares[] = {0.01, 0.3, 1};
    const uint64_t budgets[] = {0, 5000, UINT64_MAX};
    for (size_t i = 0; i < 3 * COUNT_OF(shares); i++) {
        train(s, shares[i / 3], (spw_encoding)(i % 3));
        for (size_t j = 0; j < COUNT_OF(budgets); j++) {
            assert_ok(stage_within(s, budgets[j]));
            assert_int_equal(s->follower.undo.scratch.size > 0, budgets[j] != UINT64_MAX);
            assert_same_weights(&s->follower.next, &s->trainer.weights);
            assert_abort_restores(s);
        }
    }
}

static void abort_restores_after_a_damaged_block(void **state) {
    scene *s = *state;
    unsigned malformed = 0, mismatched = 0;
    for (spw_encoding encoding = SPW_ADAPTIVE; encoding <= SPW_DENSE; encoding++) {
        train(s, 0.01, encoding);
        buffer *segment = &s->delta.records[1];
        for (unsigned trial = 0; trial < 100; trial++) {
            uint64_t at = seeded_below(&s->trainer.random, segment->size - RECORD_FRAME_BYTES);
            uint8_t flip = (uint8_t)(1U << trial % 8);
            segment->data[RECORD_HEAD_BYTES + at] ^= flip;
            reseal_record(segment);
            spw_status status = stage_within(s, trial % 2 ? 0 : UINT64_MAX);
            malformed += status == SPW_FORMAT;
            mismatched += status == SPW_MISMATCH;
            if (status == SPW_OK) /* the bit was padding */
                assert_same_weights(&s->follower.next, &s->trainer.weights);
            assert_abort_restores(s);
            segment->data[RECORD_HEAD_BYTES + at] ^= flip;
        }
    }
    assert_true(malformed > 10 && mismatched > 10);
}

static void a_journal_that_cannot_spill_fails_the_step_and_keeps_the_weights(void **state) {
    scene *s = *state;
    s->follower.scratch_folder = "no such folder";
    train(s, 0.01, SPW_ADAPTIVE);
    assert_fails(stage_within(s, 5000), SPW_IO, "no such folder");
    assert_abort_restores(s);
}

static void a_wrong_base_or_drifted_weights_are_refused(void **state) {
    scene *s = *state;
    train(s, 0.01, SPW_ADAPTIVE);
    s->follower.weights.places[0].memory[1000] ^= 1;
    assert_fails(stage_delta(&s->follower, &s->delta, &test_error), SPW_MISMATCH, "came out wrong");
    replica_abort(&s->follower);
    s->follower.weights.places[0].memory[1000] ^= 1;
    assert_abort_restores(s);

    assert_ok(stage_delta(&s->follower, &s->delta, &test_error));
    replica_commit(&s->follower);
    assert_fails(stage_delta(&s->follower, &s->delta, &test_error), SPW_MISMATCH, "wrong base");
    assert_same_weights(&s->follower.weights, &s->trainer.weights);
    replica_clear(&s->follower);
    assert_fails(stage_delta(&s->follower, &s->delta, &test_error), SPW_MISMATCH, "empty model");
}

static void abort_restores_after_an_anchor_with_other_tensors(void **state) {
    scene *s = *state;
    const synthetic_tensor tensors[] = {
        {"embed.weight", "BF16", 200000}, {"layer.bias", "F16", 1000}, {"new", "BF16", 300000}};
    synthetic other;
    synthetic_open(&other, tensors, COUNT_OF(tensors), 2);
    encode_delta(&s->follower.codec, NULL, &other.weights, SPW_ADAPTIVE, &s->delta);
    assert_ok(stage_delta(&s->follower, &s->delta, &test_error));
    assert_same_weights(&s->follower.next, &other.weights);
    assert_abort_restores(s);
    synthetic_close(&other);
}

static encoder *begin_encoding(scene *s, spw_encoding encoding) {
    record_list_free(&s->delta);
    assert_ok(replica_begin_encoding(&s->follower, &s->trainer.weights.manifest, encoding,
                                     record_list_sink(&s->delta), &test_error));
    return s->follower.encoder;
}

static void an_encoding_step_can_be_aborted_or_committed(void **state) {
    scene *s = *state;
    replica *r = &s->follower;
    for (unsigned i = 0; i < 4; i++) {
        synthetic_step(&s->trainer, 0.05);
        assert_ok(encoder_put_model(begin_encoding(s, i % 3), &s->trainer.weights, &test_error));
        assert_ok(encoder_finish(r->encoder, &r->stats, &test_error));
        assert_same_weights(&r->next, &s->trainer.weights);
        if (i < 3)
            assert_abort_restores(s);
    }
    replica_commit(r);
    assert_same_weights(&r->weights, &s->trainer.weights);
    assert_memory_equal(&r->digest, digest_of(&r->weights).bytes, sizeof(spw_digest));
    assert_ok(replica_load(r, &s->engine, &test_error));
    assert_ok(stage_delta(r, &s->delta, &test_error));
    assert_same_weights(&r->next, &s->trainer.weights);
}

static void an_encoder_takes_each_element_exactly_once(void **state) {
    scene *s = *state;
    synthetic_step(&s->trainer, 0.05);
    const uint8_t *data = s->trainer.weights.places[0].memory;
    encoder *e = begin_encoding(s, SPW_ADAPTIVE);
    const tensor_info *tensor = s->follower.next.manifest.tensors;
    assert_ok(encoder_put(e, tensor, 0, 1000, data, &test_error));
    assert_fails(encoder_put(e, tensor, 999, 10, data, &test_error), SPW_FORMAT, "given twice");
    assert_fails(encoder_put(e, tensor, 1000, UINT64_MAX, data, &test_error), SPW_INVALID,
                 "outside");
    assert_fails(encoder_finish(e, &s->follower.stats, &test_error), SPW_FORMAT, "is missing");
    assert_abort_restores(s);
}

static void scattered_pieces_are_limited(void **state) {
    scene *s = *state;
    coverage covered;
    block b = {.tensor = s->engine.manifest.tensors, .length = 1};
    assert_ok(coverage_open(&covered, &s->engine.manifest, &test_error));
    for (; b.first < 2 * MAX_OPEN_RANGES; b.first += 2)
        assert_ok(coverage_add(&covered, &b, &test_error));
    assert_fails(coverage_add(&covered, &b, &test_error), SPW_FORMAT, "more pieces than the limit");
    assert_ok(
        coverage_add(&covered, &(block){.tensor = b.tensor, .first = 1, .length = 1}, &test_error));
    assert_ok(coverage_add(&covered, &b, &test_error));
    coverage_close(&covered);
}

static void follow(scene *s, uint64_t budget) {
    assert_ok(stage_within(s, budget));
    patch_add_step(&s->owed, &s->follower);
    replica_commit(&s->follower);
}

typedef struct {
    size_t whole, elements;
} written;

static void write_changes(const tensor_patch *p, const tensor_info *tensor, uint8_t *data) {
    const unsigned width = tensor->type->width;
    assert_int_equal((uintptr_t)p->values % width, 0);
    for (size_t i = 0; i < p->count; i++) {
        assert_in_range(p->indices[i], i ? p->indices[i - 1] + 1 : 0, tensor_length(tensor) - 1);
        memcpy(data + (size_t)p->indices[i] * width, p->values + i * width, width);
    }
}

/* Does what an engine would, and checks that it then has the follower's weights. */
static written catch_up(scene *s) {
    const model *wanted = &s->follower.weights;
    written done = {0};
    model next;
    clone_model(&next, wanted);
    for (size_t i = 0; i < next.manifest.tensor_count; i++) {
        const tensor_info *tensor = &next.manifest.tensors[i];
        const tensor_patch p = patch_of_tensor(&s->owed, i);
        done.whole += p.whole;
        if (p.whole)
            continue;
        const tensor_info *old = manifest_tensor_like(&s->engine.manifest, tensor);
        assert_non_null(old);
        memcpy(next.places[i].memory, model_place(&s->engine, old)->memory, tensor->bytes);
        write_changes(&p, tensor, next.places[i].memory);
        done.elements += p.count;
    }
    assert_same_weights(&next, wanted);
    model_free(&s->engine);
    s->engine = next;
    patch_mark_written(&s->owed, &wanted->manifest);
    return done;
}

static void a_patch_holds_exactly_one_steps_changes(void **state) {
    scene *s = *state;
    for (unsigned i = 0; i < 4; i++) {
        train(s, i < 3 ? 0.01 : 0, i % 3);
        follow(s, UINT64_MAX);
        written done = catch_up(s);
        assert_int_equal(done.whole, 0);
        assert_int_equal(done.elements, s->follower.stats.changed);
    }
}

static size_t count_drafts(const journal *j) {
    size_t drafts = 0;
    for (size_t i = 0; i < j->count; i++)
        drafts += j->entries[i].draft != NULL;
    return drafts;
}

static void drafts_are_used_as_far_as_there_is_room(void **state) {
    scene *s = *state;
    replica *r = &s->follower;
    /* Three blocks, of which none, one and all have room. */
    synthetic_close(&s->trainer);
    synthetic_open_bf16(&s->trainer, 3 * BLOCK_MAX_LENGTH, 2);
    assert_ok(replica_load(r, &s->trainer.weights, &test_error));
    patch_free(&s->owed);
    catch_up(s);
    const uint64_t rooms[] = {0, BLOCK_MAX_LENGTH * 6 / 100 * 3 / 2, UINT64_MAX};
    const size_t made[] = {0, 1, 3}, left_unused[] = {0, 1, 0};
    for (size_t i = 0; i < COUNT_OF(rooms); i++) {
        train(s, 0.01, SPW_ADAPTIVE);
        assert_ok(replica_begin_applying(r, buffer_slice(&s->delta.records[0]), &test_error));
        r->undo.draft_room = rooms[i];
        slice segment = buffer_slice(&s->delta.records[1]);
        assert_ok(applier_feed(r->applier, &segment, 1, &test_error));
        assert_ok(replica_check_applied(r, NULL, &test_error));
        assert_int_equal(count_drafts(&r->undo), made[i]);
        patch_add_step(&s->owed, r);
        assert_int_equal(count_drafts(&r->undo), left_unused[i]);
        replica_commit(r);
        assert_int_equal(catch_up(s).elements, r->stats.changed);
    }
}

static void a_patch_merges_the_steps_that_an_engine_missed(void **state) {
    scene *s = *state;
    uint64_t changes = 0;
    for (unsigned i = 0; i < 6; i++) {
        train(s, i % 3 == 2 ? 0 : 0.01, SPW_ADAPTIVE);
        follow(s, UINT64_MAX);
        changes += s->follower.stats.changed;
    }
    written done = catch_up(s);
    assert_int_equal(done.whole, 0);
    assert_in_range(done.elements, changes / 2, changes - 1);
}

static void what_is_dense_spilled_or_unknown_goes_whole_and_stays_so(void **state) {
    scene *s = *state;
    const size_t all = s->engine.manifest.tensor_count, not_empty = all - 1;
    for (unsigned cause = 0; cause < 3; cause++) {
        if (cause == 0)
            patch_free(&s->owed);
        train(s, cause == 2 ? 1 : 0.02, SPW_ADAPTIVE);
        follow(s, cause == 1 ? 0 : UINT64_MAX);
        train(s, 0, SPW_ADAPTIVE);
        follow(s, UINT64_MAX);
        assert_int_equal(catch_up(s).whole, cause == 0 ? all : not_empty);
    }
}

static void a_patch_follows_tensors_that_appear_vanish_and_move(void **state) {
    scene *s = *state;
    const synthetic_tensor tensors[] = {{"a", "F4", 2000},
                                        {"b", "BF16", 100},
                                        {"embed.weight", "BF16", 200000},
                                        {"layer.bias", "F32", 999}};
    train(s, 0.01, SPW_ADAPTIVE);
    follow(s, UINT64_MAX);
    synthetic other;
    synthetic_open(&other, tensors, COUNT_OF(tensors), 2);
    memcpy(other.weights.places[2].memory, s->trainer.weights.places[0].memory, 400000);
    encode_towards(s, &other.weights, SPW_ADAPTIVE);
    follow(s, UINT64_MAX);
    written done = catch_up(s);
    assert_true(done.whole == 3 && done.elements > 0);

    /* An engine cannot index half a byte. */
    other.weights.places[0].memory[7] ^= 1;
    encode_towards(s, &other.weights, SPW_ADAPTIVE);
    follow(s, UINT64_MAX);
    assert_int_equal(catch_up(s).whole, 1);
    synthetic_close(&other);
}

#define IN_SCENE(test) cmocka_unit_test_setup_teardown(test, open_scene, close_scene)
#define DRAFTING(test) {#test ", with drafts", test, open_drafting_scene, close_scene, NULL}

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_SCENE(abort_restores_a_whole_step_from_ram_or_disk),
        IN_SCENE(abort_restores_after_a_damaged_block),
        IN_SCENE(a_journal_that_cannot_spill_fails_the_step_and_keeps_the_weights),
        IN_SCENE(a_wrong_base_or_drifted_weights_are_refused),
        IN_SCENE(abort_restores_after_an_anchor_with_other_tensors),
        IN_SCENE(an_encoding_step_can_be_aborted_or_committed),
        IN_SCENE(an_encoder_takes_each_element_exactly_once),
        IN_SCENE(scattered_pieces_are_limited),
        IN_SCENE(a_patch_holds_exactly_one_steps_changes),
        IN_SCENE(a_patch_merges_the_steps_that_an_engine_missed),
        IN_SCENE(what_is_dense_spilled_or_unknown_goes_whole_and_stays_so),
        IN_SCENE(a_patch_follows_tensors_that_appear_vanish_and_move),
        IN_SCENE(drafts_are_used_as_far_as_there_is_room),
        DRAFTING(abort_restores_after_a_damaged_block),
        DRAFTING(a_journal_that_cannot_spill_fails_the_step_and_keeps_the_weights),
        DRAFTING(a_patch_holds_exactly_one_steps_changes),
        DRAFTING(a_patch_merges_the_steps_that_an_engine_missed),
        DRAFTING(what_is_dense_spilled_or_unknown_goes_whole_and_stays_so),
        DRAFTING(a_patch_follows_tensors_that_appear_vanish_and_move),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
