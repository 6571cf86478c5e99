/* Epochs, batches and their jobs: as the trainer makes them, and as they are restored. */
#include "ledger/state.h"
#include "protocol/limits.h"

#include <inttypes.h>
#include <stdlib.h>

ledger_options options_with_defaults(ledger_options options) {
    if (!options.max_attempts)
        options.max_attempts = DEFAULT_MAX_ATTEMPTS;
    if (!options.first_lease_ms)
        options.first_lease_ms = LEDGER_FIRST_LEASE_FACTOR * LEDGER_LEAST_LEASE_MS;
    if (!options.least_lease_ms)
        options.least_lease_ms = LEDGER_LEAST_LEASE_MS;
    if (!options.deadline_ms)
        options.deadline_ms = DEFAULT_JOB_DEADLINE_MS;
    return options;
}

batch *batch_find(const ledger *l, uint64_t number) {
    for (size_t i = 0; i < l->batch_count; i++)
        if (l->batches[i]->row.number == number)
            return l->batches[i];
    return NULL;
}

static batch *add_batch(ledger *l, ledger_batch_row row) {
    batch *b = calloc(1, sizeof *b);
    if (b) {
        b->row = row;
        l->batches[l->batch_count++] = b;
    }
    return b;
}

static job *add_job(ledger *l, batch *b, ledger_job_row row) {
    job *j = ARRAY_RESERVE(b->jobs, b->capacity, b->count) ? calloc(1, sizeof *j) : NULL;
    if (!j)
        return NULL;
    j->row = row;
    j->batch = b;
    b->jobs[b->count++] = j;
    b->in_state[row.state]++;
    if (row.state == LEDGER_JOB_WAITING)
        jobs_insert(&b->queue, j, row.attempts ? b->queue.first : NULL);
    l->job_count++;
    l->payload_bytes += row.size;
    return j;
}

static void free_batch(batch *b) {
    for (size_t i = 0; i < b->count; i++)
        free(b->jobs[i]);
    free(b->jobs);
    free(b);
}

void batches_free(ledger *l) {
    for (size_t i = 0; i < l->batch_count; i++)
        free_batch(l->batches[i]);
}

static void delete_batch(ledger *l, size_t position) {
    batch *b = l->batches[position];
    for (size_t i = 0; i < b->count; i++) {
        lease_forget(l, b->jobs[i]);
        l->payload_bytes -= b->jobs[i]->row.size;
    }
    l->job_count -= b->count;
    ledger_emit(l, (ledger_action){.kind = LEDGER_DELETE_BATCH, .batch = b->row});
    free_batch(b);
    for (l->batch_count--; position < l->batch_count; position++)
        l->batches[position] = l->batches[position + 1];
}

static void save_run(ledger *l) {
    ledger_emit(l, (ledger_action){.kind = LEDGER_SAVE_RUN, .run = l->run});
}

spw_status batches_open_epoch(ledger *l, const ledger_event *event, spw_error *err) {
    if ((unsigned)event->options.policy >= LEDGER_POLICY_COUNT)
        return FAIL(err, SPW_INVALID, "unknown scheduling policy");
    if (l->run.epoch && l->run.trainer == event->trainer)
        return SPW_OK;
    while (l->batch_count)
        delete_batch(l, l->batch_count - 1);
    l->run.epoch++;
    l->run.trainer = event->trainer;
    l->run.next_batch = 0;
    l->run.options = options_with_defaults(event->options);
    for (size_t i = 0; i < l->actor_count; i++)
        actor_match_task(l, l->actors[i]);
    save_run(l);
    return SPW_OK;
}

static spw_status check_epoch(const ledger *l, uint64_t epoch, spw_error *err) {
    if (!epoch || epoch > l->run.epoch)
        return FAIL(err, SPW_INVALID, "epoch %" PRIu64 " was never opened", epoch);
    if (epoch < l->run.epoch)
        return FAIL(err, SPW_DENIED, "a newer trainer has taken over this run");
    return SPW_OK;
}

static spw_status check_room(const ledger *l, const uint32_t *sizes, size_t count, spw_error *err) {
    if (count > LEDGER_MAX_JOBS - l->job_count)
        return FAIL(err, SPW_REFUSED, "the limit of %d unreleased jobs would be passed",
                    LEDGER_MAX_JOBS);
    uint64_t bytes = l->payload_bytes;
    for (size_t i = 0; i < count; i++)
        bytes += sizes[i];
    if (bytes > LEDGER_MAX_PAYLOAD_BYTES)
        return FAIL(err, SPW_REFUSED,
                    "the limit of %" PRIu64 " MiB of unreleased jobs would be passed",
                    LEDGER_MAX_PAYLOAD_BYTES / MIB);
    return SPW_OK;
}

spw_status batches_submit(ledger *l, const ledger_event *event, spw_error *err) {
    TRY(check_epoch(l, event->epoch, err));
    if (!event->count || event->batch == UINT64_MAX || event->min_version == LEDGER_NO_VERSION)
        return FAIL(err, SPW_INVALID, "a batch needs jobs, a number and a least version");
    batch *b = batch_find(l, event->batch);
    if (!b && event->batch < l->run.next_batch)
        return SPW_OK; /* a late repeat must not bring a released batch back */
    if (b && b->row.min_version != event->min_version)
        return FAIL(err, SPW_INVALID, "batch %" PRIu64 " already has least version %" PRIu64,
                    event->batch, b->row.min_version);
    size_t present = b ? b->count : 0;
    if (event->first_index > present)
        return FAIL(err, SPW_INVALID, "the next job of batch %" PRIu64 " is %zu, not %" PRIu32,
                    event->batch, present, event->first_index);
    size_t repeated = min_u64(present - event->first_index, event->count);
    TRY(check_room(l, event->sizes + repeated, event->count - repeated, err));
    if (!b) {
        if (l->batch_count == LEDGER_MAX_BATCHES)
            return FAIL(err, SPW_REFUSED, "the limit of %d unreleased batches would be passed",
                        LEDGER_MAX_BATCHES);
        if (!(b = add_batch(l, (ledger_batch_row){event->batch, event->min_version})))
            return FAIL_MEMORY(err);
        l->run.next_batch = event->batch + 1;
        save_run(l);
        ledger_emit(l, (ledger_action){.kind = LEDGER_ADD_BATCH, .batch = b->row});
    }
    for (size_t i = repeated; i < event->count; i++) {
        ledger_job_row row = {
            .batch = event->batch, .index = (uint32_t)b->count, .size = event->sizes[i]};
        if (event->answered && event->answered[i]) {
            row.state = LEDGER_JOB_DROPPED;
            row.cause = LEDGER_CAUSE_DISCARDED;
        }
        const job *j = add_job(l, b, row);
        if (!j)
            return FAIL_MEMORY(err);
        ledger_emit_job(l, LEDGER_ADD_JOB, j);
    }
    b->is_single = event->conversations != NULL;
    for (size_t i = 0; event->conversations && i < event->count; i++)
        b->jobs[event->first_index + i]->conversation = event->conversations[i];
    return SPW_OK;
}

spw_status batches_release(ledger *l, const ledger_event *event, spw_error *err) {
    TRY(check_epoch(l, event->epoch, err));
    for (size_t i = 0; i < l->batch_count; i++)
        if (l->batches[i]->row.number == event->batch)
            delete_batch(l, i);
    return SPW_OK;
}

spw_status batches_refuse(ledger *l, const ledger_event *event, spw_error *err) {
    TRY(check_epoch(l, event->epoch, err));
    const batch *b = batch_find(l, event->batch);
    job *j = b && event->first_index < b->count ? b->jobs[event->first_index] : NULL;
    const bool has_result =
        j && (j->row.state == LEDGER_JOB_DONE || ledger_is_placeholder(&j->row));
    if (has_result && j->row.lease == event->lease)
        lease_refuse_result(l, j);
    return SPW_OK;
}

spw_status batches_forget_job(ledger *l, const ledger_event *event, spw_error *err) {
    TRY(check_epoch(l, event->epoch, err));
    batch *b = batch_find(l, event->batch);
    job *j = b && event->first_index < b->count ? b->jobs[event->first_index] : NULL;
    if (!j || (ledger_is_placeholder(&j->row) && !j->row.size))
        return SPW_OK;
    lease_forget(l, j);
    if (j->row.state == LEDGER_JOB_WAITING)
        jobs_remove(&b->queue, j);
    l->payload_bytes -= j->row.size;
    job_enter(j, LEDGER_JOB_DROPPED);
    j->row.cause = LEDGER_CAUSE_DISCARDED;
    j->row.lease = j->row.actor = j->row.size = 0;
    ledger_emit_job(l, LEDGER_SAVE_JOB, j);
    return SPW_OK;
}

spw_status ledger_restore_run(ledger *l, const ledger_run_row *row, spw_error *err) {
    if ((unsigned)row->options.policy >= LEDGER_POLICY_COUNT)
        return FAIL(err, SPW_FORMAT, "the ledger names an unknown scheduling policy");
    l->run = *row;
    l->run.options = options_with_defaults(row->options);
    l->next_lease = max_u64(1, row->lease_ceiling);
    return SPW_OK;
}

spw_status ledger_restore_batch(ledger *l, const ledger_batch_row *row, spw_error *err) {
    if (l->batch_count == LEDGER_MAX_BATCHES || row->number >= l->run.next_batch ||
        (l->batch_count && row->number <= l->batches[l->batch_count - 1]->row.number))
        return FAIL(err, SPW_FORMAT, "batch %" PRIu64 " of the ledger is out of place",
                    row->number);
    return add_batch(l, *row) ? SPW_OK : FAIL_MEMORY(err);
}

static bool has_lease(const ledger_job_row *row) {
    return row->state == LEDGER_JOB_LEASED || row->state == LEDGER_JOB_DONE;
}

static bool row_is_sound(const ledger *l, const batch *b, const ledger_job_row *row) {
    if (!b || row->index != b->count || (unsigned)row->state >= LEDGER_JOB_STATE_COUNT ||
        (unsigned)row->cause >= LEDGER_CAUSE_COUNT || check_room(l, &row->size, 1, NULL) != SPW_OK)
        return false;
    return !has_lease(row) || (row->lease && row->lease < l->run.lease_ceiling &&
                               !map_get(&l->jobs_by_lease, row->lease));
}

spw_status ledger_restore_job(ledger *l, const ledger_job_row *row, int64_t now, spw_error *err) {
    batch *b = batch_find(l, row->batch);
    if (!row_is_sound(l, b, row))
        return FAIL(err, SPW_FORMAT,
                    "job %" PRIu32 " of batch %" PRIu64 " of the ledger is damaged", row->index,
                    row->batch);
    l->now = later(l->now, now);
    job *j = add_job(l, b, *row);
    if (!j || (has_lease(row) && !map_put(&l->jobs_by_lease, row->lease, j)))
        return FAIL_MEMORY(err);
    if (row->state == LEDGER_JOB_LEASED) {
        actor *a;
        TRY(actor_find_or_add(l, row->actor, &a, err));
        const ledger_options *options = &l->run.options;
        lease_attach(l, j, a, l->now + earlier(options->first_lease_ms, options->deadline_ms));
        /* Starts are not stored. Assume that the job has started, so that no work is discarded. */
        lease_start(l, j);
    }
    return l->out_of_memory ? FAIL_MEMORY(err) : SPW_OK;
}
