/* Handles the trainer's messages about jobs: which batches to run, and which to keep. */
#pragma once

#include "hub/jobs/driver.h"

spw_status trainer_submit(ledger_driver *d, const peer *trainer, const msg_submit *submit,
                          spw_error *err);
/* Releases every batch that is not listed. */
void trainer_keep(ledger_driver *d, const msg_keep *keep);
void trainer_forget(ledger_driver *d, const msg_forget *forget);
void trainer_refuse(ledger_driver *d, const msg_refuse *refusal);
