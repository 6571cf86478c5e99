/* Handles actors' messages about jobs: joining, progress, results, failures and leaving. */
#pragma once

#include "hub/jobs/driver.h"
#include "hub/serve/serve.h"

/* One follower, and what its messages are handled with. */
typedef struct {
    ledger_driver *driver;
    const peer *peer;
    const served_client *state;
    uint64_t max_stored_bytes; /* a result that would exceed this is refused */
} actor_link;

spw_status actor_on_message(const actor_link *a, const message *m, spw_error *err);
void actor_on_leave(const actor_link *a);
/* Renews its leases if a job or a result is crossing its link. Call it as often as they renew. */
void actor_note_transfers(const actor_link *a);
