#include "hub/jobs/ledger_db.h"

#include "base/file.h"
#include "hub/jobs/ledger_seal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* In SQLite's header, the byte that says who may write the file, and its value with a log. */
#define WRITE_VERSION_AT 18
#define WRITE_VERSION_OF_WAL 2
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
    SAVE_RUN,
    ADD_BATCH,
    SAVE_JOB,
    PUT_PART,
    GET_PART,
    SIZE_OF_PART,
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
    [SAVE_RUN] = "INSERT OR REPLACE INTO run VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
    [ADD_BATCH] = "INSERT INTO batches VALUES (?, ?)",
    [SAVE_JOB] = "INSERT OR REPLACE INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
    [PUT_PART] = "INSERT OR REPLACE INTO parts VALUES (?, ?, ?, ?)",
    [GET_PART] = "SELECT bytes FROM parts WHERE batch = ? AND job = ? AND part = ?",
    [SIZE_OF_PART] = "SELECT length(bytes) FROM parts WHERE batch = ? AND job = ? AND part = ?",
    [SIZE_OF_PARTS] = "SELECT coalesce(sum(length(bytes)), 0) FROM parts WHERE batch = ?",
    [DELETE_PARTS] = "DELETE FROM parts WHERE batch = ?",
    [DELETE_JOBS] = "DELETE FROM jobs WHERE batch = ?",
    [DELETE_BATCH] = "DELETE FROM batches WHERE number = ?",
    [LOAD_RUN] = "SELECT * FROM run",
    [LOAD_BATCHES] = "SELECT * FROM batches ORDER BY number",
    [LOAD_JOBS] = "SELECT * FROM jobs WHERE batch = ? ORDER BY job",
};

struct ledger_db {
    char path[PATH_MAX];
    sql sql;
    sqlite3_stmt *statements[STATEMENT_COUNT];
    ledger_seal seal;
    uint64_t stored_bytes;
    bool is_newer;    /* its format is refused, and the file is left alone */
    spw_error damage; /* why the file was set aside, until the owner takes it */
};

static sqlite3_stmt *bound(ledger_db *db, statement which, const uint64_t *values, size_t count) {
    return sql_bind(db->statements[which], values, count);
}

static uint32_t small_column(sqlite3_stmt *s, int index) {
    return (uint32_t)min_u64(sql_column(s, index), UINT32_MAX);
}

static uint64_t read_size(ledger_db *db, sqlite3_stmt *s) {
    const uint64_t bytes = sql_next_row(&db->sql, s) ? sql_column(s, 0) : 0;
    sqlite3_reset(s);
    return bytes;
}

bool ledger_db_is_set_aside(const ledger_db *db) {
    return db->damage.status != SPW_OK;
}

/* ---- Rows and fields ------------------------------------------------------------------------- */

static void put_row(ledger_db *db, sealed_table table, const uint64_t *values, size_t count) {
    static const statement writes[SEALED_TABLES] = {SAVE_RUN, ADD_BATCH, SAVE_JOB};
    seal_put_row(&db->seal, table, values, count);
    sql_change(&db->sql, bound(db, writes[table], values, count));
}

static void put_field(ledger_db *db, field_key key, slice bytes) {
    seal_put_field(&db->seal, key, bytes);
    sqlite3_stmt *s = bound(db, PUT_PART, VALUES(key.batch, key.job, key.field));
    sql_check(&db->sql, sqlite3_bind_blob64(s, 4, bytes.data, bytes.size, SQLITE_STATIC));
    sql_change(&db->sql, s);
}

/* The first release knows the table `run` with no task, so the task is a field of a batch that
 * cannot exist. It names its epoch, as that release may begin another and leave the field. */
static const field_key task_key = {UINT64_MAX, 0, 0};

static void put_task(ledger_db *db, const ledger_run_row *run) {
    uint8_t bytes[sizeof run->epoch + LEDGER_MAX_TASK];
    const size_t length = strlen(run->options.task);
    element_store(bytes, 0, sizeof run->epoch, run->epoch);
    memcpy(bytes + sizeof run->epoch, run->options.task, length);
    if (length)
        put_field(db, task_key, (slice){bytes, sizeof run->epoch + length});
}

static void get_task(ledger_db *db, ledger_run_row *run) {
    sqlite3_stmt *s = bound(db, GET_PART, VALUES(task_key.batch, task_key.job, task_key.field));
    reader in = reader_of(sql_next_row(&db->sql, s) ? sql_blob(&db->sql, s, 0) : (slice){0});
    if (read_u64(&in) == run->epoch && in.left)
        read_into(&in, run->options.task, min_u64(in.left, LEDGER_MAX_TASK));
    sqlite3_reset(s);
}

void ledger_db_write(ledger_db *db, const ledger_action *row) {
    const ledger_run_row *run = &row->run;
    const ledger_options *o = &run->options;
    const ledger_job_row *job = &row->job;
    if (ledger_db_is_set_aside(db))
        return;
    if (row->kind == LEDGER_SAVE_RUN) {
        put_row(db, SEALED_RUN,
                VALUES(0, run->epoch, run->trainer, run->next_batch, run->lease_ceiling, o->policy,
                       o->max_attempts, o->first_lease_ms, o->least_lease_ms, o->deadline_ms,
                       o->in_flight));
        put_task(db, run);
    } else if (row->kind == LEDGER_ADD_BATCH) {
        put_row(db, SEALED_BATCHES, VALUES(row->batch.number, row->batch.min_version));
    } else if (row->kind == LEDGER_DELETE_BATCH) {
        db->stored_bytes -= read_size(db, bound(db, SIZE_OF_PARTS, VALUES(row->batch.number)));
        seal_delete_batch(&db->seal, row->batch.number);
        for (statement which = DELETE_PARTS; which <= DELETE_BATCH; which++)
            sql_change(&db->sql, bound(db, which, VALUES(row->batch.number)));
    } else {
        put_row(db, SEALED_JOBS,
                VALUES(job->batch, job->index, job->size, job->state, job->attempts, job->cause,
                       job->lease, job->actor));
    }
}

void ledger_db_put(ledger_db *db, uint64_t batch, uint32_t index, job_field field, slice bytes) {
    if (ledger_db_is_set_aside(db))
        return;
    const uint64_t replaced = read_size(db, bound(db, SIZE_OF_PART, VALUES(batch, index, field)));
    db->stored_bytes += bytes.size - replaced;
    put_field(db, (field_key){batch, index, field}, bytes);
}

void ledger_db_get(ledger_db *db, uint64_t batch, uint32_t index, job_field field, buffer *out) {
    if (ledger_db_is_set_aside(db))
        return;
    sqlite3_stmt *s = bound(db, GET_PART, VALUES(batch, index, field));
    const bool found = sql_next_row(&db->sql, s);
    const slice bytes = found ? sql_blob(&db->sql, s, 0) : (slice){0};
    seal_check_field(&db->seal, (field_key){batch, index, field}, found ? &bytes : NULL);
    if (!found && field != JOB_FAILURE_TEXT && sql_is_sound(&db->sql))
        error_set(&db->sql.failure, SPW_FORMAT, "job %" PRIu32 " of batch %" PRIu64 " is damaged",
                  index, batch);
    if (sql_is_sound(&db->sql))
        buffer_put(out, bytes.data, bytes.size);
    sqlite3_reset(s);
}

uint64_t ledger_db_stored_bytes(const ledger_db *db) {
    return db->stored_bytes;
}

void ledger_db_check_some(ledger_db *db) {
    seal_check_some(&db->seal);
}

/* ---- Restoring ------------------------------------------------------------------------------- */

static spw_status restore_batch(ledger_db *db, ledger *l, const ledger_batch_row *batch,
                                int64_t now, spw_error *err) {
    TRY(ledger_restore_batch(l, batch, err));
    db->stored_bytes += read_size(db, bound(db, SIZE_OF_PARTS, VALUES(batch->number)));
    for (sqlite3_stmt *s = bound(db, LOAD_JOBS, VALUES(batch->number));
         sql_next_row(&db->sql, s);) {
        ledger_job_row job = {.batch = batch->number,
                              .index = small_column(s, 1),
                              .size = small_column(s, 2),
                              .state = small_column(s, 3),
                              .attempts = small_column(s, 4),
                              .cause = small_column(s, 5),
                              .lease = sql_column(s, 6),
                              .actor = sql_column(s, 7)};
        TRY(ledger_restore_job(l, &job, now, err));
    }
    return SPW_OK;
}

static spw_status restore(ledger_db *db, ledger *l, int64_t now, spw_error *err) {
    for (sqlite3_stmt *s = bound(db, LOAD_RUN, NULL, 0); sql_next_row(&db->sql, s);) {
        ledger_run_row run = {.epoch = sql_column(s, 1),
                              .trainer = sql_column(s, 2),
                              .next_batch = sql_column(s, 3),
                              .lease_ceiling = sql_column(s, 4),
                              .options = {.policy = small_column(s, 5),
                                          .max_attempts = small_column(s, 6),
                                          .first_lease_ms = small_column(s, 7),
                                          .least_lease_ms = small_column(s, 8),
                                          .deadline_ms = small_column(s, 9),
                                          .in_flight = sql_column(s, 10)}};
        get_task(db, &run);
        TRY(ledger_restore_run(l, &run, err));
    }
    for (sqlite3_stmt *s = bound(db, LOAD_BATCHES, NULL, 0); sql_next_row(&db->sql, s);)
        TRY(restore_batch(db, l, &(ledger_batch_row){sql_column(s, 0), sql_column(s, 1)}, now,
                          err));
    return error_copy(err, &db->sql.failure);
}

/* Restores into a ledger of its own, so that bad rows leave nothing behind in the real one. */
static void try_restoring(ledger_db *db) {
    ledger *trial = NULL;
    spw_error why;
    if (!sql_is_sound(&db->sql))
        return;
    if (ledger_open(&trial, &why) != SPW_OK || restore(db, trial, 0, &why) != SPW_OK)
        db->sql.failure = why;
    ledger_close(trial);
    db->stored_bytes = 0;
}

/* ---- The file -------------------------------------------------------------------------------- */

/* SQLite would open such a file, but only for reading. Closing a descriptor drops the process's
 * locks on the file, so this must come before SQLite has it open. */
static bool header_forbids_writing(const char *path) {
    file f = {0};
    uint8_t version = 0;
    if (file_open(&f, path, NULL) == SPW_OK)
        file_read(&f, WRITE_VERSION_AT, &version, sizeof version, NULL);
    file_close(&f);
    return version > WRITE_VERSION_OF_WAL;
}

static uint32_t read_format(ledger_db *db) {
    const uint32_t format = (uint32_t)sql_number(&db->sql, "PRAGMA user_version");
    if (format <= LEDGER_FORMAT)
        return format;
    db->is_newer =
        __builtin_popcount(format ^ LEDGER_FORMAT) > 1 || !seal_names_this_format(&db->sql);
    if (db->is_newer)
        error_set(&db->sql.failure, SPW_FORMAT,
                  "its format, %u, needs a newer Sparrow than %s. If none has used it, it is "
                  "damaged: delete it, and the trainer submits its open batches again",
                  format, spw_release());
    else
        sql_fail_damaged(&db->sql, "its header names the wrong format");
    return format;
}

static void open_file(ledger_db *db) {
    sql *s = &db->sql;
    const bool forbidden = header_forbids_writing(db->path);
    sql_open(s, db->path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE);
    if (forbidden)
        sql_fail_damaged(s, "its header is wrong");
    const uint32_t format = read_format(db);
    sql_run(s, "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
               "PRAGMA journal_size_limit = 67108864; PRAGMA cell_size_check = ON");
    /* Results pass through once. Some distributions' SQLite would write each again as zeros, and
     * the default cache and checkpoint interval hold only a few hundred of them. */
    sql_run(s, "PRAGMA secure_delete = OFF; PRAGMA cache_size = -16384;"
               "PRAGMA wal_autocheckpoint = 4096");
    if (format == 0)
        sql_run(s, schema);
    sql_prepare(s, statement_texts, db->statements, STATEMENT_COUNT);
    seal_open(&db->seal, s);
    s->was_writable = sql_is_sound(s);
    try_restoring(db);
}

static void close_file(ledger_db *db) {
    seal_close(&db->seal);
    sql_finalize(db->statements, STATEMENT_COUNT);
    sql_close(&db->sql);
}

static bool is_damaged(const ledger_db *db) {
    return db->sql.failure.status == SPW_FORMAT && !db->is_newer;
}

typedef struct {
    char text[PATH_MAX + 16];
} sibling_path;

static sibling_path sibling(const char *path, const char *ending) {
    sibling_path out;
    snprintf(out.text, sizeof out.text, "%s%s", path, ending);
    return out;
}

static void remove_log(const char *path) {
    path_remove(sibling(path, "-wal").text);
    path_remove(sibling(path, "-shm").text);
}

static void set_aside_if_damaged(ledger_db *db) {
    if (!is_damaged(db))
        return;
    error_set(&db->damage, SPW_FORMAT, "%s: %s", db->path, db->sql.failure.message);
    close_file(db);
    /* The log goes first, or a crash could leave it beside the new file. */
    remove_log(db->path);
    if (rename(db->path, sibling(db->path, SET_ASIDE_ENDING).text) != 0 && path_exists(db->path))
        error_set_errno(&db->sql.failure, SPW_IO, "it is damaged, and cannot be set aside");
    else
        open_file(db);
}

spw_status ledger_db_commit(ledger_db *db, spw_error *err) {
    seal_save(&db->seal);
    sql_commit(&db->sql);
    if (!ledger_db_is_set_aside(db))
        set_aside_if_damaged(db);
    return sql_is_sound(&db->sql) ? SPW_OK : error_copy(err, &db->sql.failure);
}

bool ledger_db_take_damage(ledger_db *db, spw_error *damage) {
    if (!ledger_db_is_set_aside(db))
        return false;
    *damage = db->damage;
    db->damage.status = SPW_OK;
    return true;
}

spw_status ledger_db_open(const char *path, ledger *l, int64_t now, ledger_db **out,
                          spw_error *err) {
    ledger_db *db = calloc(1, sizeof *db);
    if (!db)
        return FAIL_MEMORY(err);
    snprintf(db->path, sizeof db->path, "%s", path);
    open_file(db);
    set_aside_if_damaged(db);
    const spw_status status = restore(db, l, now, err);
    if (status == SPW_OK) {
        *out = db;
        return SPW_OK;
    }
    error_prefix(err, "cannot open the ledger %s", path);
    ledger_db_close(db);
    return status;
}

void ledger_db_close(ledger_db *db) {
    if (db)
        close_file(db);
    free(db);
}

static void copy_pages(const char *from, ledger_db *copy) {
    sql source, *to = &copy->sql;
    if (!sql_open(&source, from, SQLITE_OPEN_READWRITE)) {
        to->failure = source.failure;
    } else if (sql_open(to, copy->path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE)) {
        sqlite3_backup *backup = sqlite3_backup_init(to->sqlite, "main", source.sqlite, "main");
        const int stepped = backup ? sqlite3_backup_step(backup, -1) : SQLITE_ERROR;
        sqlite3_backup_finish(backup);
        sql_check(to, stepped);
    }
    sql_close(to);
    sql_close(&source);
}

spw_status ledger_db_copy(const char *from, const char *to, spw_error *damage, spw_error *err) {
    ledger_db copy = {0};
    snprintf(copy.path, sizeof copy.path, "%s", to);
    copy_pages(from, &copy);
    if (sql_is_sound(&copy.sql))
        open_file(&copy);
    close_file(&copy);
    if (is_damaged(&copy)) {
        *damage = copy.sql.failure;
        remove_log(to);
        path_remove(to);
    } else if (!sql_is_sound(&copy.sql)) {
        return FAIL(err, copy.sql.failure.status, "cannot copy the ledger %s: %s", from,
                    copy.sql.failure.message);
    }
    return SPW_OK;
}
