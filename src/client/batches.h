/* The trainer's batches of jobs. Nothing is acknowledged: each connection submits every kept batch
 * again, and the hub answers each job with its outcome, at once if it has one. All calls need the
 * loop's lock. */
#pragma once

#include "net/conn.h"

typedef struct {
    const spw_bytes *payloads;
    size_t count;
    bool are_single;
    const uint64_t *conversations; /* may be NULL */
} new_jobs;

/* All zeros is an empty list. */
typedef struct {
    struct batch *items; /* by number, until they are released */
    size_t count, capacity;
    uint64_t next_number;
    bool list_told; /* the hub knows which batches are kept */
    uint64_t able_actors;
    uint64_t awaited, awaited_told; /* the batch last waited for, plus one */
    struct arrival *arrivals;       /* single jobs that have ended, until they are taken */
    size_t arrival_count, arrival_capacity;
} batch_list;

void batch_list_free(batch_list *list);

void batch_list_on_up(batch_list *list);
spw_status batch_list_on_message(batch_list *list, const message *m, spw_error *err);
/* Tells the hub what it does not know yet. */
void batch_list_tick(batch_list *list, const spw_client_options *options, conn *hub);

spw_status batch_list_submit(batch_list *list, uint64_t number, int64_t min_version, new_jobs jobs,
                             spw_error *err);
/* Lets the hub know, for its status, that the trainer is waiting for this batch. */
void batch_list_await(batch_list *list, uint64_t number);
/* Fails with SPW_TIMEOUT, and a message that says what is missing, until the batch is whole. */
spw_status batch_list_collect(batch_list *list, uint64_t number, const spw_result **results,
                              size_t *count, spw_error *err);
spw_status batch_list_peek(batch_list *list, uint64_t number, spw_result *results, size_t count,
                           spw_error *err);
spw_status batch_list_refuse(batch_list *list, uint64_t number, uint64_t index, const char *why,
                             spw_error *err);
/* Returns how many it took. */
size_t batch_list_take_arrivals(batch_list *list, spw_arrival *out, size_t room);
spw_status batch_list_release_job(batch_list *list, uint64_t number, uint64_t index,
                                  spw_error *err);
void batch_list_release(batch_list *list, uint64_t number);
