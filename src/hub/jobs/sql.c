#include "hub/jobs/sql.h"

#define BUSY_LIMIT_MS 10000

bool sql_open(sql *db, const char *path, int flags) {
    *db = (sql){0};
    const int result = sqlite3_open_v2(path, &db->sqlite, flags, NULL);
    if (result == SQLITE_OK)
        sqlite3_busy_timeout(db->sqlite, BUSY_LIMIT_MS);
    else
        error_set(&db->failure, SPW_IO, "%s", sqlite3_errstr(result));
    return sql_is_sound(db);
}

void sql_close(sql *db) {
    sqlite3_close(db->sqlite);
    db->sqlite = NULL;
}

/* The statements are fixed, so one that SQLite rejects means that the schema or a key is wrong. */
static bool means_damage(const sql *db, int result, int extended) {
    return result == SQLITE_CORRUPT || result == SQLITE_NOTADB || result == SQLITE_ERROR ||
           result == SQLITE_CONSTRAINT || result == SQLITE_MISMATCH || result == SQLITE_TOOBIG ||
           extended == SQLITE_IOERR_READ || extended == SQLITE_IOERR_SHORT_READ ||
           (result == SQLITE_READONLY && db->was_writable);
}

/* The database itself is open by now, so a file that cannot be opened is one of the log's two. */
static bool means_no_log(int result, int extended) {
    return result == SQLITE_CANTOPEN || result == SQLITE_PROTOCOL || result == SQLITE_READONLY ||
           extended == SQLITE_IOERR_SHMOPEN || extended == SQLITE_IOERR_SHMMAP ||
           extended == SQLITE_IOERR_SHMLOCK || extended == SQLITE_IOERR_LOCK ||
           extended == SQLITE_IOERR_RDLOCK;
}

bool sql_check(sql *db, int result) {
    if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE || !sql_is_sound(db))
        return sql_is_sound(db);
    const int extended = sqlite3_extended_errcode(db->sqlite);
    const char *said = sqlite3_errmsg(db->sqlite);
    if (means_damage(db, result, extended))
        sql_fail_damaged(db, said);
    else if (means_no_log(result, extended))
        error_set(
            &db->failure, SPW_IO,
            "%s. SQLite's write-ahead log (WAL) needs a folder that can be written, on a file "
            "system with locks and shared mappings: put the run's folder on a local disk",
            said);
    else
        error_set(&db->failure, SPW_IO, "%s", said);
    return false;
}

void sql_fail_damaged(sql *db, const char *why) {
    if (sql_is_sound(db))
        error_set(&db->failure, SPW_FORMAT, "%s", why);
}

void sql_run(sql *db, const char *text) {
    if (sql_is_sound(db))
        sql_check(db, sqlite3_exec(db->sqlite, text, NULL, NULL, NULL));
}

uint64_t sql_number(sql *db, const char *text) {
    sqlite3_stmt *s = NULL;
    sql_prepare(db, &text, &s, 1);
    const uint64_t number = sql_next_row(db, s) ? sql_column(s, 0) : 0;
    sqlite3_finalize(s);
    return number;
}

void sql_prepare(sql *db, const char *const *texts, sqlite3_stmt **statements, size_t count) {
    for (size_t i = 0; i < count && sql_is_sound(db); i++)
        sql_check(db, sqlite3_prepare_v2(db->sqlite, texts[i], -1, &statements[i], NULL));
}

void sql_finalize(sqlite3_stmt **statements, size_t count) {
    for (size_t i = 0; i < count; i++) {
        sqlite3_finalize(statements[i]);
        statements[i] = NULL;
    }
}

sqlite3_stmt *sql_bind(sqlite3_stmt *s, const uint64_t *values, size_t count) {
    sqlite3_reset(s);
    for (size_t i = 0; s && i < count; i++)
        sqlite3_bind_int64(s, (int)i + 1, (sqlite3_int64)values[i]);
    return s;
}

bool sql_next_row(sql *db, sqlite3_stmt *s) {
    if (!sql_is_sound(db))
        return false;
    const int result = sqlite3_step(s);
    return sql_check(db, result) && result == SQLITE_ROW;
}

void sql_change(sql *db, sqlite3_stmt *s) {
    if (sql_is_sound(db) && sqlite3_get_autocommit(db->sqlite))
        sql_run(db, "BEGIN IMMEDIATE");
    sql_next_row(db, s);
}

void sql_commit(sql *db) {
    if (sql_is_sound(db) && !sqlite3_get_autocommit(db->sqlite))
        sql_run(db, "COMMIT");
}

slice sql_blob(sql *db, sqlite3_stmt *s, int index) {
    const uint8_t *data = sqlite3_column_blob(s, index);
    if (!data && sqlite3_errcode(db->sqlite) == SQLITE_NOMEM)
        sql_check(db, SQLITE_NOMEM);
    return (slice){data, data ? (size_t)sqlite3_column_bytes(s, index) : 0};
}
