/* Ledger tests as traces: a time, an event, and the messages that must follow.
 *
 * "0.1>7#2" grants job 1 of batch 0 to actor 7 under lease 2, and "-#2:moved" revokes it. */
#pragma once

#include "testing.h"

#include "ledger/ledger.h"

extern ledger *traced;
/* The last step's rows, such as "run batch0 +0.0 0.0=leased". */
extern char traced_rows[4096];
extern ledger_outcome traced_outcome;

#define AT(now, event, messages) trace_expect(now, event, messages, __FILE__, __LINE__)
#define TRACE_TEST(name) cmocka_unit_test_setup_teardown(name, trace_setup, trace_teardown)

int trace_setup(void **state);
int trace_teardown(void **state);
spw_status trace_apply(int64_t now, ledger_event event);
void trace_expect(int64_t now, ledger_event event, const char *messages, const char *source,
                  int line);
/* Commits version 0 and opens epoch 1, at time 0. */
void trace_begin(ledger_options options);

ledger_weights weights(uint64_t version);

/* Events. One that has an array holds until the next of its kind is made. */
#define TICK ((ledger_event){.kind = LEDGER_TICK})
ledger_event commit(uint64_t version);
ledger_event open_epoch(uint64_t trainer, ledger_options options);
/* In epoch 1, with payloads of 10 bytes. */
ledger_event submit(uint64_t batch, uint64_t min_version, uint32_t first_index, size_t count);
ledger_event release(uint64_t batch);
ledger_event join(uint64_t actor, uint64_t version, uint32_t capacity);
ledger_event report(uint64_t actor, uint64_t version, uint32_t capacity);
ledger_event from(uint64_t actor, ledger_event_kind kind, uint64_t lease);
/* Of 1,000 tokens. */
ledger_event result(uint64_t actor, uint64_t lease, uint64_t version);
