#include "sim/fields.h"

#include "base/file.h"

#include <iconv.h>
#include <stdarg.h>
#include <stdlib.h>

#define QUOTED_BYTES 60

/* ---- The text ---- */

/* Windows PowerShell saves UTF-16, with a byte order mark. */
static spw_status convert_utf16(buffer *text, spw_error *err) {
    if (text->size < 2 ||
        (memcmp(text->data, "\xff\xfe", 2) != 0 && memcmp(text->data, "\xfe\xff", 2) != 0))
        return SPW_OK;
    buffer converted = {0};
    size_t left = text->size, room = 2 * left;
    char *from = (char *)text->data, *to = buffer_extend(&converted, room);
    TRY(buffer_status(&converted, err));
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    bool is_open = (intptr_t)converter != -1;
    bool is_whole = is_open && iconv(converter, &from, &left, &to, &room) != SIZE_MAX;
    if (is_open)
        iconv_close(converter);
    converted.size -= room;
    buffer_free(text);
    *text = converted;
    return is_whole ? SPW_OK : FAIL(err, SPW_FORMAT, "its UTF-16 cannot be read: save it as UTF-8");
}

/* Overwrites a BOM, comments and trailing commas with spaces, which keeps error positions. */
static void blank_what_json_forbids(uint8_t *text, size_t size) {
    if (size >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0)
        memset(text, ' ', 3);
    uint8_t *comma = NULL;
    for (size_t i = 0; i < size; i++) {
        if (text[i] == '/' && i + 1 < size && text[i + 1] == '/') {
            for (; i < size && text[i] != '\n' && text[i] != '\r'; i++)
                text[i] = ' ';
        } else if (text[i] == '"') {
            for (i++, comma = NULL; i < size && text[i] != '"'; i++)
                i += text[i] == '\\';
        } else if (text[i] > ' ') {
            if (comma && (text[i] == '}' || text[i] == ']'))
                *comma = ' ';
            comma = text[i] == ',' ? &text[i] : NULL;
        }
    }
}

static spw_status parse(buffer *text, json_t **out, spw_error *err) {
    TRY(convert_utf16(text, err));
    blank_what_json_forbids(text->data, text->size);
    TRY(json_check_limits(buffer_slice(text), err));
    json_error_t problem;
    *out = json_loadb(text->size ? (const char *)text->data : "", text->size,
                      JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL, &problem);
    if (*out)
        return SPW_OK;
    return FAIL(err, SPW_FORMAT, "bad JSON at line %d, column %d: %s", problem.line, problem.column,
                problem.text);
}

spw_status fields_load(const char *path, json_t **out, spw_error *err) {
    buffer text = {0};
    spw_status status = file_load(path, FIELDS_MAX_BYTES, &text, err);
    if (status == SPW_OK && (status = parse(&text, out, err)) != SPW_OK)
        error_prefix(err, "%s", path);
    buffer_free(&text);
    return status;
}

/* ---- Mistakes ---- */

void field_fail(const fields *f, const char *name, const char *format, ...) {
    if (f->err->status != SPW_OK)
        return;
    char text[sizeof f->err->message];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    error_set(f->err, SPW_FORMAT, "%s%.*s %s", f->path, QUOTED_BYTES, name, text);
}

static void expect(const fields *f, const char *name, const json_t *found, const char *expected) {
    char text[QUOTED_BYTES] = "";
    if (json_is_number(found))
        snprintf(text, sizeof text, "%.15g", json_number_value(found));
    else if (json_is_string(found))
        snprintf(text, sizeof text, "\"%.40s\"", json_string_value(found));
    else if (json_is_array(found))
        snprintf(text, sizeof text, "a list of %zu", json_array_size(found));
    else if (json_is_object(found))
        snprintf(text, sizeof text, "an object");
    else if (found)
        json_dumpb(found, text, sizeof text - 1, JSON_ENCODE_ANY);
    if (found)
        field_fail(f, name, "must be %s, not %s", expected, text);
    else
        field_fail(f, name, "is missing: it must be %s", expected);
}

/* The index of `word` in a comma-separated list, or -1. */
static int place_in(const char *words, const char *word) {
    for (int place = 0; *words; place++) {
        size_t length = strcspn(words, ",");
        if (length == strlen(word) && memcmp(words, word, length) == 0)
            return place;
        words += length + strspn(words + length, ", ");
    }
    return -1;
}

/* ---- Objects and lists ---- */

static void check_names(const fields *f, const char *known) {
    const char *name;
    json_t *value;
    json_object_foreach(f->object, name, value) {
        if (place_in(known, name) < 0)
            field_fail(f, name, "is not a field: those here are %s", known);
    }
}

fields fields_of(json_t *root, const char *known, spw_error *err) {
    fields f = {.object = root, .err = err};
    if (!json_is_object(root))
        expect(&f, "the file", root, "an object");
    check_names(&f, known);
    return f;
}

static fields enter(const fields *f, const char *name, json_t *value, const char *known) {
    fields inner = {.object = value, .err = f->err};
    if (!json_is_object(value)) {
        char expected[sizeof f->err->message];
        snprintf(expected, sizeof expected, "an object with fields from %s", known);
        expect(f, name, value, expected);
    }
    snprintf(inner.path, sizeof inner.path, "%.22s%.22s.", f->path, name);
    check_names(&inner, known);
    return inner;
}

/* A null counts as absent. */
static json_t *find(const fields *f, const char *name) {
    json_t *value = json_object_get(f->object, name);
    return json_is_null(value) ? NULL : value;
}

fields field_object(const fields *f, const char *name, const char *known) {
    return enter(f, name, find(f, name), known);
}

size_t field_list(const fields *f, const char *name, size_t most) {
    size_t count = json_array_size(find(f, name));
    if (count >= 1 && count <= most)
        return f->err->status == SPW_OK ? count : 0;
    char expected[64];
    snprintf(expected, sizeof expected, "a list of 1 to %zu objects", most);
    expect(f, name, find(f, name), expected);
    return 0;
}

fields field_item(const fields *f, const char *name, size_t index, const char *known) {
    char indexed[48];
    snprintf(indexed, sizeof indexed, "%s[%zu]", name, index);
    return enter(f, indexed, json_array_get(find(f, name), index), known);
}

/* ---- Values ---- */

bool field_is_given(const fields *f, const char *name) {
    return find(f, name) != NULL;
}

static double read_number(const fields *f, const char *name, double least, double most,
                          double usual, bool whole) {
    const json_t *found = find(f, name);
    double value = json_number_value(found);
    if (!found && !isnan(usual))
        return usual;
    if (json_is_number(found) && value >= least && value <= most &&
        (!whole || value == floor(value)))
        return value;
    char expected[96];
    snprintf(expected, sizeof expected, "a %snumber from %.10g to %.10g%s", whole ? "whole " : "",
             least, most, json_is_string(found) ? ", without quotes or a unit" : "");
    expect(f, name, found, expected);
    return least;
}

double field_number(const fields *f, const char *name, double least, double most, double usual) {
    return read_number(f, name, least, most, usual, false);
}

uint32_t field_count(const fields *f, const char *name, uint32_t least, uint32_t most,
                     double usual) {
    return (uint32_t)read_number(f, name, least, most, usual, true);
}

bool field_switch(const fields *f, const char *name, bool usual) {
    const json_t *found = find(f, name);
    if (found && !json_is_boolean(found))
        expect(f, name, found, "true or false");
    return found ? json_is_true(found) : usual;
}

const char *field_text(const fields *f, const char *name, size_t room, const char *usual) {
    const json_t *found = find(f, name);
    if (!found && usual)
        return usual;
    if (json_string_length(found) >= 1 && json_string_length(found) < room)
        return json_string_value(found);
    char expected[64];
    snprintf(expected, sizeof expected, "text of 1 to %zu bytes", room - 1);
    expect(f, name, found, expected);
    return "";
}

unsigned field_choice(const fields *f, const char *name, const char *words) {
    const json_t *found = find(f, name);
    int place = json_is_string(found) ? place_in(words, json_string_value(found)) : -1;
    if (found && place < 0) {
        char expected[128];
        snprintf(expected, sizeof expected, "one of %s", words);
        expect(f, name, found, expected);
    }
    return place < 0 ? 0 : (unsigned)place;
}
