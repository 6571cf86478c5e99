/* Messages against the frames that the first release sent, and the agreement on features. */
#include "base/file.h"
#include "base/text.h"
#include "protocol/message.h"
#include "testing.h"

#include <stdlib.h>

#define MAX_FRAMES 128

typedef struct {
    unsigned type;
    uint8_t body[1200];
    size_t size;
} frame;

static frame frames[MAX_FRAMES];
static size_t frame_count;
static buffer lists;

static int load_frames(void **state) {
    (void)state;
    buffer text = {0};
    assert_ok(file_load(GOLDEN_FOLDER "/frames-1/frames.txt", MIB, &text, &test_error));
    buffer_put_u8(&text, 0);
    for (char *rest, *line = strtok_r((char *)text.data, "\n", &rest); line;
         line = strtok_r(NULL, "\n", &rest)) {
        if (line[0] == '#')
            continue;
        frame *f = &frames[frame_count++];
        f->type = (unsigned)strtoul(line, &line, 10);
        line += *line == ' ';
        f->size = strlen(line) / 2;
        assert_true(frame_count < MAX_FRAMES && f->size <= sizeof f->body);
        assert_true(hex_decode(line, f->size, f->body));
    }
    buffer_free(&text);
    return 0;
}

static int free_lists(void **state) {
    (void)state;
    buffer_free(&lists);
    return 0;
}

static message decoded(unsigned type, slice body) {
    message m;
    assert_ok(message_decode(type, body, &m, &lists, &test_error));
    return m;
}

/* The golden frame of that type with that position among its kind. */
static message golden(message_type type, size_t position) {
    const frame *f = frames;
    while (f < frames + frame_count && (f->type != type || position--))
        f++;
    assert_int_equal(f->type, type);
    return decoded(type, (slice){f->body, f->size});
}

static void assert_encodes_as(const message *m, const frame *f) {
    buffer again = {0};
    message_encode(m, &again);
    assert_int_equal(again.size, f->size);
    assert_memory_equal(again.data, f->body, f->size);
    buffer_free(&again);
}

static void every_message_of_the_release_is_written_as_it_was(void **state) {
    (void)state;
    bool seen[MSG_TYPE_COUNT] = {0};
    for (const frame *f = frames; f < frames + frame_count; f++) {
        const message m = decoded(f->type, (slice){f->body, f->size});
        assert_encodes_as(&m, f);
        seen[f->type] = true;
    }
    for (unsigned type = 0; type < MSG_TYPE_COUNT; type++)
        assert_int_equal(seen[type], message_is_allowed(type, ~0U, 0));
}

static void assert_blob(slice bytes, const char *text) {
    assert_int_equal(bytes.size, strlen(text));
    assert_memory_equal(bytes.data, text, bytes.size);
}

/* A round trip would not notice two fields of one kind that have changed places. */
static void the_fields_of_versions_mean_what_they_did(void **state) {
    (void)state;
    const msg_hello part = golden(MSG_HELLO, 1).hello, relay = golden(MSG_HELLO, 5).hello;
    assert_true(part.purpose == FOR_PUBLISHER && part.part == 3 && part.parts == 5);
    assert_true(part.client == ((uint64_t)5 << 32) + 3 && part.streams == 2 && !part.returning);
    assert_true(relay.offers_relay && relay.relay.address.port == 43871);
    assert_string_equal(relay.name, "host");
    assert_string_equal(relay.region, "west");
    assert_string_equal(relay.capabilities.release, "");
    assert_int_equal(golden(MSG_DENY, 0).deny.status, SPW_UNREACHABLE);

    const msg_need need = golden(MSG_NEED, 3).need;
    assert_true(need.held.version == 13 && need.target == SPW_NO_VERSION && !need.last_failed);
    assert_true(need.bandwidth == 8013842 && need.decode_rate == 578098000);
    const msg_offer offer = golden(MSG_OFFER, 1).offer;
    assert_true(offer.kind == PARCEL_ANCHOR && offer.newest == SPW_NO_VERSION);
    const msg_hashes hashes = golden(MSG_HASHES, 0).hashes;
    assert_true(hashes.size == 132539 && hashes.count == 5 && hashes.items[0].bytes[0] == 0x75);
    const spw_version v = golden(MSG_COMMITTED, 0).committed.version;
    assert_true(v.number == 29 && v.digest.bytes[0] == 0xb9 && v.parent.bytes[0] == 0x22);
    assert_true(v.step == 0 && v.elements == 301513 && v.changed == 19816);
    assert_true(v.dense_bytes == 578098 && v.delta_bytes == 14532);
    const msg_report report = golden(MSG_REPORT, 3).report;
    assert_true(report.active.version == 2 && report.staged == 3 && report.capacity == 2);
    const msg_source source = golden(MSG_SOURCE, 0).source;
    assert_true(source.hub_streams == 1 && source.relay == 0);

    const msg_upload upload = golden(MSG_UPLOAD, 1).upload;
    assert_true(upload.parent.version == 4 && upload.of_part && upload.round == 2);
    assert_false(golden(MSG_UPLOAD, 0).upload.of_part);
    assert_int_equal(golden(MSG_READY, 1).ready.known_hashes, 169);
    const msg_want want = golden(MSG_WANT, 2).want;
    assert_true(want.serial == 3 && want.ranges[0].begin == 3 && want.ranges[0].end == 4);
    assert_true(want.ranges[1].begin == 12 && want.ranges[1].end == MAX_PIECES);
}

static void the_fields_of_jobs_mean_what_they_did(void **state) {
    (void)state;
    msg_submit submit = golden(MSG_SUBMIT, 0).submit;
    assert_true(submit.batch == 100 && submit.min_version == 1 && submit.first_index == 0);
    assert_blob(submit.jobs[2].payload, "old 2");
    submit = golden(MSG_SUBMIT, 5).submit;
    assert_true(submit.max_attempts == 2 && submit.lease_ms == 0 && submit.deadline_ms == 700);
    assert_true(golden(MSG_SUBMIT, 1).submit.jobs[0].answered);
    const msg_grant grant = golden(MSG_GRANT, 0).grant;
    assert_true(grant.lease == 6 && grant.batch == 100 && grant.index == 1);
    assert_true(grant.min_version == 2 && !grant.in_flight);
    const msg_result result = golden(MSG_RESULT, 0).result;
    assert_true(result.lease == 5 && result.tokens == 10 && result.output.used[0].version == 1);
    assert_blob(result.output.payload, "second");
    const msg_outcome outcome = golden(MSG_OUTCOME, 0).outcome;
    assert_true(outcome.batch == 1 && outcome.index == 0 && !outcome.dropped);
    assert_string_equal(outcome.text, "toy");
    assert_int_equal(golden(MSG_JOIN, 1).join.leases[1], 2);
}

static void a_body_that_is_cut_short_is_refused_or_is_an_older_form(void **state) {
    (void)state;
    for (const frame *f = frames; f < frames + frame_count; f++) {
        for (size_t size = 0; size < f->size && f->type != MSG_STATUS; size++) {
            message m;
            if (message_decode(f->type, (slice){f->body, size}, &m, &lists, NULL) == SPW_OK)
                assert_true((f->type == MSG_UPLOAD && !m.upload.of_part) ||
                            (f->type == MSG_READY && !m.ready.for_part));
        }
    }
}

static void capabilities_follow_the_fields_of_the_release_and_more_may_follow(void **state) {
    (void)state;
    for (const frame *f = frames; f < frames + frame_count && f->type <= MSG_WELCOME; f++) {
        message m = decoded(f->type, (slice){f->body, f->size});
        capabilities *own = f->type == MSG_HELLO ? &m.hello.capabilities : &m.welcome;
        *own = (capabilities){"9.1.0", 0x105, 4};
        buffer body = {0};
        message_encode(&m, &body);
        assert_memory_equal(body.data, f->body, f->size);
        buffer_put_text(&body, "a field of a later release");
        m = decoded(f->type, buffer_slice(&body));
        assert_string_equal(own->release, "9.1.0");
        assert_true(own->offered == 0x105 && own->required == 4);
        buffer_free(&body);
    }
}

static void each_role_may_send_only_its_own_messages(void **state) {
    (void)state;
    const struct {
        unsigned senders;
        message_type allowed[10];
    } roles[] = {
        {FROM_STRANGER, {MSG_HELLO}},
        {FROM_STREAM, {MSG_WELCOME, MSG_DENY, MSG_WANT, MSG_PIECE, MSG_MISSING}},
        {FROM_PART, {MSG_HASHES, MSG_UPLOAD, MSG_GIVE_UP}},
        {FROM_PUBLISHER | FROM_TRAINER,
         {MSG_NEED, MSG_HASHES, MSG_WITHDRAWN, MSG_UPLOAD, MSG_SUBMIT, MSG_KEEP, MSG_AWAIT}},
        {FROM_FOLLOWER,
         {MSG_NEED, MSG_REPORT, MSG_RELAY_FAILED, MSG_JOIN, MSG_PROGRESS, MSG_RESULT, MSG_FAIL,
          MSG_DRAIN, MSG_LEAVE}},
    };
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        const message_type *next = roles[i].allowed;
        for (unsigned type = 1; type <= UINT8_MAX; type++) {
            assert_int_equal(message_is_allowed(type, roles[i].senders, 0), type == *next);
            next += type == *next;
        }
    }
}

static void two_ends_use_what_both_offer_or_one_is_told_what_to_install(void **state) {
    (void)state;
    const capabilities first = {0}, older = {"0.2.0", 1, 0}, newer = {"0.3.0", 7, 0},
                       demanding = {"0.3.0", 7, 2};
    feature_set agreed;
    assert_ok(features_agree(&newer, &first, &agreed, &test_error));
    assert_int_equal(agreed, 0);
    assert_ok(features_agree(&older, &newer, &agreed, &test_error));
    assert_int_equal(agreed, 1);
    assert_ok(features_agree(&demanding, &newer, &agreed, &test_error));
    assert_int_equal(agreed, 7);
    assert_fails(features_agree(&demanding, &older, &agreed, &test_error), SPW_REFUSED,
                 "the client has Sparrow 0.2.0, which lacks a feature that this run needs: "
                 "install Sparrow 0.3.0 or later on the client");
    assert_fails(features_agree(&first, &demanding, &agreed, &test_error), SPW_REFUSED,
                 "the server has Sparrow's first release");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_message_of_the_release_is_written_as_it_was),
        cmocka_unit_test(the_fields_of_versions_mean_what_they_did),
        cmocka_unit_test(the_fields_of_jobs_mean_what_they_did),
        cmocka_unit_test(a_body_that_is_cut_short_is_refused_or_is_an_older_form),
        cmocka_unit_test(capabilities_follow_the_fields_of_the_release_and_more_may_follow),
        cmocka_unit_test(each_role_may_send_only_its_own_messages),
        cmocka_unit_test(two_ends_use_what_both_offer_or_one_is_told_what_to_install),
    };
    return cmocka_run_group_tests(tests, load_frames, free_lists);
}
