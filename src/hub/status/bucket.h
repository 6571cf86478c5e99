/* What the status says of a run's bucket. */
#pragma once

#include "hub/mirror/mirror.h"

/* JSON's null if the hub has none. */
json_t *bucket_describe(const mirror *m);
