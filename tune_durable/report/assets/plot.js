// What all charts share. They are SVG, which needs no graphics card and prints sharply.

import { choose, state, toggled } from "./state.js";
import { clip, number } from "./text.js";

const due = new Map();
const handlersOf = new WeakMap();
let isDrawing = false;
let isDragging = false;

export const colour = (tone) =>
  getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`);

/** Plotly reads tags in its labels, links among them. */
export const plain = (text, most = 60) =>
  clip(String(text), most).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

/** Plotly's dates have no time zone, so they are shifted into the reader's. */
export const localTime = (seconds) =>
  1000 * seconds - 60000 * new Date(1000 * seconds).getTimezoneOffset();

export const axis = (title, more) => ({
  title: title ? { text: plain(title, 32), standoff: 8 } : undefined,
  ticklabelstandoff: 4,
  gridcolor: colour("line"),
  zeroline: false,
  automargin: true,
  exponentformat: "e",
  ...more,
});

export const logTicks = { type: "log", minorloglabels: "complete" };

/** Its zoom lasts until another metric or scale is picked. */
export const metricAxis = () =>
  axis(state.metric ?? "", {
    type: "linear",
    ...(state.log && logTicks),
    uirevision: `${state.log} ${state.metric}`,
  });

export const within = (value, [a, b]) =>
  value != null && value >= Math.min(a, b) && value <= Math.max(a, b);

/** A dot for each trial of a layer. */
export const dots = ({ tone, trials, size }, xOf) => ({
  mode: "markers",
  x: trials.map(xOf),
  y: trials.map((trial) => trial.value),
  customdata: trials.map((trial) => trial.id),
  text: trials.map((trial) => `${plain(trial.id)}: ${number(trial.value)}`),
  hoverinfo: "text",
  marker: { color: colour(tone), size, symbol: tone === "best" ? "star" : "circle" },
  cliponaxis: false,
});

/** A layer's lines are one trace with gaps in it, which draws far faster than a trace for each. */
export function lines({ tone, trials, width }, pointsOf) {
  const trace = {
    mode: "lines",
    x: [],
    y: [],
    customdata: [],
    text: [],
    line: { color: colour(tone), width },
  };
  for (const trial of trials) {
    const [xs, ys] = pointsOf(trial);
    const name = plain(trial.id);
    for (let at = 0; at <= xs.length; at++) {
      trace.x.push(xs[at] ?? null);
      trace.y.push(ys[at] ?? null);
      trace.customdata.push(trial.id);
      trace.text.push(name);
    }
  }
  return trace;
}

/**
 * Queues a chart. `build` returns its `traces` and `layout`; `onBox` if a drag chooses trials and
 * does not zoom; and `empty`, a text to show if there is nothing to draw.
 */
export function plot(element, build) {
  due.set(element, build);
  document.body.setAttribute("aria-busy", "true");
  if (!isDrawing) setTimeout(drawNext);
  isDrawing = true;
}

function isOnScreen(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

// One chart at a time, so that the page answers in between; and none under a drag, which it would end.
async function drawNext() {
  const waiting = [...due.keys()];
  const element = waiting.find(isOnScreen) ?? waiting[0];
  const build = due.get(element);
  if (!element) {
    isDrawing = false;
    document.body.setAttribute("aria-busy", "false");
    return;
  }
  try {
    if (isDragging) return;
    due.delete(element);
    if (element.offsetParent) await draw(element, build());
  } finally {
    setTimeout(drawNext, isDragging ? 50 : 0);
  }
}

async function draw(element, { traces, layout, onBox, empty }) {
  const isEmpty = !traces.some((trace) => trace.y.some((y) => y !== null));
  const blank = {
    xaxis: { visible: false },
    yaxis: { visible: false },
    shapes: [],
    annotations: [{ text: empty, showarrow: false, xref: "paper", yref: "paper" }],
  };
  const shared = {
    height: element.clientHeight,
    width: element.clientWidth,
    margin: { l: 10, r: 14, t: 14, b: 10 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(element).fontFamily, size: 12, color: colour("muted") },
    hoverlabel: {
      bgcolor: colour("card"),
      bordercolor: colour("line"),
      font: { color: colour("ink") },
    },
    hovermode: "closest",
    // On a phone, a drag scrolls the page.
    dragmode: !matchMedia("(pointer: coarse)").matches && (onBox ? "select" : "zoom"),
    selectdirection: "d",
    selections: [],
    selectionrevision: Math.random(),
    showlegend: false,
    uirevision: true,
  };
  const isNew = !handlersOf.has(element);
  handlersOf.set(element, onBox);
  const options = { displayModeBar: false, showTips: false, doubleClick: "autosize" };
  await Plotly.react(
    element,
    isEmpty ? [] : traces,
    { ...shared, ...layout, ...(isEmpty && blank) },
    options,
  );
  if (isNew) listen(element);
}

function listen(element) {
  element.on(
    "plotly_click",
    ({ points: [{ customdata: id }] }) => state.trials.has(id) && choose(toggled(id)),
  );
  element.on("plotly_selected", (event) => event?.range && handlersOf.get(element)(event.range));
  element.addEventListener("pointerdown", () => {
    isDragging = true;
  });
}

for (const name of ["pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(name, () => {
    isDragging = false;
  });
}
