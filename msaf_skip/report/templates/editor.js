// The editor of the open song's sections. It has its own lane, so the scored lanes never change.

// A beat further away than this is across a pause or a passage in free time.
const MAX_SNAP_SECONDS = 1.5;
const NUDGE_SECONDS = 0.1;
// A pointer that moves less than this between press and release has clicked, not dragged.
const DRAG_THRESHOLD_PIXELS = { mouse: 5, pen: 10, touch: 10 };

const roundToMilliseconds = (seconds) => Number(seconds.toFixed(3));
const findSectionIndex = (sections, time) => sections.findLastIndex(({ start }) => start <= time);

const editor = {
  lane: null,
  isOpen: false,
  selection: null, // a section; selecting it also selects the boundary at its start
  dragTime: null, // the pointer's time while the selected boundary is dragged
  renameGroup: Symbol("rename"), // the undo group of the keystrokes since the label field got the focus

  attach() {
    this.lane = query(".editable", article);
    this.selection = createSection(0, "");
    this.dragTime = null;
    this.setOpen(this.isOpen);
  },

  setOpen(isOpen) {
    this.isOpen = isOpen;
    if (!this.lane) return;
    query("#editor").hidden = !isOpen;
    query("[data-action=edit]").setAttribute("aria-expanded", isOpen);
    this.render();
    player.lane = this.lane.parentNode.hidden ? query(".featured") : this.lane;
  },

  toggleOpen() {
    this.setOpen(!this.isOpen);
    if (!this.isOpen || !this.lane) return;
    this.focusSelection();
    const overflow = this.lane.getBoundingClientRect().bottom - document.documentElement.clientHeight;
    if (overflow > 0) scrollBy(0, overflow + 16);
  },

  // State

  getDraft: () => editor.copyLane(query(".featured")),

  getCorrection() {
    return corrections.get(article.dataset.key) ?? this.getDraft();
  },

  // The copy is cropped to the audio, since a reference or a saved prediction may be longer.
  copyLane(lane) {
    const maxStart = timeline.duration - MIN_SECTION_SECONDS;
    const sections = queryAll("[data-start]", lane)
      .map((element) => createSection(getStart(element), element.dataset.label))
      .filter(({ start }, index) => !index || start <= maxStart)
      // Starts are rounded to milliseconds, and two equal ones would share an id.
      .filter(({ start }, index, candidates) => start !== candidates[index + 1]?.start);
    return { sections, duration: timeline.duration, draft: lane.parentNode.dataset.name };
  },

  // If the selected section was removed, the section that now covers its start is selected.
  getSelectedIndex(sections = this.getCorrection().sections) {
    const index = sections.findIndex(({ id }) => id === this.selection.id);
    return index >= 0 ? index : findSectionIndex(sections, this.selection.start);
  },

  getSelectedTime() {
    return this.getCorrection().sections[this.getSelectedIndex()].start;
  },

  // Selection

  selectIndex(index) {
    this.selection = this.getCorrection().sections[index];
    this.render();
  },

  // Select the section that overlaps most with `element`, a section of any lane or of the table.
  selectOverlapping(element) {
    if (!this.lane) return;
    const { sections, duration } = this.getCorrection();
    const overlaps = sections.map(({ start }, index) => {
      const end = sections[index + 1]?.start ?? duration;
      return Math.min(end, getEnd(element)) - Math.max(start, getStart(element));
    });
    this.selectIndex(findMinIndex(overlaps.map((overlap) => -overlap)));
  },

  // Select the boundary nearest to `time` or, if none is within `tolerance`, the section there.
  selectBoundary(time, tolerance = Infinity) {
    if (!this.lane) return;
    const { sections } = this.getCorrection();
    const distances = sections.slice(1).map(({ start }) => Math.abs(start - time));
    const nearest = findMinIndex(distances);
    this.selectIndex(distances[nearest] <= tolerance ? nearest + 1 : findSectionIndex(sections, time));
  },

  focusSelection() {
    query(".selected button", this.lane).focus({ preventScroll: true });
  },

  // Edits

  commit(correction, group) {
    corrections.commit(article.dataset.key, correction, group);
    this.render();
  },

  // `transform` takes the stored sections and the selected index, and returns the new sections.
  editSections(transform, group) {
    const correction = this.getCorrection();
    const sections = transform(correction.sections, this.getSelectedIndex(correction.sections));
    if (isEqual(sections, correction.sections)) this.render();
    else this.commit({ ...correction, sections }, group);
  },

  acceptDraft() {
    this.commit(this.getCorrection());
  },

  discardCorrection() {
    requestConfirmation("Discard your corrections of this song?", "Discard", () => this.commit(null));
  },

  restartFromLane() {
    const lane = queryAll(".lane:not(.editable)")[query("#draft").selectedIndex];
    const restart = () => this.commit(this.copyLane(lane));
    if (!corrections.get(article.dataset.key)) return restart();
    const question = `Replace your corrections of this song with the sections of ${lane.ariaLabel}?`;
    requestConfirmation(question, "Replace", restart);
  },

  revertStep(stackName) {
    const isReverted = corrections.revertStep(article.dataset.key, stackName, this.getDraft());
    this.render();
    if (!isReverted) this.showStatus(`Cannot ${stackName} that edit: another tab changed the same section.`);
  },

  // Every keystroke is stored, so a reload loses nothing.
  renameSection(text) {
    const rename = (sections, index) => sections.with(index, { ...sections[index], label: text.trim() });
    this.editSections(rename, this.renameGroup);
  },

  cancelRename() {
    corrections.cancelGroup(article.dataset.key, this.renameGroup, this.getDraft());
    this.render();
  },

  addBoundary(requestedTime) {
    const { sections, duration } = this.getCorrection();
    const time = this.snapToBeat(requestedTime, 0, duration);
    const boundaries = [...sections.map(({ start }) => start), duration];
    if (boundaries.some((boundary) => Math.abs(boundary - time) < MIN_SECTION_SECONDS)) {
      return this.showStatus("There is a boundary here already. Click the time axis where the new one goes.");
    }
    const index = findSectionIndex(sections, time);
    // Random, since a section that was moved away from `time` may still have that default id.
    this.selection = createSection(time, sections[index].label, Math.random().toString(36).slice(2));
    this.editSections(() => sections.toSpliced(index + 1, 0, this.selection));
  },

  removeBoundary() {
    this.editSections((sections, index) => (index ? sections.toSpliced(index, 1) : sections));
  },

  // Move the selected boundary by one beat, or by NUDGE_SECONDS. `direction` is 1 or -1.
  nudgeBoundary(direction) {
    const start = this.getSelectedTime();
    const beatsAhead = this.getBeatGrid().filter((beat) => (beat - start) * direction > 0);
    const beat = direction > 0 ? beatsAhead[0] : beatsAhead.at(-1);
    const time = Math.abs(beat - start) <= MAX_SNAP_SECONDS ? beat : start + direction * NUDGE_SECONDS;
    this.editSections((sections, index) => {
      const [low, high] = this.getBoundaryRange(sections, index);
      if (!(low <= time && time <= high)) return sections;
      return sections.with(index, { ...sections[index], start: roundToMilliseconds(time) });
    });
    // The player steps on from the moved boundary, so that "next" does not play it again.
    if (player.lastBoundary === start) player.lastBoundary = this.getSelectedTime();
  },

  // Return the times between which a boundary may move. The song's start has an empty range.
  getBoundaryRange(sections, index) {
    const low = (sections[index - 1]?.start ?? Infinity) + MIN_SECTION_SECONDS;
    return [low, (sections[index + 1]?.start ?? timeline.duration) - MIN_SECTION_SECONDS];
  },

  getBeatGrid: () => (query("#snap")?.checked ? timeline.beats : []),

  snapToBeat(time, low, high) {
    const clamped = clamp(time, low, high);
    const getDistance = (beat) => Math.abs(beat - clamped);
    const beats = this.getBeatGrid().filter(
      (beat) => low <= beat && beat <= high && getDistance(beat) <= MAX_SNAP_SECONDS,
    );
    return beats[findMinIndex(beats.map(getDistance))] ?? roundToMilliseconds(clamped);
  },

  // Dragging

  moveBoundary(sections, index, time) {
    const [low, high] = this.getBoundaryRange(sections, index);
    if (low > high) return sections;
    return sections.with(index, { ...sections[index], start: this.snapToBeat(time, low, high) });
  },

  startDrag(downEvent) {
    downEvent.preventDefault();
    // By distance, not by the event's target, since the handles of close boundaries overlap.
    this.selectBoundary(timeline.getPointerTime(downEvent));
    this.focusSelection();
    const offset = this.getSelectedTime() - timeline.getPointerTime(downEvent);
    const threshold = DRAG_THRESHOLD_PIXELS[downEvent.pointerType] ?? DRAG_THRESHOLD_PIXELS.mouse;
    const controller = new AbortController();
    const addListener = (type, listener) => this.lane.addEventListener(type, listener, { signal: controller.signal });
    const endDrag = () => {
      controller.abort();
      this.dragTime = null;
      this.render();
    };
    this.lane.setPointerCapture(downEvent.pointerId);
    addListener("pointermove", (moveEvent) => {
      if (this.dragTime === null && Math.abs(moveEvent.clientX - downEvent.clientX) < threshold) return;
      this.dragTime = timeline.getPointerTime(moveEvent) + offset;
      this.render();
    });
    addListener("pointercancel", endDrag);
    addListener("pointerup", () => {
      const { dragTime } = this;
      endDrag();
      player.lane = this.lane;
      if (dragTime === null) player.playBoundary(this.getSelectedTime());
      else this.editSections((sections, index) => this.moveBoundary(sections, index, dragTime));
    });
  },

  // Rendering

  showStatus(message) {
    query("#editor-status").textContent = message;
  },

  getColour(label) {
    const match = queryAll(".lane:not(.editable) [data-start]").find(({ dataset }) => dataset.label === label);
    const options = queryAll("#labels option").filter(({ value }) => label.toLowerCase().includes(value));
    // The longest match, since "pre-chorus" contains "chorus".
    const [option] = options.sort((a, b) => b.value.length - a.value.length);
    return (match ?? option)?.style.getPropertyValue("--colour") ?? "";
  },

  render() {
    if (!this.lane) return;
    const { key } = article.dataset;
    const isCorrected = Boolean(corrections.get(key));
    let { sections, duration } = this.getCorrection();
    const index = this.getSelectedIndex(sections);
    if (this.dragTime !== null) sections = this.moveBoundary(sections, index, this.dragTime);
    const { label, start } = (this.selection = sections[index]);
    const hadFocus = this.lane.contains(document.activeElement);
    this.lane.parentNode.hidden = !this.isOpen && !isCorrected;
    this.lane.classList.toggle("open", this.isOpen);
    this.renderSections(sections, duration, index);
    if (hadFocus) this.focusSelection();

    const setEnabled = (action, isEnabled) => (query(`#editor [data-action=${action}]`).disabled = !isEnabled);
    for (const action of ["earlier", "later", "remove"]) setEnabled(action, index > 0);
    for (const action of ["undo", "redo"]) setEnabled(action, corrections.getHistory(key)[action].length);
    setEnabled("accept", !isCorrected);
    setEnabled("discard", isCorrected);
    setEnabled("save", query("#songs .corrected"));
    // Assigning an equivalent value would delete the space that was just typed.
    if (query("#label").value.trim() !== label) query("#label").value = label;
    this.showStatus(`Selected: “${formatLabel(label, index)}”, from ${timeline.formatPosition(start)}.`);
  },

  // Elements are reused, since a click or a touch is lost if its target is removed.
  renderSections(sections, duration, selectedIndex) {
    const template = query("#editable-section").content.firstElementChild;
    while (this.lane.children.length > sections.length) this.lane.lastElementChild.remove();
    while (this.lane.children.length < sections.length) this.lane.append(template.cloneNode(true));
    sections.forEach(({ start, label }, index) => {
      const container = this.lane.children[index];
      const button = container.firstChild;
      const end = sections[index + 1]?.start ?? duration;
      const title = `${formatLabel(label, index)}, ${formatTime(start)} to ${formatTime(end)}`;
      container.style.left = timeline.formatPercent(start);
      container.style.width = timeline.formatPercent(end - start);
      container.classList.toggle("selected", index === selectedIndex);
      Object.assign(button, { title, ariaLabel: title, tabIndex: index === selectedIndex ? 0 : -1 });
      Object.assign(button.dataset, { start, end });
      button.style.setProperty("--colour", this.getColour(label));
      button.firstChild.textContent = label || index + 1;
    });
  },
};
