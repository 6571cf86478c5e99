/* Linked around the ledger of the `sparrow` command. It picks the scheduling policy, which no user
 * can, and gives the ledger the full-size run's clock, so that its timers scale with the rest. */
#include "ledger/ledger.h"
#include "scale.h"

#include <err.h>

__typeof__(ledger_step) __real_ledger_step, __wrap_ledger_step;
__typeof__(ledger_deadline) __real_ledger_deadline, __wrap_ledger_deadline;

static ledger_policy chosen_policy(void) {
    const char *name = setting_text("scheduler");
    for (ledger_policy policy = 0; policy < LEDGER_POLICY_COUNT; policy++)
        if (strcmp(name, ledger_policy_name(policy)) == 0)
            return policy;
    errx(2, "there is no policy \"%s\"", name);
}

spw_status __wrap_ledger_step(ledger *l, const ledger_event *event, int64_t now,
                              ledger_outcome *out, spw_error *err) {
    int64_t speedup = (int64_t)setting("speedup");
    ledger_event scaled = *event;
    scaled.options.policy = chosen_policy();
    scaled.report.bandwidth /= (uint64_t)speedup;
    return __real_ledger_step(l, &scaled, now * speedup, out, err);
}

int64_t __wrap_ledger_deadline(const ledger *l) {
    int64_t due = __real_ledger_deadline(l), speedup = (int64_t)setting("speedup");
    return due == LEDGER_NEVER ? due : (due + speedup - 1) / speedup;
}
