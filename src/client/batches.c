#include "client/batches.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define SUBMIT_BACKLOG MIB
#define JOB_OVERHEAD_BYTES 16

typedef struct {
    buffer payload;
    buffer outcome; /* all that its result points to */
    bool finished;
    uint64_t lease;         /* of its result, or zero if the hub cannot take that back */
    uint64_t refused_lease; /* of the result that was refused last */
    buffer refusal;         /* why, as a string */
    bool refusal_unsent;
    bool released, arrived; /* the second: it is among the list's arrivals */
    uint64_t conversation;
    size_t counted_bytes; /* its part of `job_bytes` */
} job_slot;

struct arrival {
    uint64_t batch;
    size_t index;
};

struct batch {
    uint64_t number;
    int64_t min_version;
    job_slot *jobs;
    spw_result *results;
    size_t count, job_capacity, result_capacity;
    size_t sent, finished;
    bool is_single, has_unsent_refusals;
    uint32_t *released; /* the indices of those jobs */
    size_t released_count, released_capacity, released_told;
    uint64_t job_bytes; /* that the hub may hold */
};

static struct batch *find_batch(batch_list *list, uint64_t number) {
    for (size_t i = 0; i < list->count; i++)
        if (list->items[i].number == number)
            return &list->items[i];
    return NULL;
}

static void shrink_batch(struct batch *b, size_t count) {
    while (b->count > count) {
        job_slot *job = &b->jobs[--b->count];
        buffer_free(&job->payload);
        buffer_free(&job->outcome);
        buffer_free(&job->refusal);
    }
}

static void remove_batch(batch_list *list, struct batch *b) {
    size_t kept = 0;
    for (size_t i = 0; i < list->arrival_count; i++)
        if (list->arrivals[i].batch != b->number)
            list->arrivals[kept++] = list->arrivals[i];
    list->arrival_count = kept;
    shrink_batch(b, 0);
    free(b->released);
    free(b->jobs);
    free(b->results);
    memmove(b, b + 1, (size_t)(list->items + --list->count - b) * sizeof *b);
    list->list_told = false;
}

void batch_list_free(batch_list *list) {
    while (list->count)
        remove_batch(list, list->items);
    free(list->items);
    free(list->arrivals);
}

void batch_list_on_up(batch_list *list) {
    list->list_told = list->next_number == 0;
    list->able_actors = list->awaited_told = 0;
    for (size_t i = 0; i < list->count; i++)
        list->items[i].sent = list->items[i].released_told = 0;
}

/* False if memory ran out, in which case the next turn tries again. */
static bool send_jobs(const spw_client_options *options, struct batch *b, conn *hub) {
    submitted_job *jobs = calloc(b->count - b->sent, sizeof *jobs);
    uint8_t *conversations = calloc(b->count - b->sent, sizeof(uint8_t[8]));
    if (!jobs || !conversations) {
        free(jobs);
        free(conversations);
        return false;
    }
    msg_submit submit = {.max_attempts = options->max_attempts,
                         .lease_ms = options->lease_ms,
                         .deadline_ms = options->job_deadline_ms,
                         .in_flight = options->in_flight,
                         .batch = b->number,
                         .min_version = (uint64_t)b->min_version,
                         .first_index = (uint32_t)b->sent,
                         .jobs = jobs};
    snprintf(submit.task, sizeof submit.task, "%s", options->task);
    for (size_t bytes = 0; b->sent < b->count; b->sent++) {
        const job_slot *job = &b->jobs[b->sent];
        /* An answered job may yet be refused, and a new ledger then needs its bytes. */
        const slice payload = buffer_slice(&job->payload);
        bytes += JOB_OVERHEAD_BYTES + payload.size;
        if (bytes > MAX_PAYLOAD_BYTES && submit.count)
            break;
        element_store(conversations, submit.count, sizeof(uint64_t), job->conversation);
        jobs[submit.count++] = (submitted_job){job->finished, payload};
    }
    if (b->is_single)
        submit.conversations = (slice){conversations, submit.count * sizeof(uint64_t)};
    conn_send(hub, &(message){MSG_SUBMIT, .submit = submit});
    free(jobs);
    free(conversations);
    return true;
}

/* Room for it was reserved when the job was submitted. */
static void note_arrival(batch_list *list, struct batch *b, size_t index) {
    if (b->is_single && !b->jobs[index].arrived)
        list->arrivals[list->arrival_count++] = (struct arrival){b->number, index};
    b->jobs[index].arrived = b->is_single;
}

static void drop_refused(batch_list *list, struct batch *b, size_t index) {
    b->results[index] =
        (spw_result){.dropped = (const char *)b->jobs[index].refusal.data, .actor = ""};
    b->finished += !b->jobs[index].finished;
    b->jobs[index].finished = true;
    note_arrival(list, b, index);
}

static void send_releases(struct batch *b, conn *hub) {
    if (b->released_told == b->released_count || !(conn_features(hub) & FEATURE_SINGLES))
        return;
    const msg_forget forget = {b->number, b->released + b->released_told,
                               b->released_count - b->released_told};
    conn_send(hub, &(message){MSG_FORGET, .forget = forget});
    for (; b->released_told < b->released_count; b->released_told++) {
        job_slot *job = &b->jobs[b->released[b->released_told]];
        b->job_bytes -= job->counted_bytes;
        job->counted_bytes = 0;
    }
}

static void send_refusals(batch_list *list, struct batch *b, conn *hub) {
    for (size_t i = 0; b->has_unsent_refusals && i < b->count; i++) {
        job_slot *job = &b->jobs[i];
        if (!job->refusal_unsent)
            continue;
        job->refusal_unsent = false;
        message m = {MSG_REFUSE,
                     .refuse = {.batch = b->number, .index = i, .lease = job->refused_lease}};
        memcpy(m.refuse.why, job->refusal.data, job->refusal.size);
        if (conn_features(hub) & FEATURE_REFUSAL)
            conn_send(hub, &m);
        else
            drop_refused(list, b, i);
    }
    b->has_unsent_refusals = false;
}

void batch_list_tick(batch_list *list, const spw_client_options *options, conn *hub) {
    if (!list->list_told) {
        uint64_t kept[MAX_OPEN_BATCHES];
        for (size_t i = 0; i < list->count; i++)
            kept[i] = list->items[i].number;
        conn_send(hub, &(message){MSG_KEEP, .keep = {kept, list->count}});
        list->list_told = true;
    }
    if (list->awaited != list->awaited_told) {
        conn_send(hub, &(message){MSG_AWAIT, .await = list->awaited - 1});
        list->awaited_told = list->awaited;
    }
    for (size_t i = 0; i < list->count; i++) {
        while (list->items[i].sent < list->items[i].count) {
            if (conn_backlog(hub) > SUBMIT_BACKLOG || !send_jobs(options, &list->items[i], hub))
                return;
        }
        send_refusals(list, &list->items[i], hub);
        send_releases(&list->items[i], hub);
    }
}

/* Lays out the versions, the text and the payload in `bytes`, and points `result` at them. */
static spw_status keep_outcome(const msg_outcome *o, buffer *bytes, spw_result *result,
                               spw_error *err) {
    const slice payload = o->output.payload;
    for (size_t i = 0; i < o->output.used_count; i++) {
        const spw_version_id used = {o->output.used[i].version, o->output.used[i].digest};
        buffer_put(bytes, &used, sizeof used);
    }
    size_t text_at = bytes->size;
    buffer_put(bytes, o->text, strlen(o->text) + 1);
    buffer_put(bytes, payload.data, payload.size);
    TRY(buffer_status(bytes, err));
    const char *text = (const char *)bytes->data + text_at;
    *result = (spw_result){.dropped = o->dropped ? text : NULL,
                           .actor = o->dropped ? "" : text,
                           .payload = {bytes->data + bytes->size - payload.size, payload.size},
                           .versions = (const spw_version_id *)bytes->data,
                           .version_count = o->output.used_count};
    return SPW_OK;
}

spw_status batch_list_on_message(batch_list *list, const message *m, spw_error *err) {
    if (m->type == MSG_FLEET) {
        list->able_actors = m->fleet;
        return SPW_OK;
    }
    if (m->type != MSG_OUTCOME)
        return message_unexpected(m->type, err);
    struct batch *b = find_batch(list, m->outcome.batch);
    uint64_t index = m->outcome.index;
    if (!b || index >= b->count || b->jobs[index].finished)
        return SPW_OK;
    job_slot *job = &b->jobs[index];
    /* The refusal was lost with a connection, or has yet to arrive. */
    if (!m->outcome.dropped && job->refused_lease &&
        (m->outcome.lease == job->refused_lease || !m->outcome.lease)) {
        job->refusal_unsent = b->has_unsent_refusals = true;
        return SPW_OK;
    }
    buffer_free(&job->outcome);
    TRY(keep_outcome(&m->outcome, &job->outcome, &b->results[index], err));
    job->finished = true;
    job->refusal_unsent = false;
    job->lease = m->outcome.lease;
    b->finished++;
    note_arrival(list, b, index);
    return SPW_OK;
}

spw_status batch_list_refuse(batch_list *list, uint64_t number, uint64_t index, const char *why,
                             spw_error *err) {
    struct batch *b = find_batch(list, number);
    if (!b || index >= b->count || !b->jobs[index].finished || b->results[index].dropped)
        return FAIL(err, SPW_INVALID,
                    "job %" PRIu64 " of batch %" PRIu64 " has no result to refuse", index, number);
    job_slot *job = &b->jobs[index];
    char text[MAX_FAILURE_TEXT + 1];
    snprintf(text, sizeof text, "%.*s", (int)sizeof text - 1,
             why && *why ? why : "the trainer gave no reason");
    text_make_printable(text);
    buffer_free(&job->refusal);
    buffer_put(&job->refusal, text, strlen(text) + 1);
    TRY(buffer_status(&job->refusal, err));
    if (!job->lease) {
        drop_refused(list, b, index);
        return SPW_OK;
    }
    job->refused_lease = job->lease;
    job->refusal_unsent = b->has_unsent_refusals = true;
    job->finished = false;
    b->finished--;
    return SPW_OK;
}

static spw_status add_jobs(struct batch *b, new_jobs jobs, spw_error *err) {
    for (size_t i = 0; i < jobs.count; i++) {
        if (!ARRAY_RESERVE(b->jobs, b->job_capacity, b->count) ||
            !ARRAY_RESERVE(b->results, b->result_capacity, b->count))
            return FAIL_MEMORY(err);
        job_slot *job = &b->jobs[b->count++];
        *job = (job_slot){.conversation = jobs.conversations ? jobs.conversations[i] : 0,
                          .counted_bytes = jobs.payloads[i].size};
        buffer_put(&job->payload, jobs.payloads[i].data, jobs.payloads[i].size);
        TRY(buffer_status(&job->payload, err));
    }
    return SPW_OK;
}

static spw_status open_batch(batch_list *list, uint64_t number, int64_t min_version, bool is_single,
                             struct batch **out, spw_error *err) {
    *out = find_batch(list, number);
    if (*out && (*out)->min_version != min_version)
        return FAIL(err, SPW_INVALID, "batch %" PRIu64 " has another least version", number);
    if (*out && (*out)->is_single != is_single)
        return FAIL(err, SPW_INVALID, "batch %" PRIu64 " cannot mix single jobs with others",
                    number);
    if (*out)
        return SPW_OK;
    if (number < list->next_number || number > INT64_MAX || min_version < 0)
        return FAIL(err, SPW_INVALID,
                    "a new batch needs a number from %" PRIu64 " on, and a version from 0 on",
                    list->next_number);
    if (list->count == MAX_OPEN_BATCHES)
        return FAIL(err, SPW_REFUSED, "%d batches are open: release those that are consumed",
                    MAX_OPEN_BATCHES);
    if (!ARRAY_RESERVE(list->items, list->capacity, list->count))
        return FAIL_MEMORY(err);
    *out = &list->items[list->count++];
    **out = (struct batch){.number = number, .min_version = min_version, .is_single = is_single};
    return SPW_OK;
}

/* The hub enforces the same limits, but can only drop the jobs, so fail early here. */
static spw_status check_room(const batch_list *list, const spw_bytes *jobs, size_t count,
                             uint64_t *new_bytes, spw_error *err) {
    uint64_t open_jobs = 0, open_bytes = 0;
    for (size_t i = 0; i < list->count; i++) {
        open_jobs += list->items[i].count;
        open_bytes += list->items[i].job_bytes;
    }
    *new_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        if (jobs[i].size > MAX_PAYLOAD_BYTES)
            return FAIL(err, SPW_INVALID, "a job of %zu bytes is above the limit of %d MiB",
                        jobs[i].size, (int)(MAX_PAYLOAD_BYTES / MIB));
        *new_bytes += jobs[i].size;
    }
    if (open_jobs + count > MAX_OPEN_JOBS || open_bytes + *new_bytes > MAX_OPEN_JOB_BYTES)
        return FAIL(err, SPW_REFUSED,
                    "more than %d jobs, or %d MiB of them, would be open: submit fewer, or release "
                    "the batches that are consumed",
                    MAX_OPEN_JOBS, (int)(MAX_OPEN_JOB_BYTES / MIB));
    return SPW_OK;
}

/* Makes room for every single job to arrive, so that an outcome never fails for memory. */
static spw_status reserve_arrivals(batch_list *list, spw_error *err) {
    size_t singles = 0;
    for (size_t i = 0; i < list->count; i++)
        singles += list->items[i].is_single ? list->items[i].count : 0;
    while (list->arrival_capacity < singles)
        if (!ARRAY_RESERVE(list->arrivals, list->arrival_capacity, list->arrival_capacity))
            return FAIL_MEMORY(err);
    return SPW_OK;
}

spw_status batch_list_submit(batch_list *list, uint64_t number, int64_t min_version, new_jobs jobs,
                             spw_error *err) {
    struct batch *b;
    if (jobs.count == 0)
        return FAIL(err, SPW_INVALID, "there are no jobs to submit");
    uint64_t bytes;
    TRY(check_room(list, jobs.payloads, jobs.count, &bytes, err));
    TRY(open_batch(list, number, min_version, jobs.are_single, &b, err));
    size_t before = b->count;
    spw_status status = add_jobs(b, jobs, err);
    if (status == SPW_OK)
        status = reserve_arrivals(list, err);
    if (status == SPW_OK) {
        list->next_number = max_u64(list->next_number, number + 1);
        b->job_bytes += bytes;
    } else if (before) {
        shrink_batch(b, before);
    } else {
        remove_batch(list, b);
    }
    return status;
}

void batch_list_await(batch_list *list, uint64_t number) {
    if (find_batch(list, number))
        list->awaited = number + 1;
}

spw_status batch_list_collect(batch_list *list, uint64_t number, const spw_result **results,
                              size_t *count, spw_error *err) {
    const struct batch *b = find_batch(list, number);
    if (!b)
        return FAIL(err, SPW_INVALID, "there is no batch %" PRIu64, number);
    if (b->finished < b->count)
        return FAIL(err, SPW_TIMEOUT, "%zu of %zu jobs%s", b->count - b->finished, b->count,
                    list->able_actors ? "" : ", and no actor is ready to take one");
    *results = b->results;
    *count = b->count;
    return SPW_OK;
}

spw_status batch_list_peek(batch_list *list, uint64_t number, spw_result *results, size_t count,
                           spw_error *err) {
    const struct batch *b = find_batch(list, number);
    if (!b || count > b->count)
        return FAIL(err, SPW_INVALID, "there is no batch %" PRIu64 " of %zu jobs", number, count);
    for (size_t i = 0; i < count; i++)
        results[i] = b->jobs[i].finished ? b->results[i] : (spw_result){0};
    return SPW_OK;
}

size_t batch_list_take_arrivals(batch_list *list, spw_arrival *out, size_t room) {
    size_t seen = 0, taken = 0;
    for (; seen < list->arrival_count && taken < room; seen++) {
        const struct arrival next = list->arrivals[seen];
        struct batch *b = find_batch(list, next.batch);
        job_slot *job = &b->jobs[next.index];
        job->arrived = false;
        if (job->finished && !job->released)
            out[taken++] = (spw_arrival){next.batch, next.index, b->results[next.index]};
    }
    list->arrival_count -= seen;
    if (seen)
        memmove(list->arrivals, list->arrivals + seen,
                list->arrival_count * sizeof *list->arrivals);
    return taken;
}

spw_status batch_list_release_job(batch_list *list, uint64_t number, uint64_t index,
                                  spw_error *err) {
    struct batch *b = find_batch(list, number);
    if (!b || index >= b->count)
        return FAIL(err, SPW_INVALID, "there is no job %" PRIu64 " in batch %" PRIu64, index,
                    number);
    job_slot *job = &b->jobs[index];
    if (job->released)
        return SPW_OK;
    if (!ARRAY_RESERVE(b->released, b->released_capacity, b->released_count))
        return FAIL_MEMORY(err);
    b->released[b->released_count++] = (uint32_t)index;
    b->results[index] = (spw_result){.dropped = "it was released", .actor = ""};
    b->finished += !job->finished;
    job->finished = job->released = true;
    job->refusal_unsent = false;
    buffer_free(&job->payload);
    buffer_free(&job->outcome);
    return SPW_OK;
}

void batch_list_release(batch_list *list, uint64_t number) {
    struct batch *b = find_batch(list, number);
    if (b)
        remove_batch(list, b);
}
