/* Reads a folder of versions into a catalog. A damaged record is corrected by its checksum, or else
 * made again from the version's delta or anchor. */
#pragma once

#include "store/store.h"

/* Both block, and need an empty catalog. The first changes no file, so the hub may be running. The
 * second also writes the records that were damaged. */
spw_status listing_read(const blobs *b, catalog *c, damage_log *damage, spw_error *err);
spw_status listing_read_and_mend(const blobs *b, catalog *c, damage_log *damage, spw_error *err);
