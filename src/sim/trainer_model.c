/* The trainer: it submits batches ahead, trains on each in turn, and publishes. */
#include "sim/world.h"

#include <inttypes.h>

#define PAYLOAD_BYTES 1000

static uint32_t wanted_jobs(const world *w, uint32_t step) {
    return w->scenario->work.groups + w->steps[step].extended;
}

static spw_status submit(world *w, uint64_t epoch, uint32_t step, uint32_t first_index) {
    const trainer_model *t = &w->trainer;
    uint32_t taken = step - t->first_step, sizes[256];
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        sizes[i] = PAYLOAD_BYTES;
    ledger_event event = {.kind = LEDGER_SUBMIT,
                          .epoch = epoch,
                          .batch = step,
                          .min_version =
                              t->first_version + taken - min_u64(taken, w->scenario->lag),
                          .sizes = sizes};
    for (uint32_t at = first_index; at < wanted_jobs(w, step); at += COUNT_OF(sizes)) {
        event.first_index = at;
        event.count = min_u64(COUNT_OF(sizes), wanted_jobs(w, step) - at);
        TRY(hub_model_step(w, &event, NULL));
    }
    return SPW_OK;
}

static void release(world *w, uint32_t step) {
    ledger_event event = {.kind = LEDGER_RELEASE, .epoch = w->trainer.epoch, .batch = step};
    hub_model_step(w, &event, NULL);
}

static bool is_whole(const world *w, uint32_t step) {
    const step_record *s = &w->steps[step];
    if (s->job_count < wanted_jobs(w, step))
        return false;
    for (size_t i = 0; i < s->job_count; i++)
        if (s->prompts[i].row.state < LEDGER_JOB_DONE)
            return false;
    return true;
}

/* Returns whether it refused any. The batch is whole again once they have been made anew. */
static bool refuse_garbled(world *w, const step_record *s) {
    bool any = false;
    for (uint32_t i = 0; i < s->job_count; i++) {
        const prompt *p = &s->prompts[i];
        if (p->row.state != LEDGER_JOB_DONE || !p->output.is_garbled)
            continue;
        const ledger_event event = {.kind = LEDGER_REFUSE,
                                    .epoch = w->trainer.epoch,
                                    .batch = s->row.number,
                                    .first_index = i,
                                    .lease = p->row.lease};
        hub_model_step(w, &event, NULL);
        any = true;
    }
    return any;
}

static void consume(world *w, step_record *into, prompt *p) {
    check_consumed(w, p);
    p->consumed++;
    if (p->row.state == LEDGER_JOB_DROPPED) {
        w->result->dropped_jobs++;
    } else {
        into->tokens += p->output.tokens;
        into->sequences += w->scenario->work.group_size;
        into->longest = (uint32_t)max_u64(into->longest, p->output.longest);
    }
}

static bool take_whole_batch(world *w) {
    trainer_model *t = &w->trainer;
    step_record *s = &w->steps[t->step];
    if (!is_whole(w, t->step) || refuse_garbled(w, s))
        return false;
    if (!s->extended && random_chance(&w->noise, w->scenario->work.replace_share)) {
        s->extended = true;
        submit(w, t->epoch, t->step, w->scenario->work.groups);
        return false;
    }
    check_rows_match(w, s);
    s->tokens = s->sequences = s->longest = 0;
    for (size_t i = 0; i < s->job_count; i++)
        consume(w, s, &s->prompts[i]);
    return true;
}

/* Counts a step's worth of finished groups, oldest first, and consumes them if `into` is given. */
static uint32_t find_finished(world *w, step_record *into) {
    const trainer_model *t = &w->trainer;
    uint32_t found = 0;
    for (step_record *s = w->steps + t->released; s < w->steps + t->submitted; s++) {
        for (prompt *p = s->prompts; p < s->prompts + s->job_count; p++) {
            if (p->consumed || p->row.state < LEDGER_JOB_DONE || found == w->scenario->work.groups)
                continue;
            found++;
            if (into)
                consume(w, into, p);
        }
    }
    return found;
}

static bool take_first_to_finish(world *w) {
    const trainer_model *t = &w->trainer;
    const uint32_t carry_steps = w->scenario->carry_steps;
    const bool one_would_expire = t->step >= t->released + carry_steps && !is_whole(w, t->released);
    if (one_would_expire || find_finished(w, NULL) < w->scenario->work.groups)
        return false;
    find_finished(w, &w->steps[t->step]);
    return true;
}

static bool is_consumed(const world *w, uint32_t step) {
    for (uint32_t i = 0; i < wanted_jobs(w, step); i++)
        if (!w->steps[step].prompts[i].consumed)
            return false;
    return true;
}

/* As the real trainer does, it keeps a batch until it has trained on it. */
static void release_consumed(world *w) {
    trainer_model *t = &w->trainer;
    for (; t->released < t->step && is_consumed(w, t->released); t->released++) {
        release(w, t->released);
        if (random_chance(&w->noise, w->scenario->repeat_share))
            submit(w, t->epoch, t->released, 0);
    }
}

static void train_if_ready(world *w) {
    trainer_model *t = &w->trainer;
    if (t->training || !(w->scenario->carry_steps ? take_first_to_finish(w) : take_whole_batch(w)))
        return;
    t->training = true;
    w->finished = ++t->step == w->scenario->work.steps;
    meter_batch_taken(w, t->step - 1);
    wake_after(w, &t->trained, w->scenario->train_ms);
    wake_after(w, &t->stall_timeout, w->scenario->train_ms + w->scenario->stall_ms);
}

void trainer_model_poll(world *w) {
    trainer_model *t = &w->trainer;
    if (!t->id || !w->hub.ledger || w->finished)
        return;
    if (!t->epoch && w->hub.run.trainer != t->id)
        return;
    t->epoch = w->hub.run.epoch;
    if (!t->training)
        release_consumed(w);
    if (t->must_publish)
        hub_model_publish(w);
    t->must_publish = false;
    uint64_t end = min_u64(w->scenario->work.steps, (uint64_t)t->step + w->scenario->lag + 2);
    for (; t->submitted < end; t->submitted++)
        submit(w, t->epoch, t->submitted, 0);
    if (t->epoch > 1 && submit(w, t->epoch - 1, t->step, 0) != SPW_DENIED)
        world_fail(w, SPW_MISMATCH, "a replaced trainer was not locked out");
    train_if_ready(w);
}

/* The trainer cannot know which requests the hub had stored, so it repeats them all. */
void trainer_model_reconnect(world *w) {
    trainer_model *t = &w->trainer;
    if (!t->id || !w->hub.ledger)
        return;
    ledger_event open = {.kind = LEDGER_OPEN, .trainer = t->id, .options = w->scenario->options};
    hub_model_step(w, &open, NULL);
    for (uint32_t step = t->first_step; step < t->released; step++)
        release(w, step);
    t->submitted = t->step;
    trainer_model_poll(w);
}

static void finish_training(world *w, void *owner) {
    trainer_model *t = owner;
    if (w->scenario->wan) {
        transfer_publish(w);
        return;
    }
    t->training = false;
    t->must_publish = true;
    if (w->scenario->checkpoint_steps && t->step % w->scenario->checkpoint_steps == 0)
        t->saved_step = t->step;
    trainer_model_poll(w);
}

static void give_up(world *w, void *owner) {
    const trainer_model *t = owner;
    world_fail(w, w->scenario->wan ? SPW_TIMEOUT : SPW_MISMATCH,
               "the run does not advance: batch %" PRIu32 " is still not whole", t->step);
}

static void connect_first(world *w, void *owner) {
    trainer_model *t = owner;
    t->id = ++w->last_id;
    t->trained.callback = finish_training;
    trainer_model_reconnect(w);
}

void trainer_model_start(world *w) {
    trainer_model *t = &w->trainer;
    /* A resumed trainer publishes its checkpoint's weights as one more version. */
    bool resumes = t->stall_timeout.callback != NULL;
    wake_cancel(w, &t->stall_timeout);
    *t = (trainer_model){.step = t->saved_step,
                         .first_step = t->saved_step,
                         .submitted = t->saved_step,
                         .released = t->saved_step,
                         .saved_step = t->saved_step,
                         .first_version = w->hub.head + resumes,
                         .must_publish = resumes,
                         .trained = {.callback = connect_first, .owner = t},
                         .stall_timeout = {.callback = give_up, .owner = t}};
    /* The trainer connects late enough for the actors that started with it to join first. */
    int64_t farthest = 0;
    for (size_t i = 0; i < w->scenario->host_count; i++)
        if (w->scenario->hosts[i].latency_ms > farthest)
            farthest = w->scenario->hosts[i].latency_ms;
    wake_after(w, &t->trained, farthest);
    wake_after(w, &t->stall_timeout, w->scenario->stall_ms);
}

void trainer_model_stop(world *w) {
    trainer_model *t = &w->trainer;
    t->id = 0;
    wake_cancel(w, &t->trained);
    /* Steps since the last checkpoint are lost, so their prompts will be consumed again. */
    for (uint32_t step = t->saved_step; step < t->step; step++) {
        for (size_t i = 0; i < wanted_jobs(w, step); i++)
            w->steps[step].prompts[i].consumed--;
        w->steps[step].extended = false;
    }
}
