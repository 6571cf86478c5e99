/* The ledger's rows and the jobs' bytes, in SQLite.
 *
 * Writes gather in one transaction until ledger_db_commit(). After a failure every call does
 * nothing, and the commit reports it. One thread at a time may use a database.
 *
 * Whatever is read is checked. A damaged file is set aside, and an empty one takes its place. */
#pragma once

#include "ledger/ledger.h"

#define SET_ASIDE_ENDING ".damaged"

typedef struct ledger_db ledger_db;

/* Creates the file if it is missing, checks it, and restores its rows into an empty ledger. */
spw_status ledger_db_open(const char *path, ledger *l, int64_t now, ledger_db **out,
                          spw_error *err);
void ledger_db_close(ledger_db *db);

/* Carries out an action of the ledger that adds, changes or deletes a row. */
void ledger_db_write(ledger_db *db, const ledger_action *row);

/* The kinds of bytes that a job can have in the table `parts`. These numbers are stored. */
typedef enum {
    JOB_NO_FIELD = -1,
    JOB_PAYLOAD = 0,
    JOB_RESULT = 1,
    JOB_FAILURE_TEXT = 2 /* what the last actor to fail the job said */
} job_field;

void ledger_db_put(ledger_db *db, uint64_t batch, uint32_t index, job_field field, slice bytes);
/* Appends the field's bytes. Only the failure text may be missing. */
void ledger_db_get(ledger_db *db, uint64_t batch, uint32_t index, job_field field, buffer *out);
/* The total size of all jobs' fields. */
uint64_t ledger_db_stored_bytes(const ledger_db *db);

/* Checks the next few MiB of the file. Call it between two transactions. */
void ledger_db_check_some(ledger_db *db);

/* Damage is not a failure. Ask ledger_db_is_set_aside() before using what was read. */
spw_status ledger_db_commit(ledger_db *db, spw_error *err);

/* True from when a damaged file is set aside until ledger_db_take_damage(). Meanwhile nothing is
 * written or read, since the rows belong to a ledger that the new file does not know. */
bool ledger_db_is_set_aside(const ledger_db *db);
/* Gives the reason once, and the caller must then go on with an empty ledger. It does not block. */
bool ledger_db_take_damage(ledger_db *db, spw_error *damage);

/* Copies a database, live or not, as of one moment. If it is damaged, this sets `damage`, leaves no
 * copy, and succeeds. */
spw_status ledger_db_copy(const char *from, const char *to, spw_error *damage, spw_error *err);
