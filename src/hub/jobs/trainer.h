/* What the trainer says about jobs: which batches to run, and which to keep. */
#pragma once

#include "hub/jobs/driver.h"

spw_status trainer_submit(ledger_driver *d, const peer *trainer, const msg_submit *submit,
                          spw_error *err);
/* Releases every other batch. */
void trainer_keep(ledger_driver *d, const msg_keep *keep);
