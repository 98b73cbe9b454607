// The two charts. Bokeh is given only numbers, since it reads some text as markup or as formulas.
"use strict";

const BAND_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442"];
const DWARFED = 8; // A pool this many times the live peak would flatten it.

function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Ties go to the even digit, as in the figures that Python wrote on the same page.
const FOUR_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 4, roundingMode: "halfEven", useGrouping: false });

function formatBytes(count) {
  const power = [4, 3, 2, 1].find((each) => Math.abs(count) >= 1024 ** each);
  return power ? `${FOUR_DIGITS.format(count / 1024 ** power)} ${" KMGT"[power]}iB` : `${Math.round(count)} B`;
}

function runningSum(steps) {
  let sum = 0;
  return steps.map((step) => (sum += step));
}

const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

// Each value holds from its edge to the next.
const stepX = (edges) => edges.flatMap((edge) => [edge, edge]).slice(1, -1);
const stepY = (values) => values.flatMap((value) => [value, value]);

class BytesFormatter extends Bokeh.BasicTickFormatter {
  doFormat(ticks) {
    return ticks.map(formatBytes);
  }
}

function newFigure(start, end, axisLabel, height) {
  const zoom = new Bokeh.BoxZoomTool({ dimensions: "width" });
  const wheel = new Bokeh.WheelZoomTool({ dimensions: "width", modifiers: { ctrl: true } });
  const figure = Bokeh.Plotting.figure({
    height,
    sizing_mode: "stretch_width",
    x_range: new Bokeh.Range1d({ start, end, bounds: [start, end] }),
    y_range: new Bokeh.Range1d({ start: 0, end: 1 }),
    x_axis_label: axisLabel,
    tools: [zoom, wheel, new Bokeh.PanTool({ dimensions: "width" })],
    background_fill_color: null,
    border_fill_color: null,
    outline_line_color: null,
    min_border_left: 76,
  });
  figure.toolbar.setv({ logo: null, autohide: true, active_drag: zoom, active_scroll: wheel });
  figure.on_event("doubletap", () => figure.x_range.setv({ start, end }));
  const ticker = new Bokeh.AdaptiveTicker({ base: 2, mantissas: [1], min_interval: 1, desired_num_ticks: 4 });
  figure.yaxis.ticker = figure.ygrid.ticker = ticker;
  figure.yaxis.formatter = new BytesFormatter();
  figure.xaxis.formatter = new Bokeh.NumeralTickFormatter({ format: "0,0.[000000]" });
  figure.xgrid.visible = false;
  figure.axis.minor_tick_line_color = null;
  figure.axis.axis_label_text_font_style = "normal";
  followTheme(() => {
    figure.axis.major_label_text_color = figure.axis.axis_label_text_color = colour("faint");
    figure.axis.axis_line_color = figure.axis.major_tick_line_color = figure.grid.grid_line_color = colour("rule");
  });
  return figure;
}

function followTheme(paint) {
  paint();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
}

function drawRun(holder, run) {
  const columns = run.curves[0].values.length;
  const seconds = run.seconds || 1;
  const xs = stepX(Array.from({ length: columns + 1 }, (_, column) => (column * seconds) / columns));
  const figure = newFigure(0, seconds, "seconds", 230);
  figure.y_range.end = 1.05 * highest(run.curves.map((curve) => highest(curve.values))) || 1;
  for (const standing of ["healthy", "unusual", "failed"]) {
    const ys = run.curves.filter((curve) => curve.standing === standing).map((curve) => stepY(curve.values));
    const source = new Bokeh.ColumnDataSource({ data: { xs: ys.map(() => xs), ys } });
    const style = standing === "healthy" ? { line_width: 1, line_alpha: 0.6 } : { line_width: 2 };
    const lines = figure.multi_line({ xs: { field: "xs" }, ys: { field: "ys" }, source, ...style });
    followTheme(() => (lines.glyph.line_color = colour(standing)));
  }
  Bokeh.Plotting.show(figure, holder);
}

// Live bytes stacked by group. `report` is called with what the mouse is on, or else with the highest point in view.
class MemoryChart {
  constructor(holder, memory, report) {
    [this.edges, this.live, this.reserved] = [memory.edges, memory.live, memory.reserved].map(runningSum);
    Object.assign(this, { holder, memory, report, bands: [] });
    const isDwarfed = highest(this.reserved) > DWARFED * highest(this.live) && highest(this.live) > 0;
    this.fitsReserved = memory.knowsReserved && !isDwarfed;

    const [first, last] = [this.edges[0], this.edges.at(-1)];
    const figure = (this.figure = newFigure(first, last, "event", 300));
    const source = (this.source = new Bokeh.ColumnDataSource());
    this.redraw();
    const area = (y1, y2) => figure.varea({ x: { field: "x" }, y1: { field: y1 }, y2: { field: y2 }, source }).glyph;
    const [slabs, others] = [area("live", "reserved"), area(`top${BAND_COLOURS.length}`, "live")];
    this.layers = BAND_COLOURS.map((_, band) => area(`top${band}`, `top${band + 1}`));
    this.setGrouping(Object.keys(memory.bands)[0]);
    followTheme(() => ([slabs.fill_color, others.fill_color] = [colour("slab"), colour("other")]));
    for (const [number, event, severity] of memory.pins) {
      const [x, ink] = [Math.max(event, first) + 0.5, colour(severity)];
      figure.add_layout(new Bokeh.Span({ location: x, dimension: "height", line_color: ink, line_dash: "dashed" }));
      const place = { x, y: 232, y_units: "screen", text_align: x > (first + last) / 2 ? "right" : "left" };
      const style = { text_color: colour("paper"), text_font_size: "12px", background_fill_color: ink, padding: 3 };
      figure.add_layout(new Bokeh.Label({ text: String(number), ...place, ...style }));
    }
    figure.x_range.change.connect(() => this.redraw());
    figure.on_event("mousemove", ({ x }) => this.describe(this.shown.findLast((each) => each.edge <= x)?.point));
    figure.on_event("mouseleave", () => this.describe());
    this.ready = Bokeh.Plotting.show(figure, holder);
  }

  setGrouping(grouping) {
    this.bands = this.memory.bands[grouping].map((band) => ({ ...band, values: runningSum(band.steps) }));
    this.layers.forEach((layer, band) => (layer.fill_color = BAND_COLOURS[this.bands[band]?.colour] ?? null));
    this.redraw();
  }

  // Points that share a pixel are drawn as the highest of them, so that no spike is lost.
  redraw() {
    const { start, end } = this.figure.x_range;
    const pixel = (end - start) / Math.max(this.holder.clientWidth - 120, 100);
    const shown = (this.shown = []);
    let stop = end;
    this.live.forEach((live, point) => {
      if (this.edges[point + 1] <= start || this.edges[point] >= end) return;
      const before = shown.at(-1);
      if (!before || this.edges[point] - before.edge >= pixel) {
        shown.push({ edge: this.edges[point], point, reserved: this.reserved[point] });
      } else {
        before.reserved = Math.max(before.reserved, this.reserved[point]);
        if (live > this.live[before.point]) before.point = point;
        // A long step keeps its own height beyond the pixel that it shares.
        if (this.edges[point + 1] - before.edge > 2 * pixel) {
          shown.push({ edge: before.edge + pixel, point, reserved: this.reserved[point] });
        }
      }
      stop = this.edges[point + 1];
    });
    const live = shown.map(({ point }) => this.live[point]);
    const reserved = this.memory.knowsReserved ? shown.map((each) => each.reserved) : live;
    const data = { x: stepX([...shown.map(({ edge }) => edge), stop]), live: stepY(live), reserved: stepY(reserved) };
    let tops = live.map(() => 0);
    for (let band = 0; band <= BAND_COLOURS.length; band++) {
      data[`top${band}`] = stepY(tops);
      const values = this.bands[band]?.values;
      tops = tops.map((top, place) => top + (values?.[shown[place].point] ?? 0));
    }
    this.source.data = data;
    this.figure.y_range.end = 1.12 * Math.max(highest(live), this.fitsReserved ? highest(reserved) : 0, 16);
    this.describe();
  }

  describe(pointed) {
    if (!this.shown.length) return;
    const top = this.shown.reduce((a, b) => (this.live[b.point] > this.live[a.point] ? b : a)).point;
    const point = pointed ?? top;
    const parts = this.bands.map((band) => ({ name: band.name, bytes: band.values[point], fill: BAND_COLOURS[band.colour] }));
    const others = parts.reduce((left, part) => left - part.bytes, this.live[point]);
    if (others) parts.push({ name: "other", bytes: others, fill: "var(--other)" });
    const reserved = this.memory.knowsReserved ? this.reserved[point] : null;
    this.report({ isHighest: pointed === undefined, event: this.edges[point], live: this.live[point], reserved, parts });
  }
}
