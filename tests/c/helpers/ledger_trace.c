#include "ledger_trace.h"

#include <inttypes.h>
#include <stdio.h>

ledger *traced;
char traced_rows[4096];
ledger_outcome traced_outcome;
static char traced_messages[sizeof traced_rows];

int trace_setup(void **state) {
    (void)state;
    return ledger_open(&traced, NULL) != SPW_OK;
}

int trace_teardown(void **state) {
    (void)state;
    ledger_close(traced);
    return 0;
}

PRINTF_LIKE(2) static void add_word(char *line, const char *format, ...) {
    size_t length = strlen(line);
    if (length + 2 > sizeof traced_rows)
        return;
    if (length)
        line[length++] = ' ';
    va_list args;
    va_start(args, format);
    vsnprintf(line + length, sizeof traced_rows - length, format, args);
    va_end(args);
}

static void describe(const ledger_action *action) {
    static const char *const states[] = {"waiting", "leased", "done", "dropped"};
    const ledger_job_row *job = &action->job;
    switch (action->kind) {
    case LEDGER_SAVE_RUN:
        add_word(traced_rows, "run");
        break;
    case LEDGER_ADD_BATCH:
        add_word(traced_rows, "batch%" PRIu64, action->batch.number);
        break;
    case LEDGER_DELETE_BATCH:
        add_word(traced_rows, "-batch%" PRIu64, action->batch.number);
        break;
    case LEDGER_ADD_JOB:
        add_word(traced_rows, "+%" PRIu64 ".%" PRIu32, job->batch, job->index);
        break;
    case LEDGER_SAVE_JOB:
        add_word(traced_rows, "%" PRIu64 ".%" PRIu32 "=%s", job->batch, job->index,
                 states[job->state]);
        break;
    case LEDGER_GRANT:
        add_word(traced_messages, "%" PRIu64 ".%" PRIu32 ">%" PRIu64 "#%" PRIu64, job->batch,
                 job->index, job->actor, job->lease);
        break;
    case LEDGER_REVOKE:
        add_word(traced_messages, "-#%" PRIu64 ":%s", job->lease, ledger_cause_name(action->cause));
        break;
    case LEDGER_RECALL:
        add_word(traced_messages, "?#%" PRIu64, job->lease);
        break;
    case LEDGER_SUSPEND:
        add_word(traced_messages, "suspended%" PRIu64, job->actor);
        break;
    case LEDGER_FINISHED:
        add_word(traced_messages, "finished%" PRIu64, action->batch.number);
        break;
    }
}

spw_status trace_apply(int64_t now, ledger_event event) {
    spw_status status = ledger_step(traced, &event, now, &traced_outcome, &test_error);
    traced_rows[0] = traced_messages[0] = '\0';
    if (traced_outcome.verdict != LEDGER_NO_VERDICT)
        add_word(traced_messages, "%s", ledger_verdict_name(traced_outcome.verdict));
    for (size_t i = 0; i < traced_outcome.count; i++)
        describe(&traced_outcome.actions[i]);
    return status;
}

void trace_expect(int64_t now, ledger_event event, const char *messages, const char *source,
                  int line) {
    check_status(trace_apply(now, event), SPW_OK, "", source, line);
    _assert_string_equal(traced_messages, messages, source, line);
}

void trace_begin(ledger_options options) {
    AT(0, commit(0), "");
    AT(0, open_epoch(100, options), "");
}

ledger_weights weights(uint64_t version) {
    return (ledger_weights){version, {{(uint8_t)version, (uint8_t)(version >> 8), 1}}};
}

ledger_event commit(uint64_t version) {
    return (ledger_event){.kind = LEDGER_VERSION, .weights = weights(version), .bytes = 100 * MIB};
}

ledger_event open_epoch(uint64_t trainer, ledger_options options) {
    return (ledger_event){.kind = LEDGER_OPEN, .trainer = trainer, .options = options};
}

ledger_event submit(uint64_t batch, uint64_t min_version, uint32_t first_index, size_t count) {
    static uint32_t sizes[LEDGER_MAX_JOBS];
    for (size_t i = 0; i < count; i++)
        sizes[i] = 10;
    return (ledger_event){.kind = LEDGER_SUBMIT,
                          .epoch = 1,
                          .batch = batch,
                          .min_version = min_version,
                          .first_index = first_index,
                          .sizes = sizes,
                          .count = count};
}

ledger_event release(uint64_t batch) {
    return (ledger_event){.kind = LEDGER_RELEASE, .epoch = 1, .batch = batch};
}

ledger_event join(uint64_t actor, uint64_t version, uint32_t capacity) {
    return (ledger_event){.kind = LEDGER_JOIN,
                          .actor = actor,
                          .report = {weights(version), version, 100 * MIB, capacity}};
}

ledger_event report(uint64_t actor, uint64_t version, uint32_t capacity) {
    ledger_event event = join(actor, version, capacity);
    event.kind = LEDGER_REPORT;
    return event;
}

ledger_event from(uint64_t actor, ledger_event_kind kind, uint64_t lease) {
    return (ledger_event){.kind = kind, .actor = actor, .lease = lease};
}

ledger_event result(uint64_t actor, uint64_t lease, uint64_t version) {
    static ledger_weights used;
    used = weights(version);
    return (ledger_event){.kind = LEDGER_RESULT,
                          .actor = actor,
                          .lease = lease,
                          .tokens = 1000,
                          .used = &used,
                          .count = 1};
}
