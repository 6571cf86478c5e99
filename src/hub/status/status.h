/* How the run is going, as JSON. docs/reference/watching.md lists the keys: add to them, but change
 * none. */
#pragma once

#include "hub/status/activity.h"

#include <jansson.h>

/* `page` is the status page's URL, or is empty. NULL if memory runs out. */
json_t *status_describe(const activity *a, const char *page);
void status_send(const activity *a, const char *page, bool may_publish, conn *to);
