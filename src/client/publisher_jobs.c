/* The public calls with which a trainer has jobs run. */
#include "base/sized.h"
#include "client/publisher.h"

#include <math.h>

static spw_status submit(spw_publisher *p, uint64_t batch, int64_t min_version, new_jobs jobs,
                         spw_error *err) {
    if (p->client.options.part)
        return FAIL(err, SPW_INVALID, "only part 0 of a publisher submits jobs");
    client_lock(&p->client);
    spw_status status = client_status(&p->client, err);
    if (status == SPW_OK)
        status = batch_list_submit(&p->batches, batch, min_version, jobs, err);
    return client_unlock(&p->client, status);
}

spw_status spw_publisher_submit(spw_publisher *p, uint64_t batch, int64_t min_version,
                                const spw_bytes *jobs, size_t count, spw_error *err) {
    return submit(p, batch, min_version, (new_jobs){.payloads = jobs, .count = count}, err);
}

spw_status spw_publisher_submit_singly(spw_publisher *p, uint64_t batch, int64_t min_version,
                                       const spw_bytes *jobs, const uint64_t *conversations,
                                       size_t count, spw_error *err) {
    return submit(p, batch, min_version, (new_jobs){jobs, count, true, conversations}, err);
}

spw_status spw_publisher_take_arrivals(spw_publisher *p, uint32_t timeout_ms, spw_arrival *arrivals,
                                       size_t room, size_t *count, spw_error *err) {
    client *c = &p->client;
    const int64_t deadline = clock_ms() + timeout_ms;
    if (!room)
        return FAIL(err, SPW_INVALID, "there is no room for an arrival");
    client_lock(c);
    while (!(*count = batch_list_take_arrivals(&p->batches, arrivals, room))) {
        const char *awaited =
            p->batches.able_actors ? "a job to end" : "a job, and no actor is ready to take one";
        if (!client_wait(c, deadline))
            return client_unlock(c, client_timed_out(c, awaited, err));
    }
    return client_unlock(c, SPW_OK);
}

spw_status spw_publisher_release_job(spw_publisher *p, uint64_t batch, uint64_t index,
                                     spw_error *err) {
    client_lock(&p->client);
    return client_unlock(&p->client, batch_list_release_job(&p->batches, batch, index, err));
}

spw_status spw_publisher_collect(spw_publisher *p, uint64_t batch, uint32_t timeout_ms,
                                 const spw_result **results, size_t *count, spw_error *err) {
    client *c = &p->client;
    const int64_t deadline = clock_ms() + timeout_ms;
    spw_error why = {0};
    spw_status status;
    client_lock(c);
    if (timeout_ms) {
        batch_list_await(&p->batches, batch);
        loop_wake(&c->loop);
    }
    while ((status = batch_list_collect(&p->batches, batch, results, count, &why)) == SPW_TIMEOUT)
        if (!client_wait(c, deadline))
            return client_unlock(c, client_timed_out(c, why.message, err));
    return client_unlock(c, status == SPW_OK ? SPW_OK : error_copy(err, &why));
}

spw_status spw_publisher_peek(spw_publisher *p, uint64_t batch, spw_result *results, size_t count,
                              spw_error *err) {
    client_lock(&p->client);
    return client_unlock(&p->client, batch_list_peek(&p->batches, batch, results, count, err));
}

void spw_publisher_set_scoring(spw_publisher *p, int scoring) {
    client_lock(&p->client);
    curves_set_scoring(&p->curves, scoring && !p->client.options.part);
    client_unlock(&p->client, SPW_OK);
}

spw_status spw_publisher_plot(spw_publisher *p, spw_curve kind, int64_t step, double value,
                              spw_error *err) {
    if (p->client.options.part)
        return FAIL(err, SPW_INVALID, "only part 0 of a publisher plots curves");
    if ((unsigned)kind >= CURVE_KINDS || step < 0 || !isfinite(value))
        return FAIL(err, SPW_INVALID, "a point needs a curve, a step from 0 on and a finite value");
    client_lock(&p->client);
    curves_add(&p->curves, kind, (curve_point){(uint64_t)step, value});
    return client_unlock(&p->client, SPW_OK);
}

spw_status spw_publisher_refuse(spw_publisher *p, uint64_t batch, uint64_t index, const char *why,
                                spw_error *err) {
    client_lock(&p->client);
    return client_unlock(&p->client, batch_list_refuse(&p->batches, batch, index, why, err));
}

void spw_publisher_get_job_state(spw_publisher *p, spw_job_state *state) {
    client *c = &p->client;
    client_lock(c);
    const uint32_t attempts = c->options.max_attempts, deadline = c->options.job_deadline_ms;
    spw_job_state now = {.ready_actors = c->link.up ? p->batches.able_actors : 0,
                         .max_attempts = attempts ? attempts : DEFAULT_MAX_ATTEMPTS,
                         .job_deadline_ms = deadline ? deadline : DEFAULT_JOB_DEADLINE_MS};
    client_unlock(c, SPW_OK);
    sized_write(state, &now, sizeof now);
}

void spw_publisher_release(spw_publisher *p, uint64_t batch) {
    client_lock(&p->client);
    batch_list_release(&p->batches, batch);
    client_unlock(&p->client, SPW_OK);
}
