/* A connection to SQLite that remembers its first failure, and then does nothing. The failure is
 * SPW_FORMAT if the file is damaged. */
#pragma once

#include "base/bytes.h"

#include <sqlite3.h>

typedef struct {
    sqlite3 *sqlite;
    bool was_writable;
    spw_error failure;
} sql;

static inline bool sql_is_sound(const sql *db) {
    return db->failure.status == SPW_OK;
}

/* Call sql_close() even if this fails, after finalizing the statements. */
bool sql_open(sql *db, const char *path, int flags);
void sql_close(sql *db);

/* Takes note of one of SQLite's result codes. False once anything has failed. */
bool sql_check(sql *db, int result);
void sql_fail_damaged(sql *db, const char *why);

void sql_run(sql *db, const char *text);
/* The first column of the first row, or zero. */
uint64_t sql_number(sql *db, const char *text);
void sql_prepare(sql *db, const char *const *texts, sqlite3_stmt **statements, size_t count);
void sql_finalize(sqlite3_stmt **statements, size_t count);

#define VALUES(...) (const uint64_t[]){__VA_ARGS__}, COUNT_OF(((const uint64_t[]){__VA_ARGS__}))

/* Resets the statement and binds its first parameters. */
sqlite3_stmt *sql_bind(sqlite3_stmt *s, const uint64_t *values, size_t count);
bool sql_next_row(sql *db, sqlite3_stmt *s);

/* Runs a statement that writes, in a transaction that lasts until sql_commit(). */
void sql_change(sql *db, sqlite3_stmt *s);
void sql_commit(sql *db);

/* Unsigned values keep their bits in SQLite's signed integers. */
static inline uint64_t sql_column(sqlite3_stmt *s, int index) {
    return (uint64_t)sqlite3_column_int64(s, index);
}

/* Valid until the statement moves on. */
slice sql_blob(sql *db, sqlite3_stmt *s, int index);
