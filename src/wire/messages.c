#include "wire/messages.h"

#include <stdarg.h>
#include <stdio.h>

void hello_send(conn *c, const hello *h) {
    buffer *out = conn_begin(c, MSG_HELLO);
    buffer_put_varint(out, PROTOCOL_VERSION);
    buffer_put_u8(out, (uint8_t)h->purpose);
    buffer_put(out, &h->token, sizeof h->token);
    buffer_put_u64(out, h->client);
    buffer_put_u8(out, h->returning);
    buffer_put_varint(out, h->streams);
    buffer_put_text(out, h->name);
    buffer_put_text(out, h->region);
    buffer_put_u8(out, h->offers_relay);
    if (h->offers_relay)
        url_put(out, &h->relay);
    if (h->purpose == FOR_PUBLISHER) {
        buffer_put_varint(out, h->parts);
        buffer_put_varint(out, h->part);
    }
    conn_end(c);
}

spw_status hello_read(reader *in, hello *out, spw_error *err) {
    *out = (hello){0};
    uint64_t version = read_varint(in);
    if (version != PROTOCOL_VERSION)
        return FAIL(err, SPW_DENIED, "it speaks protocol %d (Sparrow %s), and this client %llu",
                    PROTOCOL_VERSION, spw_release(), (unsigned long long)version);
    out->purpose = (purpose)read_bounded(in, FOR_STATUS);
    read_into(in, &out->token, sizeof out->token);
    out->client = read_u64(in);
    out->returning = read_u8(in);
    out->streams = (uint32_t)read_bounded(in, MAX_STREAMS);
    read_text(in, out->name, sizeof out->name);
    read_text(in, out->region, sizeof out->region);
    out->offers_relay = read_u8(in);
    if (out->offers_relay)
        out->relay = url_read(in);
    if (out->purpose == FOR_PUBLISHER) {
        out->parts = (uint32_t)read_bounded(in, MAX_PARTS);
        out->part = (uint32_t)read_bounded(in, out->parts ? out->parts - 1 : 0);
    }
    in->failed |= out->purpose < FOR_PUBLISHER;
    return message_check(in, err);
}

void version_number_put(buffer *out, int64_t number) {
    buffer_put_varint(out, (uint64_t)number + 1);
}

int64_t version_number_read(reader *in) {
    return (int64_t)read_bounded(in, INT64_MAX) - 1;
}

void holding_put(buffer *out, const holding *held) {
    buffer_put_u8(out, held->any);
    version_number_put(out, held->version);
    buffer_put(out, &held->digest, sizeof held->digest);
}

holding holding_read(reader *in) {
    holding held = {.any = read_u8(in)};
    held.version = version_number_read(in);
    read_into(in, &held.digest, sizeof held.digest);
    return held.any ? held : HOLDING_NOTHING;
}

void need_send(conn *c, const need *n) {
    buffer *out = conn_begin(c, MSG_NEED);
    holding_put(out, &n->held);
    version_number_put(out, n->target);
    buffer_put_u8(out, n->last_failed);
    buffer_put_varint(out, n->bandwidth);
    buffer_put_varint(out, n->decode_rate);
    conn_end(c);
}

need need_read(reader *in) {
    need n = {.held = holding_read(in)};
    n.target = version_number_read(in);
    n.last_failed = read_u8(in);
    n.bandwidth = read_bounded(in, INT64_MAX);
    n.decode_rate = read_bounded(in, INT64_MAX);
    return n;
}

void version_put(buffer *out, const spw_version *v) {
    version_number_put(out, v->number);
    buffer_put(out, &v->digest, sizeof v->digest);
    buffer_put(out, &v->parent, sizeof v->parent);
    const uint64_t counts[] = {v->step, v->elements, v->changed, v->dense_bytes, v->delta_bytes};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        buffer_put_varint(out, counts[i]);
}

spw_version version_read(reader *in) {
    spw_version v = {.size = sizeof v, .number = version_number_read(in)};
    read_into(in, &v.digest, sizeof v.digest);
    read_into(in, &v.parent, sizeof v.parent);
    uint64_t *counts[] = {&v.step, &v.elements, &v.changed, &v.dense_bytes, &v.delta_bytes};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        *counts[i] = read_varint(in);
    return v;
}

void url_put(buffer *out, const url *u) {
    buffer_put_text(out, url_format(u).text);
}

url url_read(reader *in) {
    url u = {0};
    if (url_parse(read_blob(in), &u, NULL) != SPW_OK)
        in->failed = true;
    return u;
}

void reason_put(buffer *out, const spw_error *why) {
    buffer_put_u8(out, (uint8_t)why->status);
    buffer_put_text(out, why->message);
}

spw_error reason_read(reader *in) {
    uint8_t status = read_u8(in);
    slice text = read_blob(in);
    spw_error why;
    error_set(&why, status && status <= SPW_CANCELLED ? status : SPW_REFUSED, "%.*s",
              (int)min_u64(text.size, sizeof why.message), (const char *)text.data);
    return why;
}

void committed_send(conn *c, uint64_t parcel, const spw_version *v) {
    buffer *out = conn_begin(c, MSG_COMMITTED);
    buffer_put_u64(out, parcel);
    version_put(out, v);
    conn_end(c);
}

void withdrawn_send(conn *c, uint64_t parcel, const spw_error *why) {
    buffer *out = conn_begin(c, MSG_WITHDRAWN);
    buffer_put_u64(out, parcel);
    reason_put(out, why);
    conn_end(c);
}

void id_send(conn *c, message_type type, uint64_t id) {
    buffer_put_u64(conn_begin(c, type), id);
    conn_end(c);
}

void empty_send(conn *c, message_type type) {
    conn_begin(c, type);
    conn_end(c);
}

void conn_deny(conn *c, spw_status status, const char *format, ...) {
    spw_error why = {.status = status};
    va_list args;
    va_start(args, format);
    vsnprintf(why.message, sizeof why.message, format, args);
    va_end(args);
    reason_put(conn_begin(c, MSG_DENY), &why);
    conn_end(c);
    conn_close(c);
}

spw_status message_check(const reader *in, spw_error *err) {
    return in->failed ? FAIL(err, SPW_FORMAT, "a malformed message came") : SPW_OK;
}

spw_status message_unexpected(unsigned type, spw_error *err) {
    return FAIL(err, SPW_FORMAT, "a message of type %u came where none is allowed", type);
}
