/* Says in words what holds the run back, and why a follower lacks the newest version. Each call
 * gives NULL if memory runs out. */
#pragma once

#include "hub/status/activity.h"

#include <jansson.h>

json_t *diagnose_run(const activity *a);
json_t *diagnose_follower(const activity *a, const peer *p);
