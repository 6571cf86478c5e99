#include "hub/jobs/ledger_db.h"

#include <inttypes.h>
#include <sqlite3.h>
#include <stdlib.h>

#define BUSY_LIMIT_MS 10000
#define TEXT_OF(number) #number
#define SET_FORMAT(number) "PRAGMA user_version = " TEXT_OF(number) ";"

static const char schema[] =
    "BEGIN;"
    "CREATE TABLE run (id INTEGER PRIMARY KEY CHECK (id = 0), epoch, trainer, next_batch,"
    " lease_ceiling, policy, max_attempts, first_lease_ms, least_lease_ms, deadline_ms, in_flight);"
    "CREATE TABLE batches (number INTEGER PRIMARY KEY, min_version);"
    "CREATE TABLE jobs (batch, job, size, state, attempts, cause, lease, actor,"
    " PRIMARY KEY (batch, job)) WITHOUT ROWID;"
    "CREATE TABLE parts (batch, job, part, bytes BLOB, PRIMARY KEY (batch, job, part));" SET_FORMAT(
        LEDGER_FORMAT) "COMMIT;";

typedef enum {
    BEGIN,
    COMMIT,
    SAVE_RUN,
    ADD_BATCH,
    SAVE_JOB,
    PUT_PART,
    GET_PART,
    SIZE_OF_PARTS,
    DELETE_PARTS,
    DELETE_JOBS,
    DELETE_BATCH,
    LOAD_RUN,
    LOAD_BATCHES,
    LOAD_JOBS,
    STATEMENT_COUNT
} statement;

static const char *const statement_texts[STATEMENT_COUNT] = {
    [BEGIN] = "BEGIN IMMEDIATE",
    [COMMIT] = "COMMIT",
    [SAVE_RUN] = "INSERT OR REPLACE INTO run VALUES (0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    [ADD_BATCH] = "INSERT INTO batches VALUES (?, ?)",
    [SAVE_JOB] = "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
    [PUT_PART] = "INSERT OR REPLACE INTO parts VALUES (?, ?, ?, ?)",
    [GET_PART] = "SELECT bytes FROM parts WHERE batch = ? AND job = ? AND part = ?",
    [SIZE_OF_PARTS] = "SELECT coalesce(sum(length(bytes)), 0) FROM parts WHERE batch = ?",
    [DELETE_PARTS] = "DELETE FROM parts WHERE batch = ?",
    [DELETE_JOBS] = "DELETE FROM jobs WHERE batch = ?",
    [DELETE_BATCH] = "DELETE FROM batches WHERE number = ?",
    [LOAD_RUN] = "SELECT * FROM run",
    [LOAD_BATCHES] = "SELECT * FROM batches ORDER BY number",
    [LOAD_JOBS] = "SELECT * FROM jobs WHERE batch = ? ORDER BY job",
};

struct ledger_db {
    sqlite3 *sqlite;
    sqlite3_stmt *statements[STATEMENT_COUNT];
    uint64_t stored_bytes;
    spw_error failure;
};

static bool check(ledger_db *db, int result) {
    bool fine = result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE;
    if (!fine && db->failure.status == SPW_OK)
        error_set(&db->failure,
                  result == SQLITE_CORRUPT || result == SQLITE_NOTADB ? SPW_FORMAT : SPW_IO, "%s",
                  sqlite3_errmsg(db->sqlite));
    return db->failure.status == SPW_OK;
}

#define VALUES(...) (const uint64_t[]){__VA_ARGS__}, COUNT_OF(((const uint64_t[]){__VA_ARGS__}))

/* Unsigned values keep their bits in SQLite's signed integers. */
static sqlite3_stmt *bound(ledger_db *db, statement which, const uint64_t *values, size_t count) {
    sqlite3_stmt *s = db->statements[which];
    sqlite3_reset(s);
    for (size_t i = 0; i < count; i++)
        sqlite3_bind_int64(s, (int)i + 1, (sqlite3_int64)values[i]);
    return s;
}

static bool next_row(ledger_db *db, sqlite3_stmt *s) {
    if (db->failure.status != SPW_OK)
        return false;
    int result = sqlite3_step(s);
    return check(db, result) && result == SQLITE_ROW;
}

static void change(ledger_db *db, sqlite3_stmt *s) {
    if (sqlite3_get_autocommit(db->sqlite))
        next_row(db, bound(db, BEGIN, NULL, 0));
    next_row(db, s);
}

static uint64_t column(sqlite3_stmt *s, int index) {
    return (uint64_t)sqlite3_column_int64(s, index);
}

static uint32_t small_column(sqlite3_stmt *s, int index) {
    return (uint32_t)min_u64(column(s, index), UINT32_MAX);
}

static uint64_t size_of_parts(ledger_db *db, uint64_t batch) {
    sqlite3_stmt *s = bound(db, SIZE_OF_PARTS, VALUES(batch));
    uint64_t bytes = next_row(db, s) ? column(s, 0) : 0;
    sqlite3_reset(s);
    return bytes;
}

void ledger_db_write(ledger_db *db, const ledger_action *row) {
    const ledger_run_row *run = &row->run;
    const ledger_options *o = &run->options;
    const ledger_job_row *job = &row->job;
    if (row->kind == LEDGER_SAVE_RUN) {
        change(db, bound(db, SAVE_RUN,
                         VALUES(run->epoch, run->trainer, run->next_batch, run->lease_ceiling,
                                o->policy, o->max_attempts, o->first_lease_ms, o->least_lease_ms,
                                o->deadline_ms, o->in_flight)));
    } else if (row->kind == LEDGER_ADD_BATCH) {
        change(db, bound(db, ADD_BATCH, VALUES(row->batch.number, row->batch.min_version)));
    } else if (row->kind == LEDGER_DELETE_BATCH) {
        db->stored_bytes -= size_of_parts(db, row->batch.number);
        for (statement which = DELETE_PARTS; which <= DELETE_BATCH; which++)
            change(db, bound(db, which, VALUES(row->batch.number)));
    } else {
        change(db, bound(db, SAVE_JOB,
                         VALUES(job->batch, job->index, job->size, job->state, job->attempts,
                                job->cause, job->lease, job->actor)));
    }
}

void ledger_db_put(ledger_db *db, uint64_t batch, uint32_t index, job_field field, slice bytes) {
    buffer replaced = {0};
    if (field == JOB_FAILURE_TEXT)
        ledger_db_get(db, batch, index, field, &replaced);
    db->stored_bytes += bytes.size - replaced.size;
    buffer_free(&replaced);
    sqlite3_stmt *s = bound(db, PUT_PART, VALUES(batch, index, field));
    check(db, sqlite3_bind_blob64(s, 4, bytes.data, bytes.size, SQLITE_STATIC));
    change(db, s);
}

void ledger_db_get(ledger_db *db, uint64_t batch, uint32_t index, job_field field, buffer *out) {
    sqlite3_stmt *s = bound(db, GET_PART, VALUES(batch, index, field));
    if (next_row(db, s)) {
        const void *bytes = sqlite3_column_blob(s, 0);
        buffer_put(out, bytes, (size_t)sqlite3_column_bytes(s, 0));
    } else if (field != JOB_FAILURE_TEXT && db->failure.status == SPW_OK) {
        error_set(&db->failure, SPW_FORMAT, "job %" PRIu32 " of batch %" PRIu64 " is damaged",
                  index, batch);
    }
    sqlite3_reset(s);
}

uint64_t ledger_db_stored_bytes(const ledger_db *db) {
    return db->stored_bytes;
}

spw_status ledger_db_commit(ledger_db *db, spw_error *err) {
    if (!sqlite3_get_autocommit(db->sqlite))
        next_row(db, bound(db, COMMIT, NULL, 0));
    return db->failure.status == SPW_OK ? SPW_OK : error_copy(err, &db->failure);
}

static spw_status restore_batch(ledger_db *db, ledger *l, const ledger_batch_row *batch,
                                int64_t now, spw_error *err) {
    TRY(ledger_restore_batch(l, batch, err));
    db->stored_bytes += size_of_parts(db, batch->number);
    for (sqlite3_stmt *s = bound(db, LOAD_JOBS, VALUES(batch->number)); next_row(db, s);) {
        ledger_job_row job = {.batch = batch->number,
                              .index = small_column(s, 1),
                              .size = small_column(s, 2),
                              .state = small_column(s, 3),
                              .attempts = small_column(s, 4),
                              .cause = small_column(s, 5),
                              .lease = column(s, 6),
                              .actor = column(s, 7)};
        TRY(ledger_restore_job(l, &job, now, err));
    }
    return SPW_OK;
}

static spw_status restore(ledger_db *db, ledger *l, int64_t now, spw_error *err) {
    for (sqlite3_stmt *s = bound(db, LOAD_RUN, NULL, 0); next_row(db, s);) {
        ledger_run_row run = {.epoch = column(s, 1),
                              .trainer = column(s, 2),
                              .next_batch = column(s, 3),
                              .lease_ceiling = column(s, 4),
                              .options = {.policy = small_column(s, 5),
                                          .max_attempts = small_column(s, 6),
                                          .first_lease_ms = small_column(s, 7),
                                          .least_lease_ms = small_column(s, 8),
                                          .deadline_ms = small_column(s, 9),
                                          .in_flight = column(s, 10)}};
        TRY(ledger_restore_run(l, &run, err));
    }
    for (sqlite3_stmt *s = bound(db, LOAD_BATCHES, NULL, 0); next_row(db, s);)
        TRY(restore_batch(db, l, &(ledger_batch_row){column(s, 0), column(s, 1)}, now, err));
    return ledger_db_commit(db, err);
}

static void run_text(ledger_db *db, const char *text) {
    if (db->failure.status == SPW_OK)
        check(db, sqlite3_exec(db->sqlite, text, NULL, NULL, NULL));
}

static spw_status connect_to(ledger_db *db, const char *path, int flags, spw_error *err) {
    if (check(db, sqlite3_open_v2(path, &db->sqlite, flags, NULL)))
        sqlite3_busy_timeout(db->sqlite, BUSY_LIMIT_MS);
    return error_copy(err, &db->failure);
}

static spw_status prepare(ledger_db *db, const char *path, spw_error *err) {
    TRY(connect_to(db, path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, err));
    sqlite3_stmt *s = NULL;
    check(db, sqlite3_prepare_v2(db->sqlite, "PRAGMA user_version", -1, &s, NULL));
    uint32_t format = next_row(db, s) ? small_column(s, 0) : 0;
    sqlite3_finalize(s);
    if (format > LEDGER_FORMAT)
        return FAIL(err, SPW_FORMAT, "its format, %u, needs a newer Sparrow than %s", format,
                    spw_release());
    run_text(db, "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
                 "PRAGMA journal_size_limit = 67108864");
    /* Results pass through once. Some distributions' SQLite would write each again as zeros, and
     * the default cache and checkpoint interval hold only a few hundred of them. */
    run_text(db, "PRAGMA secure_delete = OFF; PRAGMA cache_size = -16384;"
                 "PRAGMA wal_autocheckpoint = 4096");
    if (format == 0)
        run_text(db, schema);
    for (statement i = 0; i < STATEMENT_COUNT && db->failure.status == SPW_OK; i++)
        check(db, sqlite3_prepare_v2(db->sqlite, statement_texts[i], -1, &db->statements[i], NULL));
    return error_copy(err, &db->failure);
}

spw_status ledger_db_open(const char *path, ledger *l, int64_t now, ledger_db **out,
                          spw_error *err) {
    ledger_db *db = calloc(1, sizeof *db);
    if (!db)
        return FAIL_MEMORY(err);
    spw_status status = prepare(db, path, err);
    if (status == SPW_OK)
        status = restore(db, l, now, err);
    if (status == SPW_OK) {
        *out = db;
        return SPW_OK;
    }
    error_prefix(err, "cannot open the ledger %s", path);
    ledger_db_close(db);
    return status;
}

void ledger_db_close(ledger_db *db) {
    if (!db)
        return;
    for (statement i = 0; i < STATEMENT_COUNT; i++)
        sqlite3_finalize(db->statements[i]);
    sqlite3_close(db->sqlite);
    free(db);
}

spw_status ledger_db_copy(const char *from, const char *to, spw_error *err) {
    ledger_db source = {0}, copy = {0};
    spw_status status = connect_to(&source, from, SQLITE_OPEN_READWRITE, err);
    if (status == SPW_OK)
        status = connect_to(&copy, to, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, err);
    if (status == SPW_OK) {
        sqlite3_backup *backup = sqlite3_backup_init(copy.sqlite, "main", source.sqlite, "main");
        int stepped = backup ? sqlite3_backup_step(backup, -1) : SQLITE_ERROR;
        sqlite3_backup_finish(backup);
        check(&copy, stepped);
        status = error_copy(err, &copy.failure);
    }
    if (status != SPW_OK)
        error_prefix(err, "cannot copy the ledger %s", from);
    sqlite3_close(copy.sqlite);
    sqlite3_close(source.sqlite);
    return status;
}
