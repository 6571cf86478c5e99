/* Reads S3's answers. */
#pragma once

#include "base/bytes.h"

#define MAX_XML_TEXT 2048

typedef struct {
    char text[48];
} s3_error_code;

/* Empty if there is none. The rest of an error may quote the keys, so it is not read. */
s3_error_code s3_xml_read_error(const char *body);

typedef struct {
    bool is_truncated;
    char next[MAX_XML_TEXT]; /* the token for the next page */
} s3_page;

spw_status s3_xml_read_page(slice body,
                            spw_status (*visit)(void *context, const char *key, spw_error *err),
                            void *context, s3_page *out, spw_error *err);
