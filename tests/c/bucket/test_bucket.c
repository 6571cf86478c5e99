/* What a bucket keeps and what goes up next, its index, and its addresses. */
#include "base/text.h"
#include "bucket/index.h"
#include "bucket/s3_xml.h"
#include "bucket/signing.h"
#include "delivery/offload.h"
#include "seeded.h"
#include "store/retention.h"
#include "testing.h"

#include <stdlib.h>

#define STEP_BYTES 70000000
#define ANCHOR_BYTES 11000000000
#define CUMULATIVE_BYTES 1200000000

static catalog run;
static bucket_contents bucket;

static int set_up(void **state) {
    (void)state;
    catalog_free(&run);
    contents_free(&bucket);
    return 0;
}

static void publish(uint64_t skipped, uint64_t bytes) {
    catalog_entry entry = {{.number = catalog_head_number(&run) + 1 + (int64_t)skipped,
                            .dense_bytes = ANCHOR_BYTES / 2 * 3},
                           .skipped = skipped};
    spw_version *v = &entry.version;
    v->delta_bytes = v->number ? bytes : ANCHOR_BYTES;
    memcpy(v->digest.bytes, &v->number, sizeof v->number);
    if (run.count)
        v->parent = catalog_head(&run)->version.digest;
    assert_ok(retention_make_room(&run, v->delta_bytes, true, NULL, &test_error));
    assert_ok(catalog_add(&run, &entry, &test_error));
    assert_ok(catalog_add_file(&run, key_of_step(v), v->delta_bytes, &test_error));
    if (retention_anchor_need(&run) == ANCHOR_NOT_DUE)
        return;
    assert_ok(retention_make_room(&run, ANCHOR_BYTES, true, NULL, &test_error));
    assert_ok(catalog_add_file(&run, key_of_anchor(v), ANCHOR_BYTES, &test_error));
}

/* Sends all that the policy asks for, and returns its size. */
static uint64_t upload_all(void) {
    const upload_view view = {&run, &bucket, .hub_can_derive = true};
    uint64_t sent = 0;
    upload_name next;
    for (int files = 0; offload_next_upload(&view, &next); files++) {
        assert_true(files < MAX_RETAINED);
        const catalog_entry *entry = next.kind == PARCEL_CUMULATIVE
                                         ? catalog_head(&run)
                                         : catalog_find_stored(&run, next.number);
        assert_null(contents_find(&bucket, next.kind, entry->version.number));
        const uint64_t bytes = next.kind == PARCEL_DELTA    ? entry->version.delta_bytes
                               : next.kind == PARCEL_ANCHOR ? ANCHOR_BYTES
                                                            : CUMULATIVE_BYTES;
        assert_ok(contents_add(&bucket, &(bucket_file){bucket.count, next.kind, bytes, *entry, 0},
                               &test_error));
        sent += bytes;
    }
    return sent;
}

static void retain(const int64_t *pins, size_t count, int64_t now) {
    assert_ok(contents_retire(&bucket, &(bucket_needs){&run, pins, count}, now, &test_error));
    contents_drop_retired(&bucket, now);
}

static void a_week_of_steps_adds_an_eighth_and_keeps_the_bucket_bounded(void **state) {
    (void)state;
    const uint64_t steps = 3000;
    uint64_t sent = 0;
    for (uint64_t step = 0; step <= steps; step++) {
        publish(0, STEP_BYTES);
        sent += upload_all();
        retain(NULL, 0, 1);
        assert_true(contents_chain(&bucket, catalog_head_number(&run)).steps <=
                    8ULL * CUMULATIVE_BYTES / STEP_BYTES + 1);
        assert_true(contents_bytes(&bucket) <=
                    retention_limit_bytes(&run, 0) + 9ULL * CUMULATIVE_BYTES);
    }
    assert_in_range(sent - ANCHOR_BYTES, steps * STEP_BYTES, steps * STEP_BYTES / 8 * 9);
}

static void every_outage_is_made_good_and_pins_hold(void **state) {
    for (uint64_t seed = 1; seed <= 20; seed++) {
        set_up(state);
        seeded draws = {seed};
        int64_t pins[8];
        size_t pin_count = 0;
        const uint64_t bytes = ANCHOR_BYTES >> seeded_below(&draws, 9);
        for (int64_t round = 1; round <= 60; round++) {
            for (uint64_t steps = 1 + (seeded_below(&draws, 5) ? 0 : seeded_below(&draws, 700));
                 steps--;)
                publish(run.count && !seeded_below(&draws, 20) ? 1000 : 0, bytes);
            if (bucket.count && !seeded_below(&draws, 10) && !pin_count)
                contents_remove(&bucket, &bucket.files[seeded_below(&draws, bucket.count)]);
            upload_all();
            retain(pins, pin_count, round);
            assert_int_equal(contents_newest(&bucket), catalog_head_number(&run));
            assert_non_null(contents_chain(&bucket, catalog_head_number(&run)).start);
            for (size_t i = 0; i < pin_count; i++)
                assert_non_null(contents_chain(&bucket, pins[i]).start);
            if (round > 30 && pin_count < COUNT_OF(pins))
                pins[pin_count++] = catalog_head_number(&run);
        }
    }
}

static void one_fetcher_is_served_directly_while_the_uplink_has_room(void **state) {
    (void)state;
    offload_request r = {1, .is_step = true, .step_bytes = STEP_BYTES, .rate = 12000000,
                         .step_ms = 12000};
    assert_false(offload_reads_bucket(&r));
    r.step_ms = 11000;
    assert_true(offload_reads_bucket(&r));
    assert_true(offload_reads_bucket(&(offload_request){2, .is_step = true}));
    assert_true(offload_reads_bucket(&(offload_request){1, .is_step = true, .is_stored = true}));
}

static void a_bucket_is_slow_once_the_hub_could_have_served_everyone(void **state) {
    (void)state;
    bucket_health h = {0};
    health_note_rate(&h, 10000000, 999);
    health_note_wait(&h, STEP_BYTES, 8, 61000, 1);
    assert_int_equal(health_state(&h, 1), BUCKET_UP);
    health_note_wait(&h, STEP_BYTES, 8, 61001, 1);
    assert_int_equal(health_state(&h, 10000), BUCKET_SLOW);
    assert_int_equal(health_state(&h, 10001), BUCKET_UP);
    for (int64_t now = 20000; now < 100000; now = h.parts.retry_at) {
        streak_extend(&h.parts, now);
        assert_in_range(h.parts.retry_at - now, 50, 10000);
        assert_int_equal(health_state(&h, now), now > 23000 ? BUCKET_FAILING : BUCKET_UP);
    }
}

static void the_golden_index_is_read_and_no_flipped_bit_changes_it(void **state) {
    (void)state;
    buffer stored = {0}, sound = {0}, again = {0};
    bucket_index index = {0};
    assert_ok(file_load(GOLDEN_FOLDER "/bucket-1/" INDEX_KEY, MIB, &stored, &test_error));
    assert_ok(index_decode(buffer_slice(&stored), &index, &test_error));
    assert_true(contents_newest(&index.contents) == 2000 && index.owner.last_reserved == 2000);
    assert_int_equal(contents_chain(&index.contents, 2000).start->kind, PARCEL_CUMULATIVE);
    assert_int_equal(contents_chain(&index.contents, 2000).steps, 2);
    assert_ok(index_encode(&index, &sound, &test_error));
    for (size_t at = 0; at < stored.size; at++) {
        index_free(&index);
        stored.data[at] ^= (uint8_t)(1U << at % 8);
        if (index_decode(buffer_slice(&stored), &index, NULL) == SPW_OK) {
            assert_ok(index_encode(&index, &again, &test_error));
            assert_true(again.size == sound.size &&
                        memcmp(again.data, sound.data, sound.size) == 0);
        }
        stored.data[at] ^= (uint8_t)(1U << at % 8);
    }
    index_free(&index);
    buffer_free(&stored);
    buffer_free(&sound);
    buffer_free(&again);
}

static void only_sparrows_own_names_count_as_parts(void **state) {
    (void)state;
    uint64_t id, part;
    assert_true(part_key_parse("00000000000000ff.12", &id, &part) && id == 255 && part == 12);
    const char *const others[] = {"",
                                  "ff.12",
                                  "00000000000000FF.12",
                                  "00000000000000ff.012",
                                  "00000000000000ff.1/x",
                                  "00000000000000ff.",
                                  "../00000000000ff.1"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_false(part_key_parse(others[i], &id, &part));
}

static void a_url_has_the_form_that_each_store_expects(void **state) {
    (void)state;
    static const char *const cases[][4] = {
        {"", "eu-west-1", "s3://models/a b/",
         "https://models.s3.eu-west-1.amazonaws.com/a%20b/key?"},
        {"", "eu-west-1", "s3://my.models", "https://s3.eu-west-1.amazonaws.com/my.models/key?"},
        {"", "cn-north-1", "s3://models", "https://models.s3.cn-north-1.amazonaws.com.cn/key?"},
        {"https://store.example:443/", "auto", "s3://models/a",
         "https://store.example/models/a/key?"},
        {" http://[::1]:9000\n", "", "S3://models/a", "http://[::1]:9000/models/a/key?"}};
    static bucket_settings b;
    buffer link = {0};
    assert_int_equal(clearenv(), 0);
    setenv("AWS_ACCESS_KEY_ID", "id", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "secret", 1);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("AWS_ENDPOINT_URL", cases[i][0], 1);
        setenv("AWS_REGION", cases[i][1], 1);
        assert_ok(bucket_settings_load(cases[i][2], &b, &test_error));
        signing_write_url(&b, &(s3_call){.method = "GET", .key = "key"}, 0, &link);
        assert_true(text_starts_with((const char *)link.data, cases[i][3]));
    }
    buffer_free(&link);
}

static void a_listing_that_is_cut_short_or_is_something_else_is_refused(void **state) {
    (void)state;
    const char *const bodies[] = {
        "<ListBucketResult><Contents><Key>a</Key>", "<html></html>",
        "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        "<!DOCTYPE a [<!ENTITY b 'c'>]><ListBucketResult/>"};
    for (size_t i = 0; i < COUNT_OF(bodies); i++)
        assert_int_equal(s3_xml_read_page((slice){(const uint8_t *)bodies[i], strlen(bodies[i])},
                                          NULL, NULL, &(s3_page){0}, NULL),
                         SPW_UNREACHABLE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_week_of_steps_adds_an_eighth_and_keeps_the_bucket_bounded,
                                  set_up),
        cmocka_unit_test_teardown(every_outage_is_made_good_and_pins_hold, set_up),
        cmocka_unit_test(one_fetcher_is_served_directly_while_the_uplink_has_room),
        cmocka_unit_test(a_bucket_is_slow_once_the_hub_could_have_served_everyone),
        cmocka_unit_test(the_golden_index_is_read_and_no_flipped_bit_changes_it),
        cmocka_unit_test(only_sparrows_own_names_count_as_parts),
        cmocka_unit_test(a_listing_that_is_cut_short_or_is_something_else_is_refused),
        cmocka_unit_test(a_url_has_the_form_that_each_store_expects),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
