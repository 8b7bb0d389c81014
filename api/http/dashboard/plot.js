// The server's plot of tokens a second. A band is an outage, and a mark is an incident or a change of size.
const SHORTEST_SPAN = 30, LONGEST_SPAN = 300, LABEL_LANES = 2, LABEL_CHARACTER_PIXELS = 7;
const LONGEST_READING_GAP = 3;  // The server takes a reading each second, so a longer gap means that it was paused.
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS($("#plot").namespaceURI, tag), attributes, children);

// The stretches of the curve. Nothing is drawn across a time for which the rate is not known.
function stretches(readings, from) {
  const found = [[]];
  readings.slice(1).forEach(([time, tokens], index) => {
    const [before, earlierTokens] = readings[index], rate = (tokens - earlierTokens) / (time - before);
    const isLong = time - before > LONGEST_READING_GAP;
    if (time < from) return;
    if (isLong && rate) return found.push([]);
    if (isLong) found.at(-1).push({time: Math.max(from, before + 1), rate});
    found.at(-1).push({time, rate});
  });
  return found.filter(points => points.length);
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 5, 10].find(step => step * unit >= value);
}

function showPlot(status, bands, marks) {
  const curves = stretches(status.token_history, status.time - LONGEST_SPAN), points = curves.flat();
  const {width, height} = $("#plot").getBoundingClientRect();
  const left = 48, right = width - 8, top = 30, bottom = height - 20;
  const span = Math.max(SHORTEST_SPAN, status.time - (points[0] ?? status).time);
  const highest = Math.max(4, ...points.map(point => point.rate)), step = roundUp(highest / 5);
  const ceiling = step * Math.ceil(highest / step);
  const x = time => right - (right - left) * (status.time - time) / span;
  const y = rate => bottom - (bottom - top) * rate / ceiling;
  const parts = [];
  for (let rate = 0; rate <= ceiling; rate += step) {
    parts.push(svg("line", {class: "grid", x1: left, x2: right, y1: y(rate), y2: y(rate)}),
      svg("text", {x: left - 8, y: y(rate) + 4, "text-anchor": "end"}, rate.toLocaleString()));
  }
  for (let ago = 0; ago <= span; ago += roundUp(span * 100 / Math.max(100, width))) {
    const place = {x: x(status.time - ago), y: height - 3, "text-anchor": ago ? "middle" : "end"};
    parts.push(svg("text", place, ago ? `${ago} s ago` : "now"));
  }
  for (const curve of curves) {
    const line = curve.map(point => `${x(point.time)},${y(point.rate)}`).join(" ");
    const outline = `${x(curve[0].time)},${bottom} ${line} ${x(curve.at(-1).time)},${bottom}`;
    parts.push(svg("polygon", {class: "area", points: outline}),
      svg("polyline", {class: "curve", points: line}));
  }
  for (const band of bands.filter(band => x(band.to) >= left)) {
    const from = Math.max(left, x(band.from)), width = Math.max(2, Math.min(right, x(band.to)) - from);
    parts.push(svg("rect", {class: "band", x: from, width, y: top, height: bottom - top}));
  }
  // Labels are placed from the newest back, so it is the oldest that find no room.
  const laneStarts = Array(LABEL_LANES).fill(Infinity), views = [];
  for (const {entry, tone, label, time} of marks.filter(mark => x(mark.time) >= left).sort((a, b) => b.time - a.time)) {
    const at = x(time), half = LABEL_CHARACTER_PIXELS * label.length / 2;
    const view = svg("g", {class: `mark ${tone}`, "data-entry": entry}, svg("title", {}, label),
      svg("rect", {x: at - 4, width: 8, y: top, height: bottom - top}),
      svg("line", {x1: at, x2: at, y1: top - 4, y2: bottom}));
    const middle = Math.max(half, Math.min(at, right - half)), lane = laneStarts.findIndex(start => middle + half <= start);
    if (lane >= 0) {
      laneStarts[lane] = middle - half;
      view.append(svg("text", {x: middle, y: top - 8 - 12 * lane, "text-anchor": "middle"}, label));
    }
    views.unshift(view);
  }
  $("#plot").replaceChildren(...parts, ...views);
}

$("#plot").addEventListener("pointerup", event => {
  const node = document.getElementById(event.target.closest(".mark")?.dataset.entry);
  if (node) Object.assign(node, {open: true}).scrollIntoView({block: "nearest", behavior: "smooth"});
});
