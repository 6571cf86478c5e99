/* The ledger's file on its own: its checksums, and its count of bytes. */
#include "hub/access/identity.h"
#include "hub/jobs/ledger_db.h"
#include "job_rig.h"

#include <sqlite3.h>

/* Flipping every bit takes minutes. This prime spreads the flips over each byte's bits. */
#define BITS_BETWEEN_FLIPS 61

typedef struct {
    char path[PATH_MAX];
    ledger *ledger;
    ledger_db *db;
} opened;

static slice text_of(const char *text) {
    return (slice){(const uint8_t *)text, strlen(text)};
}

/* True if the file was set aside. */
static bool open_ledger(opened *o) {
    assert_ok(ledger_open(&o->ledger, &test_error));
    assert_ok(ledger_db_open(o->path, o->ledger, 0, &o->db, &test_error));
    return ledger_db_take_damage(o->db, &test_error);
}

static void close_ledger(opened *o) {
    ledger_db_close(o->db);
    ledger_close(o->ledger);
}

static void write_file(const opened *o, const buffer *contents) {
    file f;
    path_remove(o->path);
    assert_ok(file_create(&f, o->path, 0600, &test_error));
    assert_ok(file_append(&f, contents->data, contents->size, &test_error));
    file_close(&f);
}

/* Opening the first release's file gives it checksums. */
static void open_golden(opened *o, const rig *r) {
    buffer golden = {0};
    assert_ok(path_join(o->path, r->folder, LEDGER_FILE, &test_error));
    assert_ok(file_load(GOLDEN_FOLDER "/ledger-1/" LEDGER_FILE, MIB, &golden, &test_error));
    write_file(o, &golden);
    buffer_free(&golden);
    assert_false(open_ledger(o));
}

static void read_everything(const opened *o, buffer *out) {
    const ledger_run_row *run = ledger_run(o->ledger);
    const uint64_t of_run[] = {run->epoch,         run->trainer,        run->next_batch,
                               run->lease_ceiling, run->options.policy, run->options.deadline_ms};
    buffer_put(out, of_run, sizeof of_run);
    ledger_job_row job;
    for (uint32_t i = 0; ledger_find_job(o->ledger, 7, i, &job); i++) {
        const uint64_t of_job[] = {job.size, job.state, job.attempts, job.lease, job.actor};
        buffer_put(out, of_job, sizeof of_job);
        ledger_db_get(o->db, 7, i, JOB_PAYLOAD, out);
        ledger_db_get(o->db, 7, i, JOB_FAILURE_TEXT, out);
        if (job.state == LEDGER_JOB_DONE)
            ledger_db_get(o->db, 7, i, JOB_RESULT, out);
    }
    assert_ok(ledger_db_commit(o->db, &test_error));
}

static void a_flipped_bit_changes_nothing_or_sets_the_file_aside(void **state) {
    opened o;
    buffer sound = {0}, wanted = {0}, got = {0};
    open_golden(&o, *state);
    read_everything(&o, &wanted);
    close_ledger(&o);
    assert_ok(file_load(o.path, MIB, &sound, &test_error));
    size_t set_aside = 0;
    for (size_t bit = 0; bit < 8 * sound.size; bit += BITS_BETWEEN_FLIPS) {
        /* Apart from each page's header, zeros are nearly all unused space. */
        if (!sound.data[bit / 8] && bit / 8 % 4096 >= 128)
            continue;
        sound.data[bit / 8] ^= (uint8_t)(1U << bit % 8);
        write_file(&o, &sound);
        sound.data[bit / 8] ^= (uint8_t)(1U << bit % 8);
        buffer_clear(&got);
        bool damaged = open_ledger(&o);
        if (!damaged)
            read_everything(&o, &got);
        damaged |= ledger_db_is_set_aside(o.db);
        close_ledger(&o);
        set_aside += damaged;
        if (!damaged && (got.size != wanted.size || memcmp(got.data, wanted.data, got.size) != 0))
            fail_msg("bit %zu changed what was read", bit);
    }
    assert_true(set_aside > 0);
    buffer_free(&sound);
    buffer_free(&wanted);
    buffer_free(&got);
}

static void run_sql(const opened *o, bool with_triggers, const char *text) {
    sqlite3 *db;
    assert_int_equal(sqlite3_open(o->path, &db), SQLITE_OK);
    sqlite3_db_config(db, SQLITE_DBCONFIG_ENABLE_TRIGGER, (int)with_triggers, NULL);
    assert_int_equal(sqlite3_exec(db, text, NULL, NULL, NULL), SQLITE_OK);
    sqlite3_close(db);
}

static void a_result_that_is_damaged_while_the_file_is_open_is_not_read(void **state) {
    opened o;
    buffer got = {0};
    open_golden(&o, *state);
    run_sql(&o, false, "UPDATE parts SET bytes = CAST('wrong' AS BLOB) WHERE part = 1");
    ledger_db_get(o.db, 7, 0, JOB_RESULT, &got);
    assert_ok(ledger_db_commit(o.db, &test_error));
    assert_int_equal(got.size, 0);

    /* A row of the old ledger that comes late must not reach the new file. */
    ledger_db_write(o.db, &(ledger_action){.kind = LEDGER_ADD_BATCH, .batch = {9, 0}});
    assert_ok(ledger_db_commit(o.db, &test_error));
    assert_true(ledger_db_take_damage(o.db, &test_error));
    assert_non_null(strstr(test_error.message, "job 0 of batch 7"));
    close_ledger(&o);
    assert_false(open_ledger(&o));
    assert_int_equal(ledger_describe(o.ledger).batches, 0);
    close_ledger(&o);
}

static void the_background_check_finds_a_changed_or_lost_row(void **state) {
    const char *const harms[] = {"UPDATE batches SET min_version = 2",
                                 "DELETE FROM jobs WHERE job = 3",
                                 "DELETE FROM parts WHERE job = 3"};
    for (size_t i = 0; i < COUNT_OF(harms); i++) {
        opened o;
        open_golden(&o, *state);
        for (int harmed = 0; harmed < 2; harmed++) {
            if (harmed)
                run_sql(&o, false, harms[i]);
            ledger_db_check_some(o.db);
            assert_ok(ledger_db_commit(o.db, &test_error));
            assert_int_equal(ledger_db_is_set_aside(o.db), harmed);
        }
        close_ledger(&o);
    }
}

static void what_the_first_release_writes_later_is_not_damage(void **state) {
    opened o;
    buffer got = {0};
    open_golden(&o, *state);
    close_ledger(&o);
    run_sql(&o, true, "INSERT OR REPLACE INTO parts VALUES (7, 1, 2, CAST('later' AS BLOB))");
    assert_false(open_ledger(&o));
    ledger_db_get(o.db, 7, 1, JOB_FAILURE_TEXT, &got);
    assert_text((spw_bytes){got.data, got.size}, "later");
    buffer_free(&got);
    close_ledger(&o);
}

static void a_replaced_field_counts_once(void **state) {
    opened o;
    open_golden(&o, *state);
    uint64_t wanted = ledger_db_stored_bytes(o.db) - strlen("waiting");
    for (job_field field = JOB_PAYLOAD; field <= JOB_FAILURE_TEXT; field++) {
        ledger_db_put(o.db, 7, 3, field, text_of("the first, and longer"));
        ledger_db_put(o.db, 7, 3, field, text_of("second"));
        wanted += strlen("second");
        assert_int_equal(ledger_db_stored_bytes(o.db), wanted);
    }
    assert_ok(ledger_db_commit(o.db, &test_error));
    close_ledger(&o);
    assert_false(open_ledger(&o));
    assert_int_equal(ledger_db_stored_bytes(o.db), wanted);
    ledger_db_write(o.db, &(ledger_action){.kind = LEDGER_DELETE_BATCH, .batch = {7, 3}});
    assert_ok(ledger_db_commit(o.db, &test_error));
    assert_int_equal(ledger_db_stored_bytes(o.db), 0);
    close_ledger(&o);
    assert_false(open_ledger(&o));
    close_ledger(&o);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_flipped_bit_changes_nothing_or_sets_the_file_aside),
        RIG_TEST(a_result_that_is_damaged_while_the_file_is_open_is_not_read),
        RIG_TEST(the_background_check_finds_a_changed_or_lost_row),
        RIG_TEST(what_the_first_release_writes_later_is_not_damage),
        RIG_TEST(a_replaced_field_counts_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
