/* Checkpoints and deltas as files, for what the command cannot reach. */
#include "checkpoint/checkpoint.h"
#include "deltas.h"
#include "synthetic.h"
#include "testing.h"

#include <stdlib.h>
#include <unistd.h>

static char folder[] = "/tmp/sparrow-test-XXXXXX";
static const char *const chain[] = {"anchor.delta", "step.delta"};
static synthetic trainer;

static int save_two_versions(void **state) {
    (void)state;
    if (!mkdtemp(folder) || chdir(folder) != 0)
        return 1;
    synthetic_open_small(&trainer, 1);
    assert_ok(checkpoint_save(&trainer.weights, "base", &test_error));
    synthetic_step(&trainer, 0.01);
    assert_ok(checkpoint_save(&trainer.weights, "next", &test_error));
    assert_ok(spw_diff(NULL, "base", chain[0], NULL, NULL, &test_error));
    assert_ok(spw_diff("base", "next", chain[1], NULL, NULL, &test_error));
    return 0;
}

static int remove_folder(void **state) {
    (void)state;
    synthetic_close(&trainer);
    path_remove(folder);
    return 0;
}

static void an_anchor_and_its_deltas_need_no_base(void **state) {
    (void)state;
    spw_digest digest;
    model rebuilt;
    assert_fails(spw_apply(NULL, chain + 1, 1, "rebuilt", NULL, NULL, &test_error), SPW_MISMATCH,
                 "needs a base");
    assert_ok(spw_apply(NULL, chain, 2, "rebuilt", NULL, &digest, &test_error));
    assert_memory_equal(&digest, digest_of(&trainer.weights).bytes, sizeof digest);
    assert_ok(checkpoint_open(&rebuilt, "rebuilt", NULL, &test_error));
    assert_same_weights(&rebuilt, &trainer.weights);
    assert_true(manifest_same_layout(&rebuilt.manifest, &trainer.weights.manifest));
    model_free(&rebuilt);
}

static spw_status count_entry(void *count, const char *name, spw_error *err) {
    (void)name, (void)err;
    ++*(size_t *)count;
    return SPW_OK;
}

static size_t entries_in(const char *path) {
    size_t count = 0;
    assert_ok(folder_visit(path, count_entry, &count, &test_error));
    return count;
}

typedef struct {
    unsigned reports_left;
    uint64_t done, total;
} watcher;

static int watch(void *user, uint64_t done, uint64_t total) {
    watcher *w = user;
    assert_in_range(done, w->done, total);
    w->done = done;
    w->total = total;
    return w->reports_left-- == 0;
}

static spw_status call(unsigned which, const spw_file_options *options) {
    spw_digest digest;
    if (which == 0)
        return spw_digest_checkpoint("base", options, &digest, &test_error);
    if (which == 1)
        return spw_diff("base", "next", "out", options, NULL, &test_error);
    if (which == 2)
        return spw_apply("base", chain + 1, 1, "out", options, NULL, &test_error);
    return spw_apply("base", chain, 2, "out", options, NULL, &test_error);
}

static void progress_reaches_its_total_and_cancelling_anywhere_leaves_nothing(void **state) {
    (void)state;
    const size_t files = entries_in("."), descriptors = entries_in("/proc/self/fd");
    for (unsigned which = 0; which < 4; which++) {
        watcher w = {0};
        const spw_file_options options = {.size = sizeof options, .progress = watch, .user = &w};
        unsigned reports = 0;
        for (spw_status status; (status = call(which, &options)) != SPW_OK;) {
            assert_int_equal(status, SPW_CANCELLED);
            assert_int_equal(entries_in("."), files);
            w = (watcher){.reports_left = ++reports};
        }
        assert_true(reports > 0 && w.total > 0);
        assert_int_equal(w.done, w.total);
        assert_int_equal(entries_in("/proc/self/fd"), descriptors);
        path_remove("out");
    }
}

static void wrong_arguments_are_refused_with_or_without_an_error_to_fill(void **state) {
    (void)state;
    const spw_file_options unsized = {0}, unknown = {.size = sizeof unknown, .encoding = 3};
    assert_fails(call(0, &unsized), SPW_INVALID, "size");
    assert_fails(call(1, &unknown), SPW_INVALID, "no encoding");
    assert_int_equal(spw_diff("base", NULL, "out", NULL, NULL, NULL), SPW_INVALID);
    assert_int_equal(spw_diff("base", "next", "", NULL, NULL, NULL), SPW_INVALID);
    assert_int_equal(spw_apply("base", chain, 0, "out", NULL, NULL, NULL), SPW_INVALID);
    assert_int_equal(spw_apply("next", chain + 1, 1, "out", NULL, NULL, NULL), SPW_MISMATCH);
    assert_false(path_exists("out"));
}

static void create_huge(model *out, uint64_t length) {
    manifest m = {0};
    assert_ok(manifest_add_shard(&m, DEFAULT_SHARD, "", &test_error));
    assert_ok(manifest_add_tensor(&m, "weight", dtype_named("BF16"), &length, 1, 0, &test_error));
    assert_ok(manifest_seal(&m, &test_error));
    assert_ok(checkpoint_create(out, &m, "huge", true, &test_error));
    assert_ok(file_truncate(out->files, out->places[0].offset + 2 * length, &test_error));
    manifest_free(&m);
}

/* Only the ranges around them are coded, in a sparse file. `make test-large` codes all of it. */
static void changes_at_elements_2_to_the_31_and_32_land_there(void **state) {
    (void)state;
    enum {
        SPAN = 1000
    };
    model huge;
    codec c;
    create_huge(&huge, 4 * GIB + SPAN);
    assert_ok(codec_open(&c, 1, &test_error));
    for (uint64_t middle = 2 * GIB; middle <= 4 * GIB; middle *= 2) {
        uint16_t values[2 * SPAN] = {[SPAN - 1] = 1, [SPAN] = (uint16_t)(middle / GIB)};
        uint16_t found[2 * SPAN];
        record_list delta = {0};
        encoder *e;
        applier *a;
        const encoder_config encoding = {
            .codec = &c, .next = &huge.manifest, .base = &huge, .sink = record_list_sink(&delta)};
        assert_ok(encoder_open(&encoding, &e, &test_error));
        assert_ok(encoder_put(e, huge.manifest.tensors, middle - SPAN, 2 * SPAN,
                              (const uint8_t *)values, &test_error));
        assert_ok(encoder_flush(e, &test_error));
        encoder_close(e);

        const slice segment = buffer_slice(&delta.records[0]);
        assert_ok(applier_open(&(applier_config){.codec = &c, .base = &huge, .target = &huge}, &a,
                               &test_error));
        assert_ok(applier_feed(a, &segment, 1, &test_error));
        applier_close(a);
        assert_ok(file_read(huge.files, huge.places[0].offset + 2 * (middle - SPAN), found,
                            sizeof found, &test_error));
        assert_memory_equal(found, values, sizeof found);
        record_list_free(&delta);
    }
    codec_close(&c);
    model_free(&huge);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_anchor_and_its_deltas_need_no_base),
        cmocka_unit_test(progress_reaches_its_total_and_cancelling_anywhere_leaves_nothing),
        cmocka_unit_test(wrong_arguments_are_refused_with_or_without_an_error_to_fill),
        cmocka_unit_test(changes_at_elements_2_to_the_31_and_32_land_there),
    };
    return cmocka_run_group_tests(tests, save_two_versions, remove_folder);
}
