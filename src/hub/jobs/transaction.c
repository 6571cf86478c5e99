#include "hub/jobs/transaction.h"

#include "hub/jobs/stored_result.h"

#include <stdio.h>
#include <stdlib.h>

/* A queued write: a row, or else a field of `row.job`, whose `size` bytes follow this header. */
typedef struct {
    ledger_action row;
    job_field field;
    size_t size;
} write_head;

void transaction_write(transaction *t, const ledger_action *row) {
    buffer_put(&t->writes, &(write_head){*row, JOB_NO_FIELD, 0}, sizeof(write_head));
    t->out_of_memory |= t->writes.failed;
}

void transaction_put(transaction *t, const ledger_job_row *job, job_field field, slice bytes) {
    buffer_put(&t->writes, &(write_head){{.job = *job}, field, bytes.size}, sizeof(write_head));
    buffer_put(&t->writes, bytes.data, bytes.size);
    t->added_bytes += bytes.size;
    t->out_of_memory |= t->writes.failed;
}

void transaction_reply(transaction *t, const peer *to, const message *m, job_field field) {
    if (ARRAY_RESERVE(t->replies, t->reply_capacity, t->reply_count))
        t->replies[t->reply_count++] = (reply){to->slot, to->number, *m, .field = field};
    else
        t->out_of_memory = true;
}

void transaction_check_file(transaction *t) {
    t->checks_file = true;
}

static void drop_replies(transaction *t) {
    while (t->reply_count)
        buffer_free(&t->replies[--t->reply_count].bytes);
}

static void read_field(ledger_db *db, reply *r) {
    const message *m = &r->message;
    if (m->type == MSG_GRANT)
        ledger_db_get(db, m->grant.batch, (uint32_t)m->grant.index, r->field, &r->bytes);
    else
        ledger_db_get(db, m->outcome.batch, (uint32_t)m->outcome.index, r->field, &r->bytes);
}

spw_status transaction_commit(transaction *t, ledger_db *db, size_t result_bytes, spw_error *err) {
    if (t->out_of_memory)
        return FAIL_MEMORY(err);
    if (t->checks_file)
        ledger_db_check_some(db);
    for (reader in = reader_of(buffer_slice(&t->writes)); in.left;) {
        write_head w;
        read_into(&in, &w, sizeof w);
        if (w.field != JOB_NO_FIELD)
            ledger_db_put(db, w.row.job.batch, w.row.job.index, w.field, read_slice(&in, w.size));
        else
            ledger_db_write(db, &w.row);
    }
    for (size_t i = 0, bytes = 0; i < t->reply_count; i++) {
        reply *r = &t->replies[i];
        r->postponed = r->field == JOB_RESULT && bytes >= result_bytes;
        if (r->field != JOB_NO_FIELD && !r->postponed)
            read_field(db, r);
        TRY(buffer_status(&r->bytes, err));
        bytes += r->field == JOB_RESULT ? r->bytes.size : 0;
    }
    TRY(ledger_db_commit(db, err));
    if (ledger_db_is_set_aside(db))
        drop_replies(t);
    return SPW_OK;
}

static void send_result(message *m, slice stored, const peer *to) {
    stored_result result;
    holding used[STORED_VERSIONS];
    m->outcome.dropped = !stored_result_read(stored, &result);
    for (size_t i = 0; i < result.used_count; i++)
        used[i] = (holding){true, (int64_t)result.used[i].version, result.used[i].digest};
    snprintf(m->outcome.text, sizeof m->outcome.text, "%s",
             m->outcome.dropped ? "its result is damaged in the ledger" : result.actor);
    m->outcome.output = (job_output){used, result.used_count, result.payload};
    peer_send(to, m);
}

void reply_send(reply *r, const peer *to) {
    message m = r->message;
    if (r->field == JOB_RESULT) {
        send_result(&m, buffer_slice(&r->bytes), to);
        return;
    }
    if (m.type == MSG_GRANT) {
        m.grant.payload = buffer_slice(&r->bytes);
    } else if (r->bytes.size) {
        spw_error why;
        error_set(&why, SPW_REFUSED, "%s: %.*s", m.outcome.text, (int)r->bytes.size,
                  (const char *)r->bytes.data);
        memcpy(m.outcome.text, why.message, sizeof why.message);
    }
    peer_send(to, &m);
}

void transaction_free(transaction *t) {
    drop_replies(t);
    free(t->replies);
    buffer_free(&t->writes);
    *t = (transaction){0};
}
