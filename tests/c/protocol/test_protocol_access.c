/* The frames for passes, contenders, failed activations and a relay's room. */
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
    } else {
        assert_int_equal(m->type, MSG_OUTDATED);
    }
}

static void golden_frames_are_read_and_written_as_they_were(void **state) {
    (void)state;
    buffer text = {0}, lists = {0}, again = {0};
    size_t frames = 0;
    assert_ok(file_load(GOLDEN_FOLDER "/frames-access-1/frames.txt", MIB, &text, &test_error));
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
        check_meaning(&m);
        buffer_clear(&again);
        message_encode(&m, &again);
        assert_int_equal(again.size, size);
        assert_memory_equal(again.data, body, size);
        frames++;
    }
    assert_int_equal(frames, 4);
    buffer_free(&text);
    buffer_free(&lists);
    buffer_free(&again);
}

static void only_a_hub_sends_them_and_only_with_their_feature(void **state) {
    (void)state;
    const struct {
        message_type type;
        feature_set feature;
    } added[] = {{MSG_PASSES, FEATURE_PASSES}, {MSG_OUTDATED, FEATURE_OUTDATED}};
    for (size_t i = 0; i < COUNT_OF(added); i++) {
        assert_true(message_is_allowed(added[i].type, FROM_HUB, added[i].feature));
        assert_false(message_is_allowed(added[i].type, FROM_HUB, ~added[i].feature));
        assert_false(message_is_allowed(added[i].type, ~(unsigned)FROM_HUB, KNOWN_FEATURES));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(golden_frames_are_read_and_written_as_they_were),
        cmocka_unit_test(only_a_hub_sends_them_and_only_with_their_feature),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
