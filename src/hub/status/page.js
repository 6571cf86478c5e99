// Draws the status page. Names are other people's text: they enter only as text nodes and titles.
"use strict";

const REFRESH_MS = 1000;
const PATIENCE_MS = 10000;
const MOST_ROWS = 200;
const MOST_BATCHES = 4;
const PHASES = {
  training: "training",
  upload: "uploading",
  transfer: "waiting for transfer",
  generation: "waiting for generation",
  rewards: "waiting for rewards",
  "no-actors": "no actors",
  "no-trainer": "no trainer",
};

function make(tag, classes, children = [], style = {}, title = "") {
  const element = document.createElement(tag);
  element.className = classes;
  element.append(...[children].flat());
  Object.assign(element.style, style);
  if (title) element.title = title;
  return element;
}

const fill = (id, children) => document.getElementById(id).replaceChildren(...[children].flat());
const sum = (values) => values.reduce((total, value) => total + value, 0);
const percent = (share) => `${100 * share}%`;
const count = (value) => Math.round(value).toLocaleString("en");
const known = (value, format) => (value === null ? "–" : format(value));

function bytes(value) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  while (value >= 999.5 && units.length > 1) {
    value /= 1000;
    units.shift();
  }
  return `${Number(value.toPrecision(3))} ${units[0]}`;
}

function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

const stack = (parts) => parts.map(([kind, size]) => make("span", kind, [], { flexGrow: 1000 * size }));

function drawBottleneck(status) {
  const { phase, share, why } = status.bottleneck;
  const stopped = phase.startsWith("no-") && status.phase === phase;
  const verdict = stopped
    ? make("span", "trouble-text", `Stopped: ${PHASES[phase]}`)
    : `Bottleneck: ${phase}, ${count(100 * share)}% of the trainer’s time`;
  fill("verdict", verdict);
  fill("why", `${why[0].toUpperCase()}${why.slice(1)}.`);
  const total = sum(Object.values(status.recent_seconds));
  const shares = Object.entries(status.recent_seconds)
    .map(([name, seconds]) => [name, seconds / total])
    .filter(([, part]) => part >= 0.005);
  fill("shares", stack(shares));
  fill("share-names", shares.map(([name, part]) => make("span", name, `${PHASES[name]} ${count(100 * part)}%`)));
}

function drawTiles(status) {
  const tile = (name, value, note) =>
    make("section", "", [make("p", "dim", name), make("p", "big", value), make("p", "dim", note)]);
  const { version, followers, bucket, capacity } = status;
  const actors = followers.filter((each) => each.state !== "following");
  const age = version?.age_seconds == null ? "" : `, ${duration(version.age_seconds)} ago`;
  const ratio = version && `${(version.dense_bytes / version.delta_bytes).toFixed(1)}× smaller than ${bytes(version.dense_bytes)}`;
  fill("tiles", [
    tile("Version", version ? `${version.number}` : "–", version ? `step ${version.step}${age}` : "none yet"),
    tile("Last delta", version ? bytes(version.delta_bytes) : "–", ratio ?? ""),
    tile("Tokens a second", count(sum(actors.map((each) => each.tokens_per_second))), `from ${actors.length} actor${actors.length === 1 ? "" : "s"}`),
    tile("Capacity in use", capacity ? `${count(100 * capacity.share)}%` : "–", capacity?.advice ?? "an estimate"),
    tile("Results", count(status.accepted), `${count(sum(Object.values(status.refused)))} refused`),
    tile("Sent for steps", bytes(status.sent_bytes.steps), `and ${bytes(status.sent_bytes.joins)} for joins`),
    tile("Disk", bytes(status.disk_bytes), version ? `of ${bytes(status.disk_limit_bytes)}` : ""),
    ...(bucket ? [tile("Bucket", bucket.state, bucket.why ?? `${bytes(status.sent_bytes.bucket)} sent, ${bytes(bucket.stored_bytes)} stored`)] : []),
  ]);
}

function drawAxis(length) {
  const steps = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 10800, 43200];
  const step = 1000 * (steps.find((seconds) => 8000 * seconds >= length) ?? 86400 * Math.ceil(length / 7e8));
  const ticks = [];
  for (let ago = 0; ago < 0.95 * length; ago += step) {
    const label = ago ? `−${duration(ago / 1000)}` : "now";
    ticks.push(make("span", "dim", label, { right: percent(ago / length) }));
  }
  return make("div", "axis", ticks);
}

function drawTimeline(status, timeline) {
  const length = Math.max(timeline.length, 1);
  const pixels = document.querySelector(".axis")?.clientWidth ?? 800;
  const bar = ([began, ended], classes, label, title) => {
    const from = Math.max(began, 0);
    const share = (ended - from) / length;
    const place = { left: percent(from / length), width: percent(share) };
    const fits = share * pixels > 6 * label.length + 6;
    return make("span", classes, fits ? label : "", place, `${title}: ${duration((ended - began) / 1000)}`);
  };
  const thin = (spans, kind) => spans.map((span) => bar(span, `thin ${kind}`, "", `${kind} v${span[2]}`));
  const row = (name, classes, bars) => [make("div", `name ${classes}`, name, {}, name), make("div", "lanes", bars)];
  const phases = timeline.phases.map((span) => {
    const phase = span[2];
    const waits = phase === "transfer" || phase === "generation";
    return bar(span, waits ? "waits" : phase, waits ? "waiting" : PHASES[phase], PHASES[phase]);
  });
  const followers = timeline.followers.flatMap((each) => {
    const gone = each.left === null ? [] : [bar([each.left, length], "waits", "left", "gone")];
    return row(each.name, gone.length ? "left" : "", [
      ...each.generation.map((span) => bar(span, "generation", `v${span[2]}`, `generation on v${span[2]}`)),
      ...thin(each.staged, "staged"),
      ...thin(each.transfer, "transfer"),
      ...gone,
    ]);
  });
  const trainer = row(status.publisher ?? "trainer", "", [...phases, ...thin(timeline.uploads, "upload")]);
  fill("timeline", [...trainer, ...followers, make("div", ""), drawAxis(length)]);
  fill("timeline-note", timeline.not_shown ? `${timeline.not_shown} more followers are not drawn` : "");
}

function drawBytes(versions) {
  if (!versions.length) return fill("bytes", []);
  const powers = versions.flatMap((each) => [each.delta_bytes, each.dense_bytes]).map((size) => Math.log10(size || 1));
  const least = Math.floor(Math.min(...powers) - 0.3);
  const most = Math.max(...powers) + 0.1;
  const height = (size) => percent((Math.log10(size || 1) - least) / (most - least));
  const rules = [];
  for (let power = least; power <= most; power++)
    rules.push(make("div", "rule", make("span", "dim", bytes(10 ** power)), { bottom: height(10 ** power) }));
  const labelEvery = Math.ceil(versions.length / 12);
  const columns = versions.map((each) => {
    const parts = [
      make("span", "dense", [], { height: height(each.dense_bytes) }),
      make("span", "delta", [], { height: height(each.delta_bytes) }),
      make("span", "dim", each.number % labelEvery ? "" : `v${each.number}`),
    ];
    return make("div", "column", parts, {}, `v${each.number}: ${bytes(each.delta_bytes)} of ${bytes(each.dense_bytes)}`);
  });
  fill("bytes", [...rules, ...columns]);
}

function drawCurves(status, timeline) {
  const all = [...timeline.reward, ...timeline.evaluation];
  document.getElementById("learning").hidden = !all.length;
  if (!all.length) return;
  const range = (axis) => [Math.min, Math.max].map((end) => end(...all.map((point) => point[axis])));
  const [[first, last], [least, most]] = [range(0), range(1)];
  const across = (step) => (step - first) / (last - first || 1);
  const up = (value) => (most > least ? (value - least) / (most - least) : 0.5);
  const short = (value) => `${Number(value.toPrecision(3))}`;
  const svg = (tag, attributes) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return element;
  };
  const line = (points, kind) => svg("polyline", { class: kind, points: points.map(([step, value]) => `${across(step)},${1 - up(value)}`).join(" ") });
  const dot = (kind) => ([step, value]) =>
    make("span", `dot ${kind}`, [], { left: percent(across(step)), bottom: percent(up(value)) }, `step ${step}: ${short(value)}`);
  const rule = (value) => make("div", "rule", make("span", "dim", short(value)), { bottom: percent(up(value)) });
  const plot = svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" });
  plot.append(line(timeline.reward, "rewards"), line(timeline.evaluation, "evaluation"));
  fill("curves", [
    ...[...new Set([least, (least + most) / 2, most])].map(rule),
    plot,
    ...timeline.reward.slice(-1).map(dot("rewards")),
    ...timeline.evaluation.map(dot("evaluation")),
    make("div", "steps", [first, last].map((step) => make("span", "dim", `step ${step}`))),
  ]);
  const latest = ["reward", "evaluation"].filter((key) => status[key]);
  fill("curves-note", latest.map((key) => `${key} ${short(status[key].value)} at step ${status[key].step}`).join(", "));
}

function drawBatches(batches) {
  const shown = batches.slice(0, MOST_BATCHES).flatMap((batch) => {
    const parts = ["done", "dropped", "leased", "waiting"].map((state) => [state, batch[state]]);
    const jobs = sum(parts.map(([, size]) => size));
    const note = make("span", "dim", ` from v${batch.min_version} on`);
    return [make("p", "", [`Batch ${batch.number}: ${batch.done} of ${jobs} done`, note]), make("div", "stack", stack(parts))];
  });
  const rest = batches.length - MOST_BATCHES;
  fill("batches", [...shown, make("p", "dim", rest > 0 ? `and ${rest} more` : batches.length ? "" : "None is open.")]);
}

const describeReceived = (sources) =>
  Object.entries(sources).filter(([, size]) => size).map(([source, size]) => `${bytes(size)} ${source}`).join(", ") || "–";

const COLUMNS = [
  ["Follower", "name", (each) => each.name],
  ["Invitation", "name", (each) => each.invitation ?? "–"],
  ["Region", "name", (each) => each.region || "–"],
  ["Source", "name", (each) => (each.source === "relay" ? each.relay : each.source)],
  ["Received", "", (each) => describeReceived(each.received_bytes)],
  ["State", "", (each) => each.state],
  ["Active", "number", (each) => known(each.active, String)],
  ["Staged", "number", (each) => known(each.staged, String)],
  ["Tokens/s", "number", (each) => known(each.tokens_per_second, count)],
  ["Mbit/s", "number", (each) => known(each.bytes_per_second, (rate) => (8e-6 * rate).toFixed(1))],
  ["Sync", "number", (each) => known(each.sync_seconds, duration)],
  ["Leases", "number", (each) => count(each.leases)],
  ["Refused", "number", (each) => count(sum(Object.values(each.refused)))],
  ["Fault", "", (each) => each.fault?.why ?? ""],
  ["Why it is behind", "", (each) => each.behind?.why ?? ""],
];

function drawFleet(followers) {
  const tooMany = followers.length > MOST_ROWS;
  const shown = tooMany ? [...followers].sort((a, b) => !a.fault - !b.fault || !a.behind - !b.behind).slice(0, MOST_ROWS) : followers;
  const behind = followers.filter((each) => each.behind).length;
  fill("fleet-head", make("tr", "", COLUMNS.map(([title, classes]) => make("th", classes, title))));
  fill("fleet", shown.map((each) => make("tr", "", COLUMNS.map(([, classes, text]) => make("td", classes, text(each))))));
  fill("fleet-note", `${followers.length} connected, ${behind} behind${tooMany ? `; ${MOST_ROWS} are listed` : ""}`);
}

async function ask(path) {
  const token = new URLSearchParams(location.search).get("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function draw(status, timeline) {
  fill("about", `hub ${status.release}, up for ${duration(status.uptime_seconds)}`);
  fill("link", `live · now: ${PHASES[status.phase]}`);
  drawBottleneck(status);
  drawTiles(status);
  drawTimeline(status, timeline);
  drawCurves(status, timeline);
  drawBytes(timeline.versions);
  drawBatches(status.batches);
  drawFleet(status.followers);
}

async function refresh() {
  const answers = await Promise.all([ask("status.json"), ask("page/timeline.json")]).catch((error) => {
    fill("link", make("span", "trouble-text", `no answer from the hub (${error.message.trim()}); trying again`));
  });
  setTimeout(refresh, REFRESH_MS);
  document.body.classList.toggle("stale", !answers);
  if (answers) draw(...answers);
}

refresh();
