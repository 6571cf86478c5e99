/* The frames and fields that protocol 1 has gained since the first release. */
#include "base/file.h"
#include "base/text.h"
#include "protocol/message.h"
#include "testing.h"

#include <stdlib.h>

static void check_meaning(const message *m) {
    if (m->type == MSG_REPORT) {
        assert_true(m->report.active.version == 1 && m->report.staged == 2);
        assert_string_equal(m->report.failure, "failed");
        assert_int_equal(m->report.relay_room, 32);
    } else if (m->type == MSG_SOURCE) {
        assert_true(m->source.hub_streams == 1 && m->source.relay == 2);
        assert_true(m->source.relay_url.address.port == 7401 && m->source.relay_streams == 3);
    } else if (m->type == MSG_PASSES) {
        assert_true(m->passes.count == 2 && m->passes.items[1].bytes[0] == 2);
    } else if (m->type == MSG_FRAGMENT) {
        assert_true(m->fragment.size == 5 && m->fragment.data[4] == MSG_REVOKE);
    } else if (m->type == MSG_NOTICE) {
        assert_string_equal(m->notice, "hi");
    } else if (m->type == MSG_SUBMIT) {
        assert_true(m->submit.batch == 5 && m->submit.count == 1);
        assert_string_equal(m->submit.task, "my");
    } else if (m->type == MSG_OUTCOME) {
        assert_true(m->outcome.batch == 5 && m->outcome.lease == 9);
    } else if (m->type == MSG_REFUSE) {
        assert_true(m->refuse.batch == 5 && m->refuse.index == 1 && m->refuse.lease == 9);
        assert_string_equal(m->refuse.why, "bad");
    } else if (m->type == MSG_JOIN) {
        assert_true(m->join.count == 1 && m->join.leases[0] == 9);
        assert_string_equal(m->join.task, "my");
    } else if (m->type == MSG_RECALL || m->type == MSG_HAND_BACK) {
        assert_int_equal(m->recall, 9);
    } else {
        assert_int_equal(m->type, MSG_OUTDATED);
    }
}

static void check_meaning_for_curves(const message *m) {
    if (m->type == MSG_SCORING) {
        assert_true(m->scoring);
        return;
    }
    assert_true(m->curve.kind == SPW_CURVE_EVALUATION && m->curve.count == 2);
    assert_true(m->curve.latest.step == 3 && m->curve.latest.value == 0.5);
    assert_true(m->curve.points[0].step == 1 && m->curve.points[0].value == 0.25);
}

static void check_meaning_for_singles(const message *m) {
    if (m->type == MSG_SUBMIT) {
        assert_true(m->submit.batch == 5 && m->submit.first_index == 3 && !m->submit.task[0]);
        assert_true(m->submit.conversations.size == 8 && m->submit.conversations.data[0] == 7);
    } else {
        assert_true(m->forget.batch == 5 && m->forget.count == 2 && m->forget.indices[1] == 129);
    }
}

static void check_meaning_for_integers(const message *m) {
    assert_true(m->upload.has_integers && m->upload.of_part == (m->upload.round == 2));
}

static void check_meaning_for_joins(const message *m) {
    if (m->type == MSG_HELLO && m->hello.purpose == FOR_PUBLISHER) {
        assert_string_equal(m->hello.origin.repository, "my/model");
    } else if (m->type == MSG_HELLO) {
        assert_true(m->hello.auto_region && !m->hello.offers_relay &&
                    m->hello.relay.address.port == 7401);
    } else if (m->type == MSG_NEED) {
        assert_true(m->need.base == BASE_AT_HAND && m->need.lacking.data[0] == 4);
    } else if (m->type == MSG_OFFER) {
        const msg_offer *o = &m->offer;
        assert_true(o->bytes == 300 && o->later_bytes == 20 && o->dense_bytes == 450);
        assert_true(o->kind == PARCEL_SNAPSHOT
                        ? o->via == VIA_RELAY
                        : o->origin.revision[39] == 'a' && o->anchor_bytes == 299 &&
                              o->hub_bandwidth == 7);
    } else if (m->type == MSG_COMMITTED) {
        assert_true(m->committed.has_strong_hash && m->committed.strong_hash.bytes[31] == 3);
    } else if (m->type == MSG_REPORT) {
        assert_memory_equal(&m->report.fetches, (&(fetch_report){0, 2, 3, 4, 5, 6, 0}),
                            sizeof(fetch_report));
    } else {
        assert_true(m->type == MSG_SNAPSHOT && m->snapshot.parcel == 9 &&
                    m->snapshot.weights.version == 1);
    }
}

static void check_meaning_for_buckets(const message *m) {
    if (m->type == MSG_OFFER) {
        assert_true(m->offer.via == VIA_BUCKET && m->offer.bytes == 300);
    } else if (m->type == MSG_REPORT) {
        assert_int_equal(m->report.fetches.bucket_bytes, 7);
    } else if (m->type == MSG_SOURCE) {
        assert_true(m->source.relay_streams == 0 && m->source.relay_patience_ms == 15000);
    } else if (m->type == MSG_WANT_LINKS) {
        assert_true(m->want_links.parcel == 9 && m->want_links.first == 2 && m->want_links.again);
    } else if (m->type == MSG_LINK) {
        assert_true(m->link.parcel == 9 && m->link.part == 2 && m->link.url.size == 8);
    } else {
        assert_true(m->type == MSG_BUCKET_FAILED && m->bucket_failed.part == 2 &&
                    m->bucket_failed.fault == BUCKET_PART_IS_WRONG);
        assert_string_equal(m->bucket_failed.why, "bad");
    }
}

static size_t check_frames(const char *path, void (*check)(const message *m)) {
    buffer text = {0}, lists = {0}, again = {0};
    size_t frames = 0;
    assert_ok(file_load(path, MIB, &text, &test_error));
    buffer_put_u8(&text, 0);
    for (char *rest, *line = strtok_r((char *)text.data, "\n", &rest); line;
         line = strtok_r(NULL, "\n", &rest)) {
        if (line[0] == '#')
            continue;
        const unsigned type = (unsigned)strtoul(line, &line, 10);
        line += *line == ' ';
        uint8_t body[256];
        const size_t size = strlen(line) / 2;
        assert_true(size <= sizeof body && hex_decode(line, size, body));
        message m;
        assert_ok(message_decode(type, (slice){body, size}, &m, &lists, &test_error));
        check(&m);
        buffer_clear(&again);
        message_encode(&m, &again);
        assert_int_equal(again.size, size);
        assert_memory_equal(again.data, body, size);
        frames++;
    }
    buffer_free(&text);
    buffer_free(&lists);
    buffer_free(&again);
    return frames;
}

static void golden_frames_are_read_and_written_as_they_were(void **state) {
    (void)state;
    assert_int_equal(check_frames(GOLDEN_FOLDER "/frames-features-1/frames.txt", check_meaning),
                     12);
    assert_int_equal(
        check_frames(GOLDEN_FOLDER "/frames-joins-1/frames.txt", check_meaning_for_joins), 8);
    assert_int_equal(
        check_frames(GOLDEN_FOLDER "/frames-bucket-1/frames.txt", check_meaning_for_buckets), 6);
    assert_int_equal(
        check_frames(GOLDEN_FOLDER "/frames-curves-1/frames.txt", check_meaning_for_curves), 2);
    assert_int_equal(
        check_frames(GOLDEN_FOLDER "/frames-singles-1/frames.txt", check_meaning_for_singles), 2);
    assert_int_equal(
        check_frames(GOLDEN_FOLDER "/frames-integers-1/frames.txt", check_meaning_for_integers), 2);
}

static void a_hub_cannot_name_a_path_as_a_base_model(void **state) {
    (void)state;
    static const char commit[] = "0123456789abcdef0123456789abcdef01234567";
    const char *const names[] = {"/etc", "../x", "./x", "a/../b", "a/b/c",    "a/",
                                 "~/x",  "-x",   "a b", "a/.b",   "http://x", "a?b"};
    buffer body = {0}, lists = {0};
    for (size_t i = 0; i <= COUNT_OF(names); i++) {
        message m = {MSG_OFFER, .offer = {.kind = PARCEL_BASE, .via = VIA_HUB}};
        assert_ok(origin_set(&m.offer.origin, "Qwen/Qwen3-0.6B", commit, &test_error));
        if (i < COUNT_OF(names))
            memcpy(m.offer.origin.repository, names[i], strlen(names[i]) + 1);
        else
            memcpy(m.offer.origin.revision, "../", 3);
        buffer_clear(&body);
        message_encode(&m, &body);
        assert_int_equal(message_decode(MSG_OFFER, buffer_slice(&body), &m, &lists, NULL),
                         SPW_FORMAT);
    }
    buffer_free(&body);
    buffer_free(&lists);
}

static void each_needs_its_sender_and_its_feature(void **state) {
    (void)state;
    const struct {
        message_type type;
        unsigned senders;
        feature_set feature;
    } added[] = {{MSG_PASSES, FROM_HUB, FEATURE_PASSES},
                 {MSG_SNAPSHOT, FROM_HUB, FEATURE_JOINS},
                 {MSG_WANT_LINKS, FROM_FOLLOWER, FEATURE_BUCKET},
                 {MSG_LINK, FROM_HUB, FEATURE_BUCKET},
                 {MSG_BUCKET_FAILED, FROM_FOLLOWER, FEATURE_BUCKET},
                 {MSG_SCORING, FROM_TRAINER, FEATURE_CURVES},
                 {MSG_CURVE, FROM_TRAINER, FEATURE_CURVES},
                 {MSG_FORGET, FROM_TRAINER, FEATURE_SINGLES},
                 {MSG_OUTDATED, FROM_HUB, FEATURE_OUTDATED},
                 {MSG_FRAGMENT, FROM_HUB | FROM_FOLLOWER | FROM_TRAINER, FEATURE_FRAGMENTS},
                 {MSG_NOTICE, FROM_HUB, FEATURE_REFUSAL},
                 {MSG_REFUSE, FROM_TRAINER, FEATURE_REFUSAL},
                 {MSG_RECALL, FROM_HUB, FEATURE_RECALL},
                 {MSG_HAND_BACK, FROM_FOLLOWER, FEATURE_RECALL}};
    for (size_t i = 0; i < COUNT_OF(added); i++) {
        assert_true(message_is_allowed(added[i].type, added[i].senders, added[i].feature));
        assert_false(message_is_allowed(added[i].type, added[i].senders, ~added[i].feature));
        assert_false(message_is_allowed(added[i].type, ~added[i].senders, KNOWN_FEATURES));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(golden_frames_are_read_and_written_as_they_were),
        cmocka_unit_test(a_hub_cannot_name_a_path_as_a_base_model),
        cmocka_unit_test(each_needs_its_sender_and_its_feature),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
