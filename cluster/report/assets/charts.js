// Draws each figure.chart from the JSON inside it, and saves figures as SVG.
"use strict";

// Okabe and Ito's colours, which are colour-blind safe, and marker shapes, for greyscale printing.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#3b3b3b", "#7b52ab", "#8c6d31", "#999999"];
const SHAPES = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "hexagon"];
const TEXT_COLOUR = "#1c2330";
const MAX_MARKERS = 60;
const LEGEND_ROW_HEIGHT = 32;

// plotly reads every label as HTML.
const escapeHtml = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const readFigureData = (figure) => JSON.parse(figure.querySelector("script").textContent);
const isNumber = (value) => typeof value === "number";

// A series name keeps its style index across charts, unless another series in the same chart uses it.
const styleIndexByName = new Map();
function assignStyleIndices(series) {
  const usedIndices = new Set();
  const previousIndices = series.map(({ name }) => {
    const styleIndex = styleIndexByName.get(name);
    if (styleIndex === undefined || usedIndices.has(styleIndex)) return undefined;
    usedIndices.add(styleIndex);
    return styleIndex;
  });
  return previousIndices.map((styleIndex, index) => {
    if (styleIndex === undefined) {
      for (styleIndex = 0; usedIndices.has(styleIndex); styleIndex++);
      usedIndices.add(styleIndex);
      styleIndexByName.set(series[index].name, styleIndex);
    }
    return styleIndex;
  });
}

function buildAxis(title, overrides) {
  return {
    title: { text: escapeHtml(title), standoff: 8, font: { size: 13 } },
    automargin: true, zeroline: false, showline: true, linecolor: "#8a93a0", gridcolor: "#eceff2",
    ticks: "outside", ticklen: 4, tickcolor: "#8a93a0", exponentformat: "power", minexponent: 6, ...overrides,
  };
}

function buildLayout(overrides) {
  return {
    font: { family: "Helvetica, Arial, sans-serif", size: 13, color: TEXT_COLOUR },
    margin: { l: 12, r: 16, t: 26, b: 12 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", font: { size: 12 } },
    hoverlabel: { namelength: -1 },
    hovermode: "closest", paper_bgcolor: "#fff", plot_bgcolor: "#fff", ...overrides,
  };
}

// With `isSweepAxis` and few distinct values, ticks are placed at those values.
function buildScale(values, log, isSweepAxis) {
  if (!values.every(isNumber)) return { type: "category", showgrid: false };
  const distinct = [...new Set(values)].filter((value) => !log || value > 0).sort((a, b) => a - b);
  const [min, max] = [distinct[0], distinct.at(-1)];
  if (!log) {
    if (isSweepAxis && distinct.length === 1) return { type: "linear", tickvals: distinct };
    const counts = distinct.every(Number.isInteger) && max - min <= 8 && (isSweepAxis || max > 1);
    return { type: "linear", ...(counts && { dtick: 1 }) };
  }
  const decades = Math.log10(max / min);
  const ticks = isSweepAxis && distinct.length <= 8 ? { tickvals: distinct }
    : decades >= 0.7 && { dtick: decades < 2 ? "D2" : Math.ceil(decades / 8) };
  return { type: "log", tickformat: ",.4~r", ...ticks };
}

function buildTrace(chart, series, styleIndex, isHorizontal, isCategorical) {
  const color = COLOURS[styleIndex % COLOURS.length];
  const x = series.x.map((value) => (isCategorical ? escapeHtml(value) : value));
  const computeErrors = (ends, sign) => ends.map((end, index) => (end === null ? null : sign * (end - series.y[index])));
  const error = series.low.length
    ? { array: computeErrors(series.high, 1), arrayminus: computeErrors(series.low, -1), thickness: 1.2, width: 3, color: chart.kind === "bar" ? TEXT_COLOUR : color }
    : { visible: false };
  const points = isHorizontal ? { x: series.y, y: x, error_x: error, orientation: "h" } : { x, y: series.y, error_y: error };
  const common = { name: escapeHtml(series.name), hoverinfo: series.name ? "x+y+name" : "x+y", ...points };
  if (chart.kind === "bar") {
    return { ...common, type: "bar", marker: { color, opacity: 0.85, pattern: { shape: series.dashed ? "/" : "" } } };
  }
  const hasMarkers = x.length === 1 || (x.length <= MAX_MARKERS && !series.dashed);
  return {
    ...common, type: "scatter", cliponaxis: false,
    mode: chart.kind === "scatter" ? "markers" : hasMarkers ? "lines+markers" : "lines",
    line: { color, width: 1.8, dash: series.dashed ? "dash" : "solid" },
    marker: { color, size: 6, symbol: SHAPES[styleIndex % SHAPES.length] + (series.dashed ? "-open" : "") },
  };
}

function buildChartFigure(chart) {
  const xs = chart.series.flatMap((series) => series.x);
  const ys = chart.series.flatMap((series) => [...series.y, ...series.high]).filter(isNumber);
  const isCategorical = !xs.every(isNumber);
  // Long names read better beside their bars than under them.
  const isHorizontal = chart.kind === "bar" && isCategorical && xs.some((name) => String(name).length > 10);
  const xaxis = buildAxis(chart.x, buildScale(xs, chart.log_x, true));
  const yaxis = buildAxis(chart.y, { ...buildScale(ys, chart.log_y, false), ...(chart.percent && { tickformat: ".2~%" }) });
  if (!chart.log_y && ys.every((y) => y >= 0)) yaxis.rangemode = "tozero";
  if (!chart.log_y && ys.every((y) => y === 0)) yaxis.range = [0, 1];
  const rows = new Set(xs).size * Math.max(32, 12 * chart.series.length);
  return {
    data: assignStyleIndices(chart.series).map((styleIndex, index) => buildTrace(chart, chart.series[index], styleIndex, isHorizontal, isCategorical)),
    layout: buildLayout({
      height: isHorizontal ? 80 + rows : 310,
      showlegend: chart.series.some(({ name }) => name),
      xaxis: isHorizontal ? yaxis : xaxis,
      yaxis: isHorizontal ? { ...xaxis, autorange: "reversed" } : yaxis,
      bargap: 0.3,
      shapes: chart.marks.map(({ x, label }) => ({
        type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: TEXT_COLOUR, width: 1, dash: "dot" },
        label: { text: escapeHtml(label), textposition: "middle", textangle: -90, yanchor: "top", font: { size: 12 } },
      })),
    }),
  };
}

// Exports the current view, including zoom and hidden series.
async function svgOf(figure, width = figure.matches(".timeline") ? 960 : 640) {
  const plot = figure.querySelector(".plot");
  return Plotly.toImage(plot, { format: "svg", width, height: plot.clientHeight + 40, imageDataOnly: true });
}

async function downloadSvg(figure) {
  const link = document.createElement("a");
  link.download = `${figure.querySelector("h3").textContent.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-")}.svg`;
  link.href = URL.createObjectURL(new Blob([await svgOf(figure)], { type: "image/svg+xml" }));
  link.click();
}

async function drawFigure(figure, { data, layout: { height, ...layout } }) {
  const plot = figure.querySelector(".plot");
  plot.style.height = `${height}px`;
  figure.querySelector(".export").addEventListener("click", () => downloadSvg(figure));
  // On a touch screen a drag has to scroll the page.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  await Plotly.newPlot(plot, data, layout, { responsive: true, displayModeBar: false, showTips: false });
  // A legend of several rows makes the figure taller, and not the plot smaller.
  const extra = Math.round(plot.querySelector(".legend")?.getBoundingClientRect().height ?? 0) - LEGEND_ROW_HEIGHT;
  if (extra > 0) {
    plot.style.height = `${height + extra}px`;
    await Plotly.relayout(plot, { autosize: true });
  }
  figure.classList.add("drawn");
  return plot;
}

for (const figure of document.querySelectorAll("figure.chart")) drawFigure(figure, buildChartFigure(readFigureData(figure)));
