/* What a run over a WAN reports: sums over its steady steps, and a timeline of the first few. */
#include "sim/world.h"

static void end_span(world *w, wan_phase phase) {
    const meter *m = &w->meter;
    wan_result *out = w->result->wan;
    int64_t start = m->since[phase] > m->began_at ? m->since[phase] : m->began_at;
    if (m->drawing && m->is_in[phase] && start < w->now && out->span_count < WAN_MAX_SPANS)
        out->timeline[out->span_count++] =
            (wan_span){phase, start - m->began_at, w->now - m->began_at};
}

void meter_phase(world *w, wan_phase phase, bool is_in) {
    if (w->meter.is_in[phase] == is_in)
        return;
    end_span(w, phase);
    w->meter.is_in[phase] = is_in;
    w->meter.since[phase] = w->now;
}

void meter_host_phase(world *w, const host *h, wan_phase phase, bool is_in) {
    if (h == w->hosts)
        meter_phase(w, phase, is_in);
}

void meter_batch_taken(world *w, uint32_t step) {
    const wan_scenario *s = w->scenario->wan;
    meter *m = &w->meter;
    if (!s)
        return;
    flows_advance(w);
    if (m->counting) {
        w->result->wan->tokens += w->steps[step].tokens;
        w->result->wan->elapsed_ms = w->now - m->began_at;
    }
    if (step == s->warm_up_steps + w->scenario->lag) {
        for (wan_phase phase = 0; phase < WAN_PHASE_COUNT; phase++)
            end_span(w, phase);
        m->drawing = false;
    }
    if (step + 1 == s->warm_up_steps) {
        m->counting = m->drawing = true;
        m->began_at = w->now;
    } else if (step + 1 == s->warm_up_steps + s->measured_steps) {
        m->counting = false;
        w->result->wan->stored_bytes = (double)contents_bytes(&w->wan.bucket.contents);
        w->finished = w->cut_short = true;
    }
    meter_phase(w, WAN_TRAIN, true);
}

void meter_waited(world *w, wan_limit limit, double ms) {
    if (w->meter.counting)
        w->result->wan->waited_ms[limit] += ms;
}

void meter_crossed(world *w, const host *h, double bytes) {
    if (w->meter.counting)
        w->result->wan->crossed_bytes[h->place->region] += bytes;
}

void meter_fetched(world *w, const host *h, double bytes) {
    if (!h->transfer.via_bucket)
        meter_crossed(w, h, bytes);
    if (w->meter.counting)
        *(h->transfer.via_bucket ? &w->result->wan->read_bytes : &w->result->wan->uplink_bytes) +=
            bytes;
}

void meter_written(world *w, double bytes, double overhead_bytes) {
    if (w->meter.counting) {
        w->result->wan->written_bytes += bytes;
        w->result->wan->uplink_bytes += bytes + overhead_bytes;
    }
}

void meter_requests(world *w, double reads, double writes) {
    if (w->meter.counting) {
        w->result->wan->reads += reads;
        w->result->wan->writes += writes;
    }
}

void meter_joined(world *w, double bytes) {
    if (w->meter.counting)
        w->result->wan->join_bytes += bytes;
}

void meter_synced(world *w, int64_t trained_at) {
    if (w->meter.counting) {
        w->result->wan->sync_ms += (double)(w->now - trained_at);
        w->result->wan->syncs++;
    }
}
