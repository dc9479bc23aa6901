// Draws the charts of page.html. A name is always set as text, or escaped for Plotly.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("runs").textContent);
const alone = runs.length === 1;
const longest = Math.max(...runs.map((run) => run.length));
const UNITS = [["days", 86400], ["hours", 3600], ["minutes", 60], ["seconds", 1]];
const [unit, unitSeconds] = UNITS.find(([, size]) => longest >= 3 * size) ?? UNITS.at(-1);
const DASHES = ["9px,4px", "2px,3px", "8px,3px,2px,3px", "5px,6px"];
const CHANGES = { "mix changed": ["run-3", "7px,3px"], extended: ["run-2", "12px,3px,2px,3px"] };
const TITLES = { lr: "Learning rate", grad_norm: "Gradient norm", mfu: "Model FLOPs utilisation" };

const ink = (name, of = document.body) => getComputedStyle(of).getPropertyValue(`--${name}`).trim();
const colourOf = (run) => ink(`run-${runs.indexOf(run) % 8}`);
const escaped = (text) => text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
const curveOf = (run, group, name) => run.curves[group].find((curve) => curve.name === name);
const place = (item, byTime) => (byTime ? item.at / unitSeconds : item.step);
const places = (points, byTime) => (byTime ? points.at.map((at) => at / unitSeconds) : points.step);
const named = (run, what) => (alone ? what : run.name);

function add(parent, tag, fields = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), fields));
}

async function loadPlotly() {
  const bytes = Uint8Array.from(atob(byId("plotly").textContent), (sign) => sign.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  add(document.head, "script", { textContent: await new Response(stream).text() });
}

// A centred window that narrows at both ends, so that the curve neither lags nor moves its ends.
function smoothed(values) {
  const widest = Math.round(values.length / 50);
  return values.map((_, index) => {
    const reach = Math.min(widest, index, Math.max(values.length - 1 - index, widest / 2) | 0);
    const near = values.slice(index - reach, index + reach + 1).sort((a, b) => a - b);
    const middle = near.slice(near.length >> 2, near.length - (near.length >> 2));
    return middle.reduce((sum, value) => sum + value) / middle.length;
  });
}

function line(points, byTime, label, style, more = {}) {
  return {
    x: places(points, byTime),
    y: points.value,
    label,
    customdata: points.step,
    meta: [escaped(label)],
    mode: points.step.length === 1 ? "markers" : "lines",
    line: { width: 2, ...style },
    marker: { color: style.color, size: points.step.length === 1 ? 11 : 6 },
    hovertemplate: "%{meta[0]}<br>step %{customdata:,}: <b>%{y:,.5~g}</b><extra></extra>",
    ...more,
  };
}

// No line crosses a long stretch in which the run did not train.
function broken(run, points) {
  const pauses = run.phases.filter(([name, start, end]) => name !== "Training" && end - start > longest / 100);
  const parts = { step: [], at: [], value: [] };
  points.at.forEach((at, index) => {
    if (pauses.some(([, start]) => points.at[index - 1] <= start && start < at)) {
      parts.step.push(points.step[index]);
      parts.at.push(at);
      parts.value.push(null);
    }
    for (const [name, column] of Object.entries(parts)) column.push(points[name][index]);
  });
  return parts;
}

// The records themselves, faintly, and their trend over them.
function training(run, name, byTime, label) {
  const curve = curveOf(run, "train", name);
  if (!curve) return [];
  const color = colourOf(run);
  const shown = (points) => (byTime && points.step.length > 9 ? broken(run, points) : points);
  if (name === "lr" || curve.records.step.length < 25) {
    return [line(shown(curve.records), byTime, label, { color })];
  }
  const trend = { ...curve.means, value: smoothed(curve.means.value) };
  return [
    line(shown(curve.records), byTime, label, { color, width: 1 }, { opacity: 0.4, keyed: false }),
    line(shown(trend), byTime, label, { color }, { hovertemplate: undefined, hoverinfo: "skip" }),
  ];
}

function heldOut(run, name, byTime, label, more = {}) {
  const points = curveOf(run, "valid", name)?.records;
  if (!points) return [];
  const mode = points.step.length > 60 ? "lines" : "lines+markers";
  return [line(points, byTime, label, { color: alone ? ink("run-1") : colourOf(run) }, { mode, ...more })];
}

// Runs on the same data share their baselines. Otherwise each shows its best, in its own colour.
function baselines(byTime, bestOnly) {
  const seen = new Set();
  const end = (run) => (byTime ? run.length / unitSeconds : lastStep(run));
  const right = Math.max(...runs.map(end));
  const level = (curve) => curve.records.value.at(-1);
  const levels = runs.map((run) => run.curves.baselines.map((curve) => level(curve).toPrecision(4)).join());
  const shared = new Set(levels.filter(Boolean)).size === 1;
  return runs.flatMap((run) => {
    const ranked = run.curves.baselines.toSorted((a, b) => level(a) - level(b));
    return ranked.slice(0, bestOnly || !shared ? 1 : undefined).flatMap((curve, rank) => {
      const label = `baseline ${curve.name}: ${level(curve).toPrecision(Math.abs(level(curve)) < 1 ? 4 : 5)}`;
      if (seen.has(label)) return [];
      seen.add(label);
      const [x, y] = [places(curve.records, byTime), curve.records.value];
      const color = shared ? ink("soft") : colourOf(run);
      const style = { color, width: 1.5, dash: DASHES[rank % DASHES.length] };
      return line(curve.records, byTime, label, style, {
        x: [0, ...x, right],
        y: [y[0], ...y, y.at(-1)],
        mode: "lines",
        hovertemplate: "%{meta[0]}<extra></extra>",
      });
    });
  });
}

function lastStep(run) {
  const curves = [...run.curves.train, ...run.curves.valid];
  return Math.max(0, ...curves.map((curve) => curve.records.step.at(-1)));
}

// Upright lines, at faults and at the changes that the user made.
function rules(byTime) {
  const rule = (mark, name, color, dash) => ({
    type: "line",
    name,
    layer: "below",
    x0: place(mark, byTime),
    x1: place(mark, byTime),
    yref: "paper",
    y0: 0,
    y1: 1,
    opacity: name === "fault" ? 0.6 : 1,
    line: { color, width: 1, dash },
  });
  return runs.flatMap((run) => {
    const few = (marks) => (marks.length > 40 ? [] : marks);
    const color = (own) => (alone ? ink(own) : colourOf(run));
    return [
      ...few(run.marks.filter((mark) => mark.is_fault)).map((mark) => rule(mark, "fault", color("bad"), "2px,2px")),
      ...few(run.changes).map((change) => rule(change, change.what, color(CHANGES[change.what][0]), CHANGES[change.what][1])),
    ];
  });
}

function axis(title, more = {}) {
  const touch = matchMedia("(pointer: coarse)").matches; // A finger scrolls the page.
  return {
    title: { text: title, standoff: 6, font: { size: 12 } },
    gridcolor: ink("rule"),
    zeroline: false,
    ticklabelstandoff: 4,
    automargin: true,
    exponentformat: "SI",
    fixedrange: touch,
    ...more,
  };
}

function chart(parent, title, traces, layout, height) {
  if (!traces.length) return null;
  const figure = add(byId(parent), "figure", { className: "card" });
  add(figure, "figcaption", { textContent: title });
  const keyed = new Map(traces.filter((t) => t.label && t.keyed !== false).map((t) => [t.label, t]));
  for (const { name, line } of parent === "losses" ? layout.shapes : []) {
    if (alone) keyed.set(name, { line });
    else if (name !== "fault") keyed.set(name, { line: { ...line, color: ink("soft") } });
  }
  const key = add(figure, "div", { className: "key" });
  for (const [label, trace] of parent === "figures" && alone ? [] : keyed) {
    const entry = add(key, "span", { innerHTML: '<svg><path d="M0 5H22"/></svg>' });
    const { color: stroke, dash: strokeDasharray = "" } = trace.line;
    Object.assign(entry.firstChild.style, { stroke, strokeDasharray, strokeWidth: trace.type ? 10 : 2 });
    const differences = runs.find((run) => run.name === label)?.differences;
    entry.append(differences ? `${label} (${differences})` : label);
  }
  const area = add(figure, "div", { className: "chart" });
  if (height) area.style.height = `${height}px`;
  const frame = {
    margin: { l: 10, r: 10, t: 6, b: 10 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: ink("soft") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hoverlabel: { bgcolor: ink("card"), font: { color: ink("ink") } },
  };
  const config = { responsive: true, displayModeBar: false, showTips: false };
  // Drawn once every card is in the grid, and so has its width.
  return () => Plotly.newPlot(area, traces, { ...frame, ...layout }, config);
}

// The first evaluations lie so high that they would flatten the contest with the baselines.
function closeUp([curve, ...marks]) {
  if (!alone || !curve || curve.x.length < 6 || byId("log-scale").checked) return {};
  const late = curve.y.filter((_, index) => index && curve.x[index] > curve.x.at(-1) / 10);
  const values = [...late, Math.min(...curve.y), ...marks.flatMap((mark) => mark.y)];
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return high > low ? { range: [low - (high - low) / 10, high + (high - low) / 5] } : {};
}

// Each source's loss has a chart of its own, since their levels differ.
function sourceCharts(byTime, layout, scale) {
  const names = new Set(runs.flatMap((run) => run.curves.sources.map((source) => source.name)));
  const losses = [...names].map((name) => {
    const traces = runs.flatMap((run) => {
      const { loss, baseline } = curveOf(run, "sources", name) ?? {};
      if (!loss) return [];
      const mode = loss.step.length > 30 ? "lines" : "lines+markers";
      const own = line(loss, byTime, named(run, "held-out"), { color: alone ? ink("run-1") : colourOf(run) }, { mode });
      if (!baseline) return [own];
      const style = { color: ink("soft"), width: 1.5, dash: DASHES[0] };
      const level = { x: [0, own.x.at(-1)], y: [baseline[1], baseline[1]], mode: "lines", hovertemplate: "%{meta[0]}<extra></extra>" };
      return [own, line(loss, byTime, `baseline ${baseline[0]}: ${baseline[1].toPrecision(5)}`, style, level)];
    });
    return chart("sources", `Held-out loss on ${name}`, traces, layout({ ...scale, ...closeUp(traces) }));
  });
  const shares = (alone ? runs[0].curves.sources : []).flatMap(({ name, weight }, index) =>
    weight ? [line(weight, byTime, name, { color: ink(`run-${index}`), shape: "vh" })] : [],
  );
  return [...losses, chart("sources", "Share of rows", shares, layout({ tickformat: ".3~p", rangemode: "tozero" }))];
}

function learningCharts() {
  const byTime = byId("by-time").checked;
  const layout = (y = {}) => ({
    xaxis: axis(byTime ? unit : "step", { rangemode: "nonnegative" }),
    yaxis: axis("", y),
    shapes: rules(byTime),
  });
  const scale = { type: byId("log-scale").checked ? "log" : "linear" };
  const each = (draw) => runs.flatMap(draw);
  const losses = each((run) => training(run, "loss", byTime, named(run, "training")));
  const evaluated = () => each((run) => heldOut(run, "loss", byTime, named(run, "held-out")));
  const others = new Set(each((run) => run.curves.valid.map((curve) => curve.name)));
  others.delete("loss");
  const beside = alone ? [...evaluated(), ...baselines(byTime, true)] : [];
  const against = baselines(byTime, false);
  const contest = [...evaluated(), ...against];
  return [
    chart("losses", alone ? "Loss" : "Training loss", [...losses, ...beside], layout(scale)),
    chart("losses", `Held-out loss${against.length ? " and baselines" : ""}`, contest, layout({ ...scale, ...closeUp(contest) })),
    ...[...others].map((name) => {
      const traces = each((run) => heldOut(run, name, byTime, named(run, name)));
      return chart("figures", `Held-out ${name}`, traces, layout());
    }),
    ...Object.entries(TITLES).map(([name, title]) => {
      const traces = each((run) => training(run, name, byTime, named(run, title)));
      const y = { lr: { exponentformat: "e" }, grad_norm: scale, mfu: { tickformat: ".0%" } }[name];
      return chart("figures", title, traces, layout(y));
    }),
    ...sourceCharts(byTime, layout, scale),
  ];
}

// A lane for each run: what it was doing, with its faults and resumes above.
function lanes() {
  const sample = add(document.body, "i");
  const traces = runs.flatMap((run, lane) => {
    const bars = [...Map.groupBy(run.phases, ([name]) => name)].map(([name, spans]) => {
      sample.dataset.part = name;
      const color = ink("own", sample);
      return {
        type: "bar",
        orientation: "h",
        label: name,
        base: spans.map(([, start]) => start / unitSeconds),
        x: spans.map(([, start, end]) => (end - start) / unitSeconds),
        y: spans.map(() => -lane - 0.2),
        width: 0.4,
        line: { color },
        marker: { color, line: { width: 0 } },
        customdata: spans.map(([, start, end]) => end - start),
        hovertemplate: `${name}: %{customdata:,.1f} s<extra></extra>`,
      };
    });
    const marks = {
      mode: "markers",
      x: run.marks.map((mark) => place(mark, true)),
      y: run.marks.map((mark) => -lane + (mark.is_fault ? 0.22 : -0.2)),
      text: run.marks.map((mark) => `${escaped(mark.what)} at step ${mark.step.toLocaleString("en")}`),
      hoverinfo: "text",
      cliponaxis: false,
      marker: {
        size: 10,
        symbol: run.marks.map((mark) => (mark.is_fault ? "triangle-down" : "circle")),
        color: run.marks.map((mark) => ink(mark.is_fault ? "bad" : "card")),
        line: { width: run.marks.map((mark) => (mark.is_fault ? 0 : 1)), color: ink("ink") },
      },
    };
    return [...bars, marks];
  });
  sample.remove();
  return traces.map((trace) => ({ ...trace, yaxis: "y3" }));
}

function timelineChart() {
  const rate = runs.every((run) => curveOf(run, "train", "tokens_per_s")) ? "tokens" : "rows";
  const on = (yaxis, name, label) =>
    runs
      .flatMap((run) => training(run, name, true, named(run, label)))
      .map((trace) => ({ ...trace, yaxis, keyed: alone ? false : trace.keyed }));
  const curves = [...on("y", "loss", "loss"), ...on("y2", `${rate}_per_s`, `${rate}/s`)];
  const lanesHeight = 44 * runs.length;
  const height = lanesHeight + (curves.length ? 300 : 45);
  const floor = curves.length ? lanesHeight / (height - 45) : 1;
  const middle = (1 + floor) / 2;
  const layout = {
    barmode: "overlay",
    xaxis: axis(`${unit} at work`, { anchor: "y3", range: [0, longest / unitSeconds] }),
    yaxis: axis("loss", { domain: [middle + 0.02, 1] }),
    yaxis2: axis(`${rate}/s`, { domain: [floor + 0.02, middle - 0.02], rangemode: "tozero" }),
    yaxis3: axis("", {
      domain: [0, floor],
      range: [0.5 - runs.length, 0.5],
      fixedrange: true,
      showgrid: false,
      tickvals: runs.map((_, lane) => -lane - 0.2),
      ticktext: runs.map((run) => (alone ? "" : `<span style="color:${colourOf(run)}">■</span> `)),
    }),
    shapes: rules(true),
  };
  const marked = runs.some((run) => run.marks.length);
  const beside = marked ? ", faults (▼), and stops and resumes (○)" : " and phases";
  const title = curves.length ? `Loss, throughput${beside}` : "Phases";
  return chart("timeline", title, [...curves, ...lanes()], layout, height);
}

async function draw() {
  document.body.dataset.state = "drawing";
  document.querySelectorAll(".chart").forEach((area) => Plotly.purge(area));
  document.querySelectorAll(".grid").forEach((grid) => grid.replaceChildren());
  const learning = learningCharts().filter(Boolean);
  byId("learning").hidden = !learning.length;
  await Promise.all([...learning, timelineChart()].map((plot) => plot()));
  document.body.dataset.state = "drawn";
}

await loadPlotly();
for (const source of [byId("by-time"), byId("log-scale"), matchMedia("(prefers-color-scheme: dark)")]) {
  source.addEventListener("change", draw);
}
await draw();
