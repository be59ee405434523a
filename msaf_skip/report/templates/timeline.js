// The open song's time axis: its scale and ticks, the playhead, and the visibility of its lanes.

const MAX_ZOOM = 32;
const TICK_STEPS_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300];
const MIN_TICK_PIXELS = 60;

const timeline = {
  element: null,
  duration: 0,
  beats: [],
  downbeats: [],
  zoom: 1,
  isExpanded: "expanded" in document.body.dataset, // whether the other algorithms' lanes are visible

  attach() {
    this.element = query(".timeline", article);
    if (!this.element) return;
    for (const name of ["duration", "beats", "downbeats"]) this[name] = JSON.parse(this.element.dataset[name]);
    this.zoom = 1;
    this.setExpanded(this.isExpanded);
    this.renderTicks();
  },

  formatPercent(seconds) {
    return `${(100 * seconds) / this.duration}%`;
  },

  // Such as "1:04.5, bar 33".
  formatPosition(time) {
    const bar = this.downbeats.findLastIndex((downbeat) => downbeat <= time) + 1;
    return bar ? `${formatTime(time)}, bar ${bar}` : formatTime(time);
  },

  getPointerTime({ clientX }) {
    const { left, width } = query(".axis").getBoundingClientRect();
    return ((clientX - left) / width) * this.duration;
  },

  renderTicks() {
    if (!this.element) return;
    const axis = query(".axis");
    const minStep = (MIN_TICK_PIXELS * this.duration) / axis.offsetWidth;
    const step = TICK_STEPS_SECONDS.find((candidate) => candidate >= minStep) ?? TICK_STEPS_SECONDS.at(-1);
    const ticks = new DocumentFragment();
    for (let time = 0; time < this.duration - minStep * 0.6; time += step) {
      const tick = createElement("span", { textContent: formatTime(time).slice(0, -2) });
      tick.style.left = this.formatPercent(time);
      ticks.append(tick);
    }
    axis.replaceChildren(ticks);
  },

  renderPlayhead(time) {
    query(".playhead").style.left = this.formatPercent(time);
    for (const section of queryAll("[data-start]", article)) {
      section.classList.toggle("playing", getStart(section) <= time && time < getEnd(section));
    }
  },

  getViewportWidth() {
    return this.element.parentNode.clientWidth - query(".axis").offsetLeft;
  },

  // The position of `time` in the visible part of the axis: 0 at its left edge, 1 at its right.
  getViewportFraction(time) {
    const pixels = (time / this.duration) * query(".axis").offsetWidth;
    return (pixels - this.element.parentNode.scrollLeft) / this.getViewportWidth();
  },

  isVisible(time) {
    return Math.abs(this.getViewportFraction(time) - 0.5) <= 0.5;
  },

  scrollToTime(time) {
    this.element.parentNode.scrollLeft += (this.getViewportFraction(time) - 0.5) * this.getViewportWidth();
  },

  zoomBy(factor, centreTime) {
    if (!this.element) return;
    this.zoom = clamp(this.zoom * factor, 1, MAX_ZOOM);
    this.element.style.setProperty("--zoom", this.zoom);
    this.renderTicks();
    this.scrollToTime(centreTime);
  },

  setExpanded(isExpanded) {
    this.isExpanded = isExpanded;
    for (const element of queryAll(".other", article)) element.hidden = !isExpanded;
    query("[data-action=others]")?.setAttribute("aria-expanded", isExpanded);
  },

  // Highlight the lane that Table 1 scored for `algorithm` at `level`.
  highlightLane(algorithm, level) {
    for (const row of queryAll("[data-algorithm]", article)) {
      const isMatch = row.dataset.algorithm === algorithm && row.dataset.levels.split(" ").includes(level);
      row.classList.toggle("highlighted", isMatch);
    }
    if (query(".highlighted.other")) this.setExpanded(true);
    if (!history.state?.returnTo) query(".highlighted")?.scrollIntoView({ block: "nearest" });
  },
};
