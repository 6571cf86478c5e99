/* The ledger's rows and the jobs' bytes, in SQLite.
 *
 * Writes gather in one transaction until ledger_db_commit(). After a failure every call does
 * nothing, and the commit reports it. One thread at a time may use a database. */
#pragma once

#include "ledger/ledger.h"

#define LEDGER_FORMAT 1

typedef struct ledger_db ledger_db;

/* Creates the file if it is missing, and restores its rows into an empty ledger. */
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

spw_status ledger_db_commit(ledger_db *db, spw_error *err);

/* Copies a database, live or not, as of one moment. */
spw_status ledger_db_copy(const char *from, const char *to, spw_error *err);
