// Users' text only ever goes into textContent or onto a canvas.
"use strict";
const $ = (id) => document.getElementById(id);
const settings = JSON.parse($("settings").textContent);
const recordings = [...document.querySelectorAll(".recording")].map((node) => ({
  ...JSON.parse(node.textContent),
  media: node.previousElementSibling,
}));
const COLOURS = { hit: "#1b9e77", miss: "#7048c8", "false alarm": "#e0600a", event: "#4878b8" };
const LEFT = 130, PICTURE = 220, AXIS = 20, LANE = 22, MOST_LISTED = 200;
const audio = $("audio");
let current, tiles, lanes, start, span, stopAt = Infinity;

const clock = (t, digits = 2) =>
  `${Math.floor(t / 60)}:${(t % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0")}`;

function item(parent, texts, onclick) {
  const button = parent.appendChild(document.createElement("button"));
  for (const text of texts) button.appendChild(document.createElement("span")).textContent = text;
  button.onclick = onclick;
  return button;
}

// The events of a recording that pass the filters. A surer mistake is a worse one.
function visible(recording) {
  const threshold = $("threshold").valueAsNumber, only = +$("label").value, events = [];
  const passes = (confidence) => confidence > threshold || (threshold === 0 && confidence === 0);
  for (const [onset, offset, label, confidence, verdict] of recording.detections) {
    if (!passes(confidence) || (only >= 0 && label !== only)) continue;
    const kind = ["event", "false alarm", "hit"][verdict + 1];
    events.push({ recording, onset, offset, label, confidence, kind, rank: confidence });
  }
  for (const [onset, offset, label, need] of recording.references) {
    if (only >= 0 && label !== only) continue;
    const kind = passes(need) ? "hit" : "miss", confidence = Math.max(0, need);
    events.push({ recording, onset, offset, label, confidence, kind, rank: 1 - confidence, reference: true });
  }
  return events;
}

function filter() {
  const isError = (event) => event.kind === "miss" || event.kind === "false alarm";
  const search = $("search").value.toLowerCase();
  for (const recording of recordings) {
    recording.events = visible(recording);
    recording.listed = settings.judged ? recording.events.filter(isError) : recording.events;
    recording.button.lastChild.textContent = recording.listed.length;
    recording.button.style.display = recording.name.toLowerCase().includes(search) ? "" : "none";
  }
  const all = recordings.flatMap((recording) => recording.events);
  const count = (kind, reference) => all.filter((e) => e.kind === kind && !e.reference === !reference).length;
  $("level").value = $("threshold").valueAsNumber.toFixed(2);
  $("totals").textContent = settings.judged
    ? `${count("hit", true)} hits, ${count("miss", true)} misses, ${count("false alarm")} false alarms`
    : `${all.length} events`;
  const listed = recordings.flatMap((recording) => recording.listed);
  listed.sort((a, b) => b.rank - a.rank || b.offset - b.onset - (a.offset - a.onset));
  const part = listed.length > MOST_LISTED ? ` (${MOST_LISTED} of ${listed.length})` : "";
  $("listed").textContent = (settings.judged ? "Errors, worst first" : "Events, surest first") + part;
  $("events").replaceChildren();
  for (const event of listed.slice(0, MOST_LISTED)) {
    const texts = [settings.labels[event.label], event.recording.name];
    texts.push(`${clock(event.onset)} to ${clock(event.offset)}`, event.confidence.toFixed(2));
    const button = item($("events"), settings.judged ? [event.kind, ...texts] : texts, () => {
      open(event.recording);
      move((event.onset + event.offset) / 2, Math.max(span, 1.5 * (event.offset - event.onset)));
      playEvent(event);
      window.scrollTo(0, 0);
    });
    if (settings.judged) button.firstChild.style.color = COLOURS[event.kind];
  }
  if (current) draw();
}

function open(recording) {
  if (recording === current) return;
  current?.button.removeAttribute("aria-current");
  current = recording;
  current.button.setAttribute("aria-current", "true");
  $("name").textContent = current.name;
  const [sound, ...pictures] = current.media.textContent.split(" ");
  tiles = pictures.map((address) => ({ address }));
  URL.revokeObjectURL(audio.src);
  audio.src = sound.startsWith("data:") ? URL.createObjectURL(decoded(sound)) : sound;
  move(0, Math.min(current.seconds, 3000 / current.detail));
}

function decoded(address) {
  const text = atob(address.slice(address.indexOf(",") + 1)), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Blob([bytes], { type: "audio/mpeg" });
}

function move(centre, seconds = span) {
  const widest = Math.min(current.seconds, (100 * settings.tile) / current.detail);
  span = Math.min(widest, Math.max(seconds, 100 / current.detail));
  start = Math.max(0, Math.min(centre - span / 2, current.seconds - span));
  draw();
}

function play(from, until = Infinity) {
  audio.currentTime = Math.max(0, from);
  stopAt = until;
  audio.play().catch(() => {}); // A later click may have overtaken it.
}
const playEvent = (event) => play(event.onset - 0.2, event.offset + 0.3);

function pen(canvas, height) {
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "12px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

function draw() {
  lanes = [...new Set(current.events.map((event) => event.label))].sort((a, b) => a - b);
  const height = PICTURE + AXIS + LANE * lanes.length, g = pen($("view"), height);
  const width = $("view").clientWidth, x = (t) => LEFT + ((t - start) / span) * (width - LEFT);
  const tileSeconds = settings.tile / current.detail;
  tiles.forEach((tile, index) => {
    const left = x(index * tileSeconds);
    if (left > width || x((index + 1) * tileSeconds) < LEFT) return void (tile.image = null);
    tile.image ??= Object.assign(new Image(), { onload: redraw, src: tile.address });
    const columns = tile.image.naturalWidth;
    if (columns) g.drawImage(tile.image, left, 0, x(start + columns / current.detail) - LEFT + 0.5, PICTURE);
  });
  g.fillStyle = "#f0f2f5";
  lanes.forEach((_, lane) => g.fillRect(LEFT, PICTURE + AXIS + lane * LANE, width, LANE - 2));
  for (const event of current.events) {
    if (event.offset < start || event.onset > start + span) continue;
    const top = PICTURE + AXIS + lanes.indexOf(event.label) * LANE, room = settings.judged ? 7 : 0;
    const size = Math.max(1.5, x(event.offset) - x(event.onset) - 0.5);
    g.fillStyle = COLOURS[event.kind];
    g.globalAlpha = event.reference ? 1 : 0.35 + 0.65 * event.confidence;
    g.fillRect(x(event.onset), event.reference ? top : top + room, size, event.reference ? 5 : LANE - 2 - room);
  }
  g.globalAlpha = 1;
  g.fillStyle = "#19b5e6";
  g.fillRect(x(audio.currentTime) - 1, 0, 2, height);
  g.clearRect(0, 0, LEFT, height);
  g.fillStyle = "#1d2430";
  const step = [0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300, 600].find((s) => span / s < 13) ?? 3600;
  for (let tick = Math.ceil(start / step); tick * step < start + span; tick++) {
    g.fillRect(x(tick * step), PICTURE, 1, 5);
    g.fillText(clock(tick * step, step < 1 ? 2 : 0), x(tick * step) + 3, PICTURE + 10);
  }
  g.textAlign = "right";
  for (const share of [0.25, 0.5, 0.75]) {
    g.fillText(`${+((current.top * share ** 2) / 1000).toPrecision(2)} kHz`, LEFT - 6, PICTURE * (1 - share));
  }
  lanes.forEach((label, lane) =>
    g.fillText(settings.labels[label], LEFT - 6, PICTURE + AXIS + (lane + 0.45) * LANE, LEFT - 8));
  $("time").value = `${clock(audio.currentTime)} of ${clock(current.seconds)}`;
  drawOverview();
}

function drawOverview() {
  const g = pen($("overview"), 26), scale = ($("overview").clientWidth - LEFT) / current.seconds;
  g.fillStyle = "#f0f2f5";
  g.fillRect(LEFT, 0, current.seconds * scale, 26);
  for (const event of current.listed) {
    g.fillStyle = COLOURS[event.kind];
    g.fillRect(LEFT + event.onset * scale, 7, Math.max(1, (event.offset - event.onset) * scale), 12);
  }
  g.strokeRect(LEFT + start * scale, 1, Math.max(2, span * scale - 1), 24);
}

let waiting = false;
function redraw() {
  if (waiting) return;
  waiting = true;
  requestAnimationFrame(() => {
    waiting = false;
    if (audio.currentTime >= stopAt) audio.pause();
    const hasLeft = audio.currentTime > start + span && audio.currentTime < start + span + 0.5;
    hasLeft && !audio.paused ? move(start + 1.5 * span) : draw();
    if (!audio.paused) redraw();
  });
}

const share = (pointer) => (pointer.offsetX - LEFT) / (pointer.target.clientWidth - LEFT);
function eventAt(pointer) {
  const time = start + share(pointer) * span, label = lanes[Math.floor((pointer.offsetY - PICTURE - AXIS) / LANE)];
  return current.events.find((e) => e.label === label && e.onset <= time && time <= e.offset);
}
$("view").onclick = (pointer) => {
  if (share(pointer) >= 0) eventAt(pointer) ? playEvent(eventAt(pointer)) : play(start + share(pointer) * span);
};
$("view").onmousemove = (pointer) => {
  const event = eventAt(pointer);
  $("view").title = event ? `${settings.labels[event.label]} ${event.confidence.toFixed(2)}` : "";
};
$("overview").onpointerdown = $("overview").onpointermove = (pointer) => {
  if (pointer.buttons) move(share(pointer) * current.seconds);
};
$("play").onclick = () => (audio.paused ? play(audio.ended ? 0 : audio.currentTime) : audio.pause());
$("in").onclick = () => move(start + span / 2, span / 2);
$("out").onclick = () => move(start + span / 2, span * 2);
audio.onplay = audio.onpause = audio.onemptied = () => {
  $("play").textContent = audio.paused ? "Play" : "Pause";
  redraw();
};
$("threshold").oninput = $("label").onchange = $("search").oninput = filter;
window.onresize = redraw;

settings.labels.forEach((label, index) => $("label").add(new Option(label, index)));
for (const recording of recordings) {
  recording.button = item($("recordings"), [recording.name, ""], () => open(recording));
}
$("threshold").value = settings.threshold;
filter();
open(recordings[0]);
