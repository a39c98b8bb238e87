// A Plotly chart that follows the page's colours and width. The library loads at first need.

import { fill, h } from "./dom.js";

const CONFIG = { displayModeBar: false, showTips: false };
const darkMode = matchMedia("(prefers-color-scheme: dark)");
let locateLibrary = async () => "vendor/plotly.js";
let library;

/** `locate` resolves to the script's URL. */
export function takeLibraryFrom(locate) {
  locateLibrary = locate;
}

/** Plotly reads tags and entities in every label, so each name must pass through this. */
export function plainLabel(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** `figure(colour)` gives `{ data, layout }`, where `colour` resolves a CSS variable. */
export function chart(label, figure, onPick) {
  const element = h("narrowcast-chart", { role: "img", "aria-label": label });
  return Object.assign(element, { figure, onPick });
}

class Chart extends HTMLElement {
  #plot;
  #resizes = new ResizeObserver(() => this.redraw());

  connectedCallback() {
    this.#resizes.observe(this);
    darkMode.addEventListener("change", this.redraw);
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
    darkMode.removeEventListener("change", this.redraw);
    if (this.#plot) window.Plotly.purge(this.#plot);
    this.#plot = null;
  }

  redraw = async () => {
    try {
      await (library ??= loadLibrary());
    } catch {
      library = null;
      fill(this, h("p.empty", "The chart library did not load. Reload the page to try again."));
      return;
    }
    if (!this.isConnected || this.clientWidth === 0) return;
    const isNew = !this.#plot;
    if (isNew) fill(this, (this.#plot = h("div")));
    const { data, layout } = this.figure(this.#colour);
    window.Plotly.react(this.#plot, data, this.#themed(layout), CONFIG);
    if (isNew) this.#plot.on("plotly_click", ({ points }) => this.onPick?.(points[0].customdata));
  };

  #colour = (name) => {
    this.style.color = `var(--${name})`;
    return getComputedStyle(this).color;
  };

  #themed(layout) {
    const colour = this.#colour;
    const axis = (own) => ({
      gridcolor: colour("line"),
      zeroline: false,
      automargin: true,
      fixedrange: true, // so that a finger scrolls the page
      ...own,
      title: { text: plainLabel(own.title), standoff: 10, font: { size: 12 } },
    });
    return {
      width: this.clientWidth,
      height: this.clientHeight,
      margin: { t: 8, r: 8, b: 8, l: 8 },
      paper_bgcolor: colour("surface"),
      plot_bgcolor: colour("surface"),
      font: { family: getComputedStyle(this).fontFamily, size: 12, color: colour("muted") },
      hovermode: "closest",
      hoverlabel: {
        align: "left",
        bgcolor: colour("surface"),
        bordercolor: colour("line-strong"),
        font: { color: colour("text") },
      },
      legend: { orientation: "h", x: 0, y: 1.08, yanchor: "bottom", itemdoubleclick: false },
      ...layout,
      xaxis: axis(layout.xaxis),
      yaxis: axis(layout.yaxis),
    };
  }
}

customElements.define("narrowcast-chart", Chart);

async function loadLibrary() {
  const src = await locateLibrary();
  await new Promise((onload, onerror) =>
    document.head.append(h("script", { src, onload, onerror })),
  );
}
