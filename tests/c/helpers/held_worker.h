/* Keeps one of a loop's workers from its other tasks, as a stuck disk or resolver would. */
#pragma once

#include "net/loop.h"

/* One worker at a time can be held. It goes on by itself once its loop stops. */
void hold_worker(loop *l, worker_kind kind);
void let_worker_go(void);

/* For a loop that was never started: runs the waiting file tasks on this thread, and completes
 * them. Returns whether there were any. */
bool run_file_tasks(loop *l);
