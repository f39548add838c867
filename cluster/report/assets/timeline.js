// Draws the timeline of a history, and links it to the list of anomalies. A point is [start, end, lane, label].
"use strict";

const RED = "#c1121f";

function formatHoverText([start, end, , label], timeline) {
  const duration = end !== null && timeline.unit === "Seconds" ? `, ${((end - start) * 1000).toPrecision(3)} ms` : "";
  return escapeHtml(label + duration);
}

function buildPointTrace(name, list, offset, marker, timeline) {
  return {
    name, type: "scatter", mode: "markers", marker, hoverinfo: "text",
    x: list.map((point) => point[0]),
    y: list.map((point) => point[2] + offset),
    hovertext: list.map((point) => formatHoverText(point, timeline)),
  };
}

// One path for all anomalies, because a browser is slow to draw 100,000 markers.
function buildAnomalyShapes(faulty) {
  const path = faulty.map(([time, lane]) => `M${time},${lane - 0.42}V${lane + 0.42}`).join("");
  return path ? [{ type: "path", path, line: { color: RED, width: 1.2 } }] : [];
}

function buildTimelineFigure(timeline) {
  const { lanes, faulty, explained } = timeline;
  const data = [
    buildPointTrace("read", timeline.reads, -0.14, { color: COLOURS[0], size: 4, opacity: 0.55 }, timeline),
    buildPointTrace("write", timeline.writes, 0.14, { color: COLOURS[4], size: 6, symbol: "diamond" }, timeline),
    {
      ...buildPointTrace("anomaly", explained.map(({ culprit }) => culprit), 0, { color: RED, size: 9, symbol: "x", line: { color: "#fff", width: 0.6 } }, timeline),
      hovertext: explained.map(({ kind, culprit }) => `${kind}: ${formatHoverText(culprit, timeline)}`),
    },
  ];
  const truncateLabel = (name) => escapeHtml(name.length > 20 ? `${name.slice(0, 19)}…` : name);
  return {
    data,
    layout: buildLayout({
      height: 110 + lanes.length * (lanes.length > 8 ? 20 : 36),
      showlegend: true,
      shapes: buildAnomalyShapes(faulty),
      xaxis: buildAxis(timeline.unit, { type: "linear" }),
      yaxis: buildAxis("", {
        tickvals: lanes.map((_, index) => index), ticktext: lanes.map(truncateLabel), tickfont: { size: 12 },
        range: [lanes.length - 0.4, -0.6], fixedrange: true,
      }),
    }),
  };
}

// Zooms to an anomaly, and draws it and its witness operations as bars from start to end.
function focusAnomaly(plot, { culprit, witness }, baseShapes) {
  const calls = [culprit, ...witness];
  const times = calls.flatMap(([start, end]) => [start, end ?? start]);
  const [first, last] = [Math.min(...times), Math.max(...times)];
  const margin = (last - first) * 0.3 || 0.5;
  return Plotly.relayout(plot, {
    "xaxis.range": [first - margin, last + margin],
    shapes: baseShapes.concat(calls.map(([start, end, lane], index) => ({
      type: "rect", x0: start, x1: end ?? last + margin, y0: lane - 0.42, y1: lane + 0.42, layer: "below",
      fillcolor: index ? "#fbe8bd" : "#f9d5d7", line: { color: index ? COLOURS[4] : RED, width: 1 },
    }))),
    annotations: calls.map(([start, , lane, label], index) => ({
      x: start, y: lane, text: escapeHtml(label), ax: 0, ay: lane ? -24 : 24, arrowwidth: 1, arrowhead: 0,
      bgcolor: "#fff", font: { size: 11, color: index ? TEXT_COLOUR : RED },
    })),
  });
}

async function drawTimeline(figure) {
  const timeline = readFigureData(figure);
  const plot = await drawFigure(figure, buildTimelineFigure(timeline));
  const baseShapes = buildAnomalyShapes(timeline.faulty);
  const items = [...document.querySelectorAll(".anomalies li")];
  const selectAnomaly = (selectedIndex) => {
    items.forEach((item, index) => item.classList.toggle("chosen", index === selectedIndex));
    focusAnomaly(plot, timeline.explained[selectedIndex], baseShapes);
  };
  items.forEach((item, index) => item.querySelector("button").addEventListener("click", () => {
    selectAnomaly(index);
    figure.scrollIntoView({ block: "nearest" });
  }));
  plot.on("plotly_click", ({ points: [point] }) => {
    if (point.data.name !== "anomaly") return;
    selectAnomaly(point.pointIndex);
    items[point.pointIndex].scrollIntoView({ block: "nearest" });
  });
  plot.on("plotly_doubleclick", () => Plotly.relayout(plot, { shapes: [...baseShapes], annotations: [] }));
}

document.querySelectorAll("figure.timeline").forEach(drawTimeline);
