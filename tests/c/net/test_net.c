/* Addresses, URLs, and parcels that come in any order. */
#include "held_worker.h"
#include "net/parcel.h"
#include "testing.h"

#include <stdio.h>

#define PIECES 3
#define FILE_BYTES (2 * PIECE_BYTES + 100)

static slice slice_of(const char *text) {
    return (slice){(const uint8_t *)text, strlen(text)};
}

static void addresses_round_trip_or_are_refused(void **state) {
    (void)state;
    const char *good[] = {"10.0.0.5:7400", "[::1]:0", "hub-1.example:65535", "[fe80::1%eth0]:1"};
    const char *bad[] = {"",      ":1",     "host",  "host:", "host:65536",
                         "::1:7", "[::1]7", "a b:1", "a:-1"};
    address a;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(address_parse(good[i], &a, &test_error));
        const address_text again = address_format(&a);
        assert_string_equal(again.text, good[i]);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_fails(address_parse(bad[i], &a, &test_error), SPW_INVALID, "HOST:PORT");
}

static void a_url_survives_editors_and_no_error_repeats_its_token(void **state) {
    (void)state;
    url original = {.address = {"::1", 7400}}, parsed;
    memset(&original.token, 0xab, sizeof original.token);
    const url_text text = url_format(&original);
    char saved[sizeof text + 16];
    snprintf(saved, sizeof saved, "\xef\xbb\xbf\"%s\"\r\n", text.text);
    assert_ok(url_parse(slice_of(saved), &parsed, &test_error));
    const url_text again = url_format(&parsed);
    assert_string_equal(again.text, text.text);
    for (slice cut = slice_of(text.text); cut.size--;) {
        assert_fails(url_parse(cut, &parsed, &test_error), SPW_INVALID, "URL");
        assert_null(strstr(test_error.message, "abab"));
    }
    url_hide_tokens(saved);
    assert_null(strstr(saved, "ab"));
    assert_non_null(strstr(saved, "*@[::1]:7400/"));
}

static uint8_t contents[FILE_BYTES];

static slice piece_of(size_t index) {
    return (slice){contents + index * PIECE_BYTES,
                   min_u64(PIECE_BYTES, FILE_BYTES - index * PIECE_BYTES)};
}

/* This loop never starts, so each test decides when its worker's tasks run. */
static loop idle;

static void run_all_tasks(void) {
    while (run_file_tasks(&idle)) {
    }
}

static void do_nothing(void *owner) {
    (void)owner;
}

static spw_status open_leftover(const void *context, file *out, spw_error *err) {
    const slice *leftover = context;
    TRY(file_create_scratch(out, NULL, err));
    return file_append(out, leftover->data, leftover->size, err);
}

static parcel *open_parcel(slice leftover) {
    parcel *p;
    assert_ok(loop_open(&idle, do_nothing, NULL, &test_error));
    assert_ok(parcel_open(&idle, 1, open_leftover, &leftover, &p, &test_error));
    run_all_tasks();
    return p;
}

static spw_status give_hashes(parcel *p, uint64_t size) {
    sha256 hashes[PIECES];
    for (size_t i = 0; i < PIECES; i++)
        hashes[i] = sha256_of(piece_of(i));
    return parcel_take_hashes(p, &(msg_hashes){p->id, size, hashes, PIECES}, &test_error);
}

static void assert_whole_and_release(parcel *p) {
    static uint8_t stored[FILE_BYTES];
    assert_false(parcel_complete(p));
    run_all_tasks();
    assert_true(parcel_complete(p));
    assert_int_equal(parcel_ready_bytes(p), FILE_BYTES);
    assert_ok(file_read(&p->file, 0, stored, FILE_BYTES, &test_error));
    assert_memory_equal(stored, contents, FILE_BYTES);
    parcel_release(&p);
    loop_close(&idle);
}

static void a_piece_counts_only_once_it_matches_its_hash(void **state) {
    (void)state;
    parcel *p = open_parcel(slice_of(""));
    parcel_take_piece(p, 2, piece_of(2));
    parcel_take_piece(p, 1, piece_of(0));
    parcel_take_piece(p, 0, piece_of(0));
    parcel_take_piece(p, MAX_PIECES, piece_of(0));
    assert_int_equal(parcel_ready_bytes(p), 0);
    assert_fails(give_hashes(p, PIECE_BYTES), SPW_FORMAT, "malformed");
    assert_ok(give_hashes(p, FILE_BYTES));
    run_all_tasks();
    assert_true(p->forged);
    assert_int_equal(parcel_ready_bytes(p), PIECE_BYTES);

    p->forged = false;
    parcel_take_piece(p, 1, piece_of(0));
    assert_true(p->forged && !parcel_has(p, 1));
    parcel_take_piece(p, 0, piece_of(1));
    parcel_take_piece(p, 1, piece_of(1));
    assert_whole_and_release(p);
}

static void the_sound_pieces_of_an_earlier_attempt_are_kept(void **state) {
    (void)state;
    contents[PIECE_BYTES] ^= 1;
    parcel *p = open_parcel((slice){contents, FILE_BYTES});
    contents[PIECE_BYTES] ^= 1;
    assert_ok(give_hashes(p, FILE_BYTES));
    assert_false(parcel_knows_what_it_lacks(p));
    run_all_tasks();
    assert_true(parcel_has(p, 0) && !parcel_has(p, 1) && parcel_has(p, 2) && !p->forged);
    parcel_take_piece(p, 1, piece_of(1));
    assert_whole_and_release(p);
}

static void a_loop_that_stops_leaves_a_large_file_unhashed(void **state) {
    (void)state;
    parcel *p = open_parcel(slice_of(""));
    assert_ok(file_truncate(&p->file, 16 * MIB, &test_error));
    parcel_scan(p, 16 * MIB, true);
    loop_stop(&idle);
    assert_true(parcel_ready_bytes(p) <= 2 * MIB);
    parcel_release(&p);
    loop_close(&idle);
}

/* Sockets are edge-triggered, so nothing else would wake the loop for the unread bytes. */
static void the_loop_does_not_sleep_once_the_disk_has_caught_up(void **state) {
    (void)state;
    parcel *p = open_parcel(slice_of(""));
    for (size_t i = 0; i < 5 * MIB / PIECE_BYTES; i++)
        parcel_take_piece(p, i, piece_of(0));
    run_file_tasks(&idle);
    idle.busy = false;
    run_file_tasks(&idle);
    assert_true(idle.unwritten_bytes == 0 && idle.busy);
    parcel_release(&p);
    loop_close(&idle);
}

int main(void) {
    for (size_t i = 0; i < FILE_BYTES; i++)
        contents[i] = (uint8_t)(i % 251);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(addresses_round_trip_or_are_refused),
        cmocka_unit_test(a_url_survives_editors_and_no_error_repeats_its_token),
        cmocka_unit_test(a_piece_counts_only_once_it_matches_its_hash),
        cmocka_unit_test(the_sound_pieces_of_an_earlier_attempt_are_kept),
        cmocka_unit_test(a_loop_that_stops_leaves_a_large_file_unhashed),
        cmocka_unit_test(the_loop_does_not_sleep_once_the_disk_has_caught_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
