#include "hub/jobs/ledger_seal.h"

#include "base/hash.h"

#include <inttypes.h>

#define MAX_COLUMNS 16
#define BYTES_PER_CHECK (8 * MIB)
#define LEAST_BYTES_PER_FIELD (4 * KIB)
/* SQLite checks its own structure in one go. For a larger file, that waits for the next start. */
#define MAX_STRUCTURE_BYTES (32 * MIB)

/* The first release keeps no checksums, so these triggers break the seal if it writes the file. */
#define UNSEAL_ON(table, change)                                                                   \
    "CREATE TRIGGER IF NOT EXISTS unseal_" table "_" change " AFTER " change " ON " table          \
    " BEGIN DELETE FROM seal; END;"

static const char schema[] =
    "CREATE TABLE IF NOT EXISTS seal (id INTEGER PRIMARY KEY, format, sum);"
    "CREATE TABLE IF NOT EXISTS checks (batch, job, part, hash, PRIMARY KEY (batch, job, part))"
    " WITHOUT ROWID;"
    // clang-format off
    UNSEAL_ON("run", "insert")
    UNSEAL_ON("batches", "insert")
    UNSEAL_ON("batches", "delete")
    UNSEAL_ON("jobs", "insert")
    UNSEAL_ON("parts", "insert");
// clang-format on

typedef enum {
    ALL_ROWS, /* this and the next are each followed by the same for the other tables */
    ONE_ROW = ALL_ROWS + SEALED_TABLES,
    JOBS_OF_BATCH = ONE_ROW + SEALED_TABLES,
    GET_SUM,
    PUT_SUM,
    GET_CHECK,
    PUT_CHECK,
    DELETE_CHECKS,
    ALL_FIELDS,
    FIELDS_AFTER,
    CHECK_STRUCTURE,
    FILE_BYTES,
    STATEMENT_COUNT
} statement;

_Static_assert(STATEMENT_COUNT == SEAL_STATEMENTS, "the header has room for each statement");

static const char *const texts[STATEMENT_COUNT] = {
    [ALL_ROWS + SEALED_RUN] = "SELECT * FROM run",
    [ALL_ROWS + SEALED_BATCHES] = "SELECT * FROM batches",
    [ALL_ROWS + SEALED_JOBS] = "SELECT * FROM jobs",
    [ONE_ROW + SEALED_RUN] = "SELECT * FROM run WHERE id = ?",
    [ONE_ROW + SEALED_BATCHES] = "SELECT * FROM batches WHERE number = ?",
    [ONE_ROW + SEALED_JOBS] = "SELECT * FROM jobs WHERE batch = ? AND job = ?",
    [JOBS_OF_BATCH] = "SELECT * FROM jobs WHERE batch = ?",
    [GET_SUM] = "SELECT sum FROM seal",
    [PUT_SUM] = "INSERT OR REPLACE INTO seal VALUES (0, ?, ?)",
    [GET_CHECK] = "SELECT hash FROM checks WHERE batch = ? AND job = ? AND part = ?",
    [PUT_CHECK] = "INSERT OR REPLACE INTO checks VALUES (?, ?, ?, ?)",
    [DELETE_CHECKS] = "DELETE FROM checks WHERE batch = ?",
    [ALL_FIELDS] = "SELECT batch, job, part, bytes FROM parts",
    [FIELDS_AFTER] = ("SELECT batch, job, part, bytes, hash FROM checks LEFT JOIN parts"
                      " USING (batch, job, part) WHERE (batch, job, part) > (?, ?, ?)"
                      " ORDER BY batch, job, part"),
    [CHECK_STRUCTURE] = "SELECT integrity_check = 'ok' FROM pragma_integrity_check(1)",
    [FILE_BYTES] = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
};

static const field_key before_all = {(uint64_t)INT64_MIN, 0, UINT64_MAX};

static sqlite3_stmt *bound(ledger_seal *s, size_t which, const uint64_t *values, size_t count) {
    return sql_bind(s->statements[which], values, count);
}

/* False if there is no row. */
static bool read_number(ledger_seal *s, sqlite3_stmt *query, uint64_t *out) {
    const bool found = sql_next_row(s->db, query);
    *out = found ? sql_column(query, 0) : 0;
    sqlite3_reset(query);
    return found;
}

/* ---- Rows ------------------------------------------------------------------------------------ */

static uint64_t hash_of_row(sealed_table table, const uint64_t *values, size_t count) {
    return (uint64_t)hash_bytes(values, count * sizeof *values, table);
}

static uint64_t sum_of_rows(ledger_seal *s, sealed_table table, sqlite3_stmt *rows) {
    uint64_t sum = 0, values[MAX_COLUMNS];
    while (sql_next_row(s->db, rows)) {
        const size_t count = min_u64((uint64_t)sqlite3_column_count(rows), MAX_COLUMNS);
        for (size_t i = 0; i < count; i++)
            values[i] = sql_column(rows, (int)i);
        sum += hash_of_row(table, values, count);
    }
    return sum;
}

static uint64_t sum_of_all_rows(ledger_seal *s) {
    uint64_t sum = 0;
    for (sealed_table table = 0; table < SEALED_TABLES; table++)
        sum += sum_of_rows(s, table, bound(s, ALL_ROWS + table, NULL, 0));
    return sum;
}

void seal_put_row(ledger_seal *s, sealed_table table, const uint64_t *values, size_t count) {
    const size_t key_columns = table == SEALED_JOBS ? 2 : 1;
    s->sum -= sum_of_rows(s, table, bound(s, ONE_ROW + table, values, key_columns));
    s->sum += hash_of_row(table, values, count);
}

void seal_delete_batch(ledger_seal *s, uint64_t batch) {
    s->sum -= sum_of_rows(s, SEALED_BATCHES, bound(s, ONE_ROW + SEALED_BATCHES, VALUES(batch)));
    s->sum -= sum_of_rows(s, SEALED_JOBS, bound(s, JOBS_OF_BATCH, VALUES(batch)));
    sql_change(s->db, bound(s, DELETE_CHECKS, VALUES(batch)));
}

void seal_save(ledger_seal *s) {
    if (s->sum != s->saved_sum)
        sql_change(s->db, bound(s, PUT_SUM, VALUES(LEDGER_FORMAT, s->sum)));
    s->saved_sum = s->sum;
}

static void check_rows(ledger_seal *s) {
    uint64_t stored;
    read_number(s, bound(s, GET_SUM, NULL, 0), &stored);
    if (stored != s->sum || sum_of_all_rows(s) != s->sum)
        sql_fail_damaged(s->db, "its rows do not match their checksum");
}

/* ---- Fields ---------------------------------------------------------------------------------- */

/* The key counts too, so that one job's bytes cannot pass for another's. */
static uint64_t hash_of_field(field_key key, slice bytes) {
    return (uint64_t)hash_bytes(bytes.size ? bytes.data : (const uint8_t *)"", bytes.size,
                                (uint64_t)hash_bytes(&key, sizeof key, 0));
}

static field_key key_in(sqlite3_stmt *row) {
    return (field_key){sql_column(row, 0), sql_column(row, 1), sql_column(row, 2)};
}

static void fail_field(ledger_seal *s, field_key key) {
    spw_error why;
    error_set(&why, SPW_FORMAT, "job %" PRIu64 " of batch %" PRIu64 " does not match its checksum",
              key.job, key.batch);
    sql_fail_damaged(s->db, why.message);
}

void seal_put_field(ledger_seal *s, field_key key, slice bytes) {
    const uint64_t hash = hash_of_field(key, bytes);
    sql_change(s->db, bound(s, PUT_CHECK, VALUES(key.batch, key.job, key.field, hash)));
}

void seal_check_field(ledger_seal *s, field_key key, const slice *bytes) {
    uint64_t hash;
    const bool known =
        read_number(s, bound(s, GET_CHECK, VALUES(key.batch, key.job, key.field)), &hash);
    if (known != (bytes != NULL) || (bytes && hash != hash_of_field(key, *bytes)))
        fail_field(s, key);
}

/* True if it came to the end. */
static bool check_fields(ledger_seal *s, uint64_t most_bytes) {
    field_key *at = &s->checked;
    sqlite3_stmt *row = bound(s, FIELDS_AFTER, VALUES(at->batch, at->job, at->field));
    uint64_t read = 0;
    while (read < most_bytes && sql_next_row(s->db, row)) {
        const slice bytes = sql_blob(s->db, row, 3);
        *at = key_in(row);
        if (sql_column(row, 4) != hash_of_field(*at, bytes))
            fail_field(s, *at);
        read += max_u64(bytes.size, LEAST_BYTES_PER_FIELD);
    }
    sqlite3_reset(row);
    if (read < most_bytes)
        *at = before_all;
    return read < most_bytes;
}

/* ---- The whole file -------------------------------------------------------------------------- */

static void check_structure(ledger_seal *s) {
    uint64_t sound;
    read_number(s, bound(s, CHECK_STRUCTURE, NULL, 0), &sound);
    if (!sound)
        sql_fail_damaged(s->db, "it fails SQLite's integrity check");
}

static void seal_as_it_is(ledger_seal *s) {
    sql_run(s->db, "BEGIN IMMEDIATE; DELETE FROM checks");
    for (sqlite3_stmt *row = bound(s, ALL_FIELDS, NULL, 0); sql_next_row(s->db, row);)
        seal_put_field(s, key_in(row), sql_blob(s->db, row, 3));
    s->sum = sum_of_all_rows(s);
    sql_change(s->db, bound(s, PUT_SUM, VALUES(LEDGER_FORMAT, s->sum)));
    sql_commit(s->db);
}

void seal_open(ledger_seal *s, sql *db) {
    *s = (ledger_seal){.db = db, .checked = before_all};
    if (!sql_is_sound(db))
        return;
    sqlite3_db_config(db->sqlite, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, NULL);
    sql_run(db, "BEGIN IMMEDIATE");
    sql_run(db, schema);
    sql_commit(db);
    sql_prepare(db, texts, s->statements, STATEMENT_COUNT);
    check_structure(s);
    if (read_number(s, bound(s, GET_SUM, NULL, 0), &s->sum)) {
        check_rows(s);
        check_fields(s, UINT64_MAX);
    } else {
        seal_as_it_is(s);
    }
    s->saved_sum = s->sum;
}

void seal_close(ledger_seal *s) {
    sql_finalize(s->statements, STATEMENT_COUNT);
}

bool seal_names_this_format(sql *db) {
    sql trial = *db; /* A file with no seal is not a failure. */
    return sql_number(&trial, "SELECT format FROM seal") == LEDGER_FORMAT;
}

void seal_check_some(ledger_seal *s) {
    if (!sql_is_sound(s->db))
        return;
    /* SQLite's cache would hide what has happened to the file. */
    sqlite3_db_release_memory(s->db->sqlite);
    if (!check_fields(s, BYTES_PER_CHECK))
        return;
    check_rows(s);
    uint64_t file_bytes;
    read_number(s, bound(s, FILE_BYTES, NULL, 0), &file_bytes);
    if (file_bytes <= MAX_STRUCTURE_BYTES)
        check_structure(s);
}
