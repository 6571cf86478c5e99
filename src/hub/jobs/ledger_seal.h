/* Checksums for the ledger's file, since SQLite has none: one for each field of a job, and one sum
 * over all other rows. They are in tables of their own, which the first release ignores.
 *
 * Damage becomes the connection's failure. */
#pragma once

#include "hub/jobs/sql.h"

#define LEDGER_FORMAT 1

/* These numbers are part of the stored sum. */
typedef enum {
    SEALED_RUN = 0,
    SEALED_BATCHES = 1,
    SEALED_JOBS = 2,
    SEALED_TABLES
} sealed_table;

typedef struct {
    uint64_t batch, job, field;
} field_key;

#define SEAL_STATEMENTS 16

typedef struct {
    sql *db;
    sqlite3_stmt *statements[SEAL_STATEMENTS];
    uint64_t sum, saved_sum;
    field_key checked; /* how far seal_check_some() has come */
} ledger_seal;

/* Checks the whole file, or adds checksums if an earlier release wrote it last. */
void seal_open(ledger_seal *s, sql *db);
void seal_close(ledger_seal *s);
/* Whether the file says that it has this release's format, whatever its header says. */
bool seal_names_this_format(sql *db);

/* Call each just before the change that it describes. `values` are all of the row's columns. */
void seal_put_row(ledger_seal *s, sealed_table table, const uint64_t *values, size_t count);
void seal_put_field(ledger_seal *s, field_key key, slice bytes);
void seal_delete_batch(ledger_seal *s, uint64_t batch);
/* Call it just before a commit. */
void seal_save(ledger_seal *s);

/* `bytes` is what was read, or NULL if the field is missing. */
void seal_check_field(ledger_seal *s, field_key key, const slice *bytes);
/* Checks the next few MiB of fields, and after the last of them the other rows. */
void seal_check_some(ledger_seal *s);
