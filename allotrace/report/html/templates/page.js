// Brings the page to life. Text from a trace is only ever set as textContent or as a title.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const memoryCharts = new Map(); // by process; each is made when it is first shown

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function makeSortable(table) {
  const titles = [...table.tHead.rows[0].cells];
  const texts = new Intl.Collator("en", { numeric: true });
  titles.forEach((title, column) =>
    title.querySelector("button")?.addEventListener("click", () => {
      const rows = [...table.tBodies[0].rows];
      const isFigure = "value" in rows[0].cells[column].dataset;
      const descends = title.ariaSort ? title.ariaSort === "ascending" : isFigure;
      const compare = (a, b) => (isFigure ? a.dataset.value - b.dataset.value : texts.compare(a.textContent, b.textContent));
      rows.sort((a, b) => compare(a.cells[column], b.cells[column]) * (descends ? -1 : 1));
      table.tBodies[0].append(...rows);
      for (const other of titles) other.ariaSort = other === title ? (descends ? "descending" : "ascending") : null;
    }),
  );
}

function showMemory(section, memory) {
  const report = ({ isHighest, event, live, reserved, parts }) => {
    const when = `${isHighest ? "The highest in view, " : "The step "}from event ${event.toLocaleString("en")}`;
    const rest = reserved === null ? "" : `, ${formatBytes(reserved)} reserved`;
    section.querySelector(".moment").textContent = `${when}: ${formatBytes(live)} live${rest}`;
    const items = parts.map(({ name, bytes, fill }) => {
      const swatch = element("i", { style: `background: ${fill}` });
      return element("li", { title: name }, swatch, element("b", {}, formatBytes(bytes)), " ", name);
    });
    section.querySelector(".legend").replaceChildren(...items);
  };
  const chart = new MemoryChart(section.querySelector(".chart"), memory, report);
  const buttons = section.querySelectorAll("[data-grouping]");
  buttons.forEach((button, place) => {
    button.ariaPressed = place === 0;
    button.addEventListener("click", () => {
      for (const other of buttons) other.ariaPressed = other === button;
      chart.setGrouping(button.dataset.grouping);
    });
  });
  const scale = section.querySelector("input");
  scale.checked = chart.fitsReserved;
  scale.parentElement.hidden = !memory.knowsReserved;
  scale.addEventListener("change", () => {
    chart.fitsReserved = scale.checked;
    chart.redraw();
  });
  return chart;
}

function showFlame(holder, frames) {
  const nodes = frames.map(([caller, name, bytes, count, isUsers]) => ({ caller, name, bytes, count, isUsers, calls: [] }));
  for (const node of nodes) nodes[node.caller]?.calls.push(node);

  const draw = (node, whole, [next, ...path]) => {
    const share = ((100 * node.bytes) / nodes[0].bytes).toFixed(1);
    const title = `${node.name}\n${formatBytes(node.bytes)} in ${node.count.toLocaleString("en")} blocks, ${share}%`;
    const button = element("button", { title, className: node.isUsers ? "users" : "" }, `${node.name}  ${formatBytes(node.bytes)}`);
    button.addEventListener("click", () => widen(node));
    const below = next ? [draw(next, next.bytes, path)] : node.calls.map((call) => draw(call, node.bytes, []));
    return element("div", { style: `width: ${(100 * node.bytes) / whole}%` }, button, element("span", {}, ...below));
  };
  const widen = (node) => {
    const path = [];
    for (; node.caller >= 0; node = nodes[node.caller]) path.unshift(node);
    holder.replaceChildren(draw(nodes[0], nodes[0].bytes, path));
  };
  widen(nodes[0]);
}

function showProcess(number) {
  for (const section of document.querySelectorAll("[data-process]")) section.hidden = section.dataset.process != number;
  const { memory, flame } = data.processes[number];
  if (memory && !memoryCharts.has(number)) {
    memoryCharts.set(number, showMemory(document.querySelector(".memory:not([hidden])"), memory));
  }
  if (flame.length) showFlame(document.querySelector("section:not([hidden]) > .flame"), flame);
}

function showRun(section, run) {
  for (const curve of run.curves) curve.values = runningSum(curve.steps);
  drawRun(section.querySelector(".chart"), run);
  const top = highest(run.curves.map((curve) => highest(curve.values))) || 1;
  [...section.querySelector("tbody").rows].forEach((row, number) => {
    const { values, standing } = run.curves[number];
    const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
    const steps = values.map((value, column) => (value === values[column - 1] ? "" : `H${column}V${1 - value / top}`));
    path.setAttribute("d", `M0 1${steps.join("")}H${values.length}V1`);
    for (const [name, value] of [["viewBox", `0 0 ${values.length} 1`], ["preserveAspectRatio", "none"], ["class", standing]]) {
      svg.setAttribute(name, value);
    }
    svg.append(path);
    row.querySelector(".curve").append(svg);
    if (number < data.processes.length) {
      const link = element("button", { className: "link" }, row.cells[0].textContent);
      link.addEventListener("click", () => {
        showProcess(number);
        document.querySelector("[data-process]:not([hidden])").scrollIntoView();
      });
      row.cells[0].replaceChildren(link);
    }
  });
}

Bokeh.set_log_level("warn");
document.querySelectorAll(".sortable").forEach(makeSortable);
if (data.run) showRun(document.getElementById("run"), data.run);
showProcess(0);
