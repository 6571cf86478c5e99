/* One commit of the ledger's database, and the messages that must wait for it. The loop fills a
 * transaction, a worker carries it out, and then the loop sends its replies. */
#pragma once

#include "hub/access/roster.h"
#include "hub/jobs/ledger_db.h"

/* A GRANT or an OUTCOME may need a stored field of its job, which is read after the writes. */
typedef struct {
    size_t slot;
    uint64_t connection; /* the peer's number; a reply to an earlier connection is dropped */
    message message;
    job_field field;
    buffer bytes;
    bool postponed; /* a result that was not read, because the commit had read its quota */
} reply;

/* All zeros is an empty transaction. */
typedef struct {
    buffer writes;
    reply *replies;
    size_t reply_count, reply_capacity;
    uint64_t added_bytes; /* of the jobs' fields */
    bool checks_file;
    bool out_of_memory;
} transaction;

static inline bool transaction_is_empty(const transaction *t) {
    return !t->writes.size && !t->reply_count && !t->checks_file && !t->out_of_memory;
}

/* Queues an action of the ledger that changes a row. */
void transaction_write(transaction *t, const ledger_action *row);
void transaction_put(transaction *t, const ledger_job_row *job, job_field field, slice bytes);
void transaction_reply(transaction *t, const peer *to, const message *m, job_field field);
/* Has the worker also check the next part of the database's file. */
void transaction_check_file(transaction *t);

/* Runs on the worker. Once it has read `result_bytes` of results, it postpones the rest. If the
 * file turns out to be damaged, it drops all replies. */
spw_status transaction_commit(transaction *t, ledger_db *db, size_t result_bytes, spw_error *err);

/* Completes the reply with what was read, and sends it. */
void reply_send(reply *r, const peer *to);
void transaction_free(transaction *t);
