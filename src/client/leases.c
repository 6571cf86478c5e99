#include "client/leases.h"

#include "base/text.h"
#include "base/thread.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define RESULT_BACKLOG MIB
/* A recall may arrive right behind its grant, so the engine first gets this long to start it. */
#define LEAST_HELD_MS 1000

typedef enum {
    GRANTED,
    RUNNING,
    FINISHED_IN_UPDATE, /* whether its result stands depends on how the update ends */
    ENDED
} lease_stage;

typedef struct lease {
    spw_job job; /* first, so that the caller's pointer is the lease's */
    uint64_t id, tokens;
    int64_t min_version, arrived_at;
    lease_stage stage;
    bool in_flight, revoked, recalled;
    bool weights_unknown;         /* an update failed while it ran */
    bool start_told, ending_told; /* on the present connection */
    buffer payload;
    buffer used; /* a holding for each version that it has run on */
    message_type ending_type;
    buffer ending; /* the result, or why there is none */
} lease;

static void remove_lease(lease_list *list, lease *gone) {
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i] != gone)
            list->items[kept++] = list->items[i];
    list->count = kept;
    buffer_free(&gone->payload);
    buffer_free(&gone->used);
    buffer_free(&gone->ending);
    free(gone);
}

void leases_free(lease_list *list) {
    for (size_t i = list->count; i-- > 0;)
        remove_lease(list, list->items[i]);
    free(list->items);
}

static lease *find_lease(const lease_list *list, uint64_t id) {
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i]->id == id)
            return list->items[i];
    return NULL;
}

static size_t count_in_stage(const lease_list *list, lease_stage stage) {
    size_t count = 0;
    for (size_t i = 0; i < list->count; i++)
        count += list->items[i]->stage == stage;
    return count;
}

/* A running job stays in the list, since the caller still holds it. */
static void revoke_lease(lease_list *list, lease *l) {
    l->revoked = true;
    if (l->stage != RUNNING)
        remove_lease(list, l);
}

/* ---- On the loop's thread ---- */

void leases_on_down(lease_list *list) {
    list->joined = list->leave_unconfirmed = false;
    /* The hub gives jobs that were not started to others. */
    for (size_t i = list->count; i-- > 0;) {
        list->items[i]->start_told = list->items[i]->ending_told = false;
        if (list->items[i]->stage == GRANTED)
            remove_lease(list, list->items[i]);
    }
}

static spw_status take_grant(lease_list *list, const msg_grant *grant, spw_error *err) {
    if (find_lease(list, grant->lease) || list->count == MAX_HELD_LEASES || list->left)
        return SPW_OK;
    lease *l = ARRAY_RESERVE(list->items, list->capacity, list->count) ? malloc(sizeof *l) : NULL;
    if (!l)
        return FAIL_MEMORY(err);
    *l = (lease){.job = {.batch = grant->batch, .index = grant->index},
                 .id = grant->lease,
                 .min_version = (int64_t)grant->min_version,
                 .arrived_at = clock_ms(),
                 .in_flight = grant->in_flight};
    list->items[list->count++] = l;
    buffer_put(&l->payload, grant->payload.data, grant->payload.size);
    l->job.payload = (spw_bytes){l->payload.data, l->payload.size};
    spw_status status = buffer_status(&l->payload, err);
    if (status != SPW_OK)
        remove_lease(list, l);
    return status;
}

static void take_verdict(lease_list *list, const logger *log, uint64_t id, const char *refusal) {
    lease *l = find_lease(list, id);
    if (l && *refusal)
        log_line(log, "the hub refused the result of job %" PRIu64 " in batch %" PRIu64 ": %s",
                 l->job.index, l->job.batch, refusal);
    if (l)
        revoke_lease(list, l);
}

static void take_recall(lease_list *list, uint64_t id) {
    lease *l = find_lease(list, id);
    if (l)
        l->recalled = true;
}

spw_status leases_on_message(lease_list *list, const message *m, const logger *log,
                             spw_error *err) {
    if (m->type == MSG_GRANT)
        return take_grant(list, &m->grant, err);
    if (m->type == MSG_RECALL)
        take_recall(list, m->recall);
    else if (m->type == MSG_LEAVE)
        list->leave_unconfirmed = false;
    else if (m->type == MSG_REVOKE)
        take_verdict(list, log, m->revoke, "");
    else if (m->type == MSG_VERDICT)
        take_verdict(list, log, m->verdict.lease, m->verdict.refusal);
    else if (m->type < MSG_HASHES || m->type > MSG_WITHDRAWN)
        return message_unexpected(m->type, err);
    return SPW_OK;
}

static void join(lease_list *list, const char *task_name, conn *hub) {
    uint64_t held[MAX_HELD_LEASES];
    for (size_t i = 0; i < list->count; i++)
        held[i] = list->items[i]->id;
    message m = {MSG_JOIN,
                 .join = {.draining = list->draining, .leases = held, .count = list->count}};
    snprintf(m.join.task, sizeof m.join.task, "%s", task_name);
    conn_send(hub, &m);
    list->joined = true;
    list->drain_told = list->draining;
}

static void tell(const lease *l, message_type type, conn *hub) {
    const uint32_t tokens = (uint32_t)min_u64(l->tokens, UINT32_MAX);
    message m = {.type = type};
    if (type == MSG_PROGRESS) {
        m.progress = (msg_progress){l->id, tokens};
    } else if (type == MSG_RESULT) {
        const job_output output = {(const holding *)l->used.data, l->used.size / sizeof(holding),
                                   buffer_slice(&l->ending)};
        m.result = (msg_result){l->id, tokens, output};
    } else {
        m.fail = (msg_fail){.lease = l->id, .tokens = tokens};
        memcpy(m.fail.why, l->ending.data, l->ending.size);
    }
    conn_send(hub, &m);
}

static void hand_back_recalled(lease_list *list, conn *hub, int64_t now) {
    for (size_t i = list->count; i-- > 0;) {
        lease *l = list->items[i];
        if (l->recalled && l->stage == GRANTED && now - l->arrived_at >= LEAST_HELD_MS) {
            conn_send(hub, &(message){MSG_HAND_BACK, .recall = l->id});
            remove_lease(list, l);
        }
    }
}

void leases_tick(lease_list *list, const char *task_name, conn *hub, int64_t now) {
    if (list->left)
        return;
    if (!list->joined)
        join(list, task_name, hub);
    hand_back_recalled(list, hub, now);
    bool renewing = now - list->renewed_at >= RENEW_EVERY_MS;
    list->renewed_at = renewing ? now : list->renewed_at;
    for (size_t i = 0; i < list->count; i++) {
        lease *l = list->items[i];
        if (l->stage == GRANTED || l->revoked || l->ending_told)
            continue;
        if (l->stage == ENDED && conn_backlog(hub) < RESULT_BACKLOG) {
            /* Other messages may pass the result, and the hub must not think it unstarted. */
            if (!l->start_told)
                tell(l, MSG_PROGRESS, hub);
            tell(l, l->ending_type, hub);
            l->ending_told = true;
        } else if (renewing || !l->start_told) {
            /* A result that is still queued on a slow link needs its lease renewed too. */
            tell(l, MSG_PROGRESS, hub);
            l->start_told = true;
        }
    }
    /* DRAIN goes after the PROGRESS messages, since the hub revokes jobs that seem unstarted. */
    if (list->draining && !list->drain_told)
        conn_send(hub, &(message){.type = MSG_DRAIN});
    list->drain_told = list->draining;
}

/* ---- On callers' threads ---- */

bool leases_allow_update(const lease_list *list, bool must_drain) {
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i]->stage == RUNNING && (must_drain || !list->items[i]->in_flight))
            return false;
    return true;
}

static void note_version(lease *l, const holding *active) {
    l->weights_unknown |= !active->any || l->used.size == MAX_RESULT_VERSIONS * sizeof *active;
    if (!l->weights_unknown)
        buffer_put(&l->used, active, sizeof *active);
}

size_t leases_running(const lease_list *list) {
    return count_in_stage(list, RUNNING);
}

const spw_job *leases_start(lease_list *list, const holding *active) {
    for (size_t i = 0; i < list->count && !list->draining; i++) {
        lease *l = list->items[i];
        if (l->stage == GRANTED && active->version >= l->min_version) {
            l->stage = RUNNING;
            note_version(l, active);
            return &l->job;
        }
    }
    return NULL;
}

bool leases_progress(const spw_job *job, uint64_t tokens) {
    lease *l = (lease *)job;
    l->tokens = tokens;
    return !l->revoked;
}

static void end_lease(lease_list *list, lease *l, message_type type) {
    l->stage = ENDED;
    l->ending_type = type;
    buffer_free(&l->payload);
    if (l->revoked || l->ending.failed)
        remove_lease(list, l);
}

void leases_fail(lease_list *list, const spw_job *job, const char *why) {
    lease *l = (lease *)job;
    char text[MAX_FAILURE_TEXT + 1];
    snprintf(text, sizeof text, "%.*s", (int)sizeof text - 1, why ? why : "");
    text_make_printable(text);
    buffer_clear(&l->ending);
    buffer_put(&l->ending, text, strlen(text));
    end_lease(list, l, MSG_FAIL);
}

static spw_status check_versions(const lease *l, spw_error *err) {
    if (l->weights_unknown)
        return FAIL(err, SPW_MISMATCH, "the job ran on weights that are no known version");
    return buffer_status(&l->used, err);
}

void leases_note_update(lease_list *list, const holding *active) {
    for (size_t i = list->count; i-- > 0;) {
        lease *l = list->items[i];
        if (l->stage == RUNNING || l->stage == FINISHED_IN_UPDATE)
            note_version(l, active);
        if (l->stage != FINISHED_IN_UPDATE)
            continue;
        spw_error why;
        if (check_versions(l, &why) == SPW_OK)
            end_lease(list, l, MSG_RESULT);
        else
            leases_fail(list, &l->job, why.message);
    }
}

static spw_status keep_result(lease *l, spw_bytes result, spw_error *err) {
    if (result.size > MAX_PAYLOAD_BYTES)
        return FAIL(err, SPW_INVALID, "a result of %zu bytes is above the limit of %d MiB",
                    result.size, (int)(MAX_PAYLOAD_BYTES / MIB));
    TRY(check_versions(l, err));
    buffer_put(&l->ending, result.data, result.size);
    return buffer_status(&l->ending, err);
}

spw_status leases_finish(lease_list *list, const spw_job *job, spw_bytes result, bool updating,
                         spw_error *err) {
    lease *l = (lease *)job;
    spw_error why;
    if (keep_result(l, result, &why) != SPW_OK) {
        leases_fail(list, job, why.message);
        return error_copy(err, &why);
    }
    if (updating)
        l->stage = FINISHED_IN_UPDATE;
    else
        end_lease(list, l, MSG_RESULT);
    return SPW_OK;
}

void leases_drain(lease_list *list) {
    list->draining = true;
}

bool leases_await_verdicts(const lease_list *list) {
    return count_in_stage(list, ENDED) || count_in_stage(list, FINISHED_IN_UPDATE);
}

void leases_leave(lease_list *list, conn *hub) {
    if (list->joined)
        conn_send(hub, &(message){.type = MSG_LEAVE});
    list->leave_unconfirmed |= list->joined;
    list->left = true;
    list->joined = false;
    for (size_t i = list->count; i-- > 0;)
        revoke_lease(list, list->items[i]);
}
