/* Recodes a dense segment against the base, for an encoder that did not have the base. */
#pragma once

#include "codec/segment.h"

/* Writes to `out` a segment with the same blocks and check, in which those that were coded with no
 * base are coded against `base`. `next` is the manifest that the segment refers to. */
spw_status segment_recode(block_coder *coder, const manifest *next, const model *base,
                          spw_encoding encoding, bool with_integers, slice record, buffer *out,
                          spw_error *err);
