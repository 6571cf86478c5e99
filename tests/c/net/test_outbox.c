/* The order in which frames leave. */
#include "net/outbox.h"
#include "testing.h"

static uint8_t payload[3 * FRAGMENT_BYTES];

/* Returns the types of the frames that leave, after a little of a large grant has. */
static const char *types_sent(feature_set features, buffer *fragments) {
    static char types[16];
    outbox o = {0};
    buffer sent = {0};
    outbox_put(&o, &(message){MSG_GRANT, .grant.payload = {payload, sizeof payload}}, features);
    for (slice next; (next = outbox_peek(&o)).size;) {
        next.size = min_u64(next.size, 1000);
        buffer_put(&sent, next.data, next.size);
        outbox_take(&o, next.size);
        if (sent.size == 1000) {
            outbox_put(&o, &(message){MSG_REVOKE, .revoke = 1}, features);
            outbox_put(&o, &(message){MSG_VERDICT, .verdict.lease = 2}, features);
        }
    }
    assert_int_equal(outbox_size(&o), 0);
    size_t count = 0;
    for (reader in = reader_of(buffer_slice(&sent)); in.left; count++) {
        const uint8_t *head = read_slice(&in, FRAME_HEAD_BYTES).data;
        const slice body = read_slice(&in, element_load(head, 0, 4));
        assert_true(!in.failed && count + 1 < sizeof types);
        types[count] = (char)head[4];
        if (head[4] == MSG_FRAGMENT)
            buffer_put(fragments, body.data, body.size);
    }
    types[count] = 0;
    buffer_free(&sent);
    outbox_free(&o);
    return types;
}

static void a_small_frame_passes_a_job_unless_it_must_follow_it(void **state) {
    (void)state;
    buffer inner = {0};
    const char expected[] = {MSG_FRAGMENT, MSG_VERDICT,  MSG_FRAGMENT,
                             MSG_FRAGMENT, MSG_FRAGMENT, 0};
    assert_string_equal(types_sent(FEATURE_FRAGMENTS, &inner), expected);
    assert_int_equal(inner.data[4], MSG_GRANT);
    const size_t second = FRAME_HEAD_BYTES + element_load(inner.data, 0, 4);
    assert_int_equal(inner.size, second + FRAME_HEAD_BYTES + sizeof(uint64_t));
    assert_int_equal(inner.data[second + 4], MSG_REVOKE);
    buffer_free(&inner);
}

static void the_first_release_gets_whole_frames_in_order(void **state) {
    (void)state;
    const char expected[] = {MSG_GRANT, MSG_REVOKE, MSG_VERDICT, 0};
    assert_string_equal(types_sent(0, &(buffer){0}), expected);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_small_frame_passes_a_job_unless_it_must_follow_it),
        cmocka_unit_test(the_first_release_gets_whole_frames_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
