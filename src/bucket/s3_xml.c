#include "bucket/s3_xml.h"

#include <expat.h>
#include <stdio.h>

typedef struct {
    XML_Parser parser;
    char text[MAX_XML_TEXT]; /* of the element that is open */
    size_t size;
    spw_status (*visit)(void *context, const char *key, spw_error *err);
    void *context;
    bool is_listing;
    s3_page page;
    s3_error_code code;
    spw_error failure;
} reading;

static void on_start(void *context, const char *name, const char **attributes) {
    (void)attributes;
    reading *r = context;
    r->size = 0;
    r->is_listing |= strcmp(name, "ListBucketResult") == 0;
}

static void on_text(void *context, const char *text, int size) {
    reading *r = context;
    const size_t kept = min_u64((uint64_t)size, sizeof r->text - 1 - r->size);
    memcpy(r->text + r->size, text, kept);
    r->size += kept;
}

static void on_end(void *context, const char *name) {
    reading *r = context;
    r->text[r->size] = '\0';
    if (strcmp(name, "Code") == 0)
        snprintf(r->code.text, sizeof r->code.text, "%.*s", (int)sizeof r->code.text - 1, r->text);
    else if (strcmp(name, "IsTruncated") == 0)
        r->page.is_truncated = strcmp(r->text, "true") == 0;
    else if (strcmp(name, "NextContinuationToken") == 0)
        memcpy(r->page.next, r->text, r->size + 1);
    else if (strcmp(name, "Key") == 0 && r->visit && r->failure.status == SPW_OK)
        r->failure.status = r->visit(r->context, r->text, &r->failure);
}

/* S3 sends no document type, and one could define entities without end. */
static void on_doctype(void *context, const char *name, const char *system, const char *public_id,
                       int has_subset) {
    (void)name, (void)system, (void)public_id, (void)has_subset;
    XML_StopParser(((reading *)context)->parser, XML_FALSE);
}

static bool parse(reading *r, slice body) {
    r->parser = XML_ParserCreate(NULL);
    if (!r->parser)
        return false;
    XML_SetUserData(r->parser, r);
    XML_SetElementHandler(r->parser, on_start, on_end);
    XML_SetCharacterDataHandler(r->parser, on_text);
    XML_SetStartDoctypeDeclHandler(r->parser, on_doctype);
    const bool is_whole =
        XML_Parse(r->parser, (const char *)body.data, (int)body.size, XML_TRUE) == XML_STATUS_OK;
    XML_ParserFree(r->parser);
    return is_whole;
}

s3_error_code s3_xml_read_error(const char *body) {
    reading r = {0};
    if (*body)
        parse(&r, (slice){(const uint8_t *)body, strlen(body)});
    return r.code;
}

spw_status s3_xml_read_page(slice body,
                            spw_status (*visit)(void *context, const char *key, spw_error *err),
                            void *context, s3_page *out, spw_error *err) {
    reading r = {.visit = visit, .context = context};
    if (!parse(&r, body) || !r.is_listing || (r.page.is_truncated && !r.page.next[0]))
        return FAIL(err, SPW_UNREACHABLE, "its listing is malformed");
    *out = r.page;
    return r.failure.status == SPW_OK ? SPW_OK : error_copy(err, &r.failure);
}
