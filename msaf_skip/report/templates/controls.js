// Event handlers for the keyboard, the pointer and the forms, and the page's start-up.

const isEditing = () => editor.isOpen && editor.lane;
// While a boundary is dragged, nothing else may change the sections.
const guardEdit = (action) => () => isEditing() && editor.dragTime === null && action();
const getZoomCentre = () => (isEditing() && editor.getSelectedTime()) || player.getTime();

// Keyed by the `data-action` attribute of their buttons.
const ACTIONS = {
  toggle: () => player.togglePlayback(),
  "next-boundary": () => player.playNextBoundary(),
  "previous-boundary": () => player.playPreviousBoundary(),
  previous: () => songs.openAdjacent(-1),
  next: () => songs.openAdjacent(1),
  search: () => focusAndSelect(query("#search")),
  table: () => focusAndScroll(query("#table1")),
  others: () => timeline.setExpanded(!timeline.isExpanded),
  "zoom-in": () => timeline.zoomBy(2, getZoomCentre()),
  "zoom-out": () => timeline.zoomBy(1 / 2, getZoomCentre()),
  edit: () => editor.toggleOpen(),
  save: saveCorrections,
  add: guardEdit(() => editor.addBoundary(player.getTime())),
  remove: guardEdit(() => editor.removeBoundary()),
  earlier: guardEdit(() => editor.nudgeBoundary(-1)),
  later: guardEdit(() => editor.nudgeBoundary(1)),
  rename: guardEdit(() => focusAndSelect(query("#label"))),
  undo: guardEdit(() => editor.revertStep("undo")),
  redo: guardEdit(() => editor.revertStep("redo")),
  accept: guardEdit(() => editor.acceptDraft()),
  discard: guardEdit(() => editor.discardCorrection()),
  restart: guardEdit(() => editor.restartFromLane()),
};

const SHORTCUTS = {
  k: "toggle",
  b: "next-boundary",
  B: "previous-boundary",
  p: "previous",
  n: "next",
  "/": "search",
  t: "table",
  o: "others",
  "+": "zoom-in",
  "-": "zoom-out",
  e: "edit",
  a: "add",
  Delete: "remove",
  Backspace: "remove",
  ",": "earlier",
  ".": "later",
  r: "rename",
  z: "undo",
  Z: "redo",
};

// Controls that take letters themselves, as text or as a menu's type-ahead.
const TEXT_CONTROLS = "#search, #label, select:not([data-setting])";

// Handle the arrow keys, Home and End in a group of controls. Return whether the focus moved.
function moveFocus({ key, target }) {
  const group = target.closest(".lane, #songs, .sections tbody");
  if (!group) return false;
  const listMembers = (container) => queryAll("button, a:not([hidden])", container);
  const isLane = group.matches(".lane");
  const members = listMembers(group);
  const index = members.indexOf(target);
  const [backKey, forwardKey] = isLane ? ["ArrowLeft", "ArrowRight"] : ["ArrowUp", "ArrowDown"];
  let next = { [backKey]: members[index - 1], [forwardKey]: members[index + 1], Home: members[0], End: members.at(-1) }[key];
  if (isLane && (key === "ArrowUp" || key === "ArrowDown")) {
    const lanes = queryAll(".row:not([hidden]) .lane");
    const lane = lanes[lanes.indexOf(group) + (key === "ArrowUp" ? -1 : 1)];
    const midpoint = (getStart(target) + getEnd(target)) / 2;
    next = lane && listMembers(lane).findLast((section) => getStart(section) <= midpoint);
  }
  if (!next) return false;
  setTabStop(next, listMembers(next.closest(".lane") ?? group));
  next.focus();
  if (next.matches("[data-start]")) editor.selectOverlapping(next);
  return true;
}

// Escape leaves a text control, as does Enter a text field. Letters are then shortcuts again.
function handleTextControlKey(event) {
  const { key, target } = event;
  if (event.isComposing || !(key === "Escape" || (key === "Enter" && target.matches("input")))) return;
  event.preventDefault();
  if (target.id === "label") {
    if (key === "Escape") editor.cancelRename();
    return editor.focusSelection();
  }
  if (key === "Enter") songs.listMatches()[0]?.click();
  (target.closest("#table1") ?? article).focus({ preventScroll: true });
}

function followLink(link, event) {
  event.preventDefault();
  const isSongInView = link.closest("#songs") && article.getBoundingClientRect().top > -50;
  if (!isSongInView) focusAndScroll(article);
  songs.navigate(link.hash, link.closest("#table1") && link.closest("[id]").id);
}

function renderCorrections() {
  corrections.renderStatus();
  editor.render();
}

document.addEventListener("keydown", (event) => {
  if (query("#confirmation").open) return;
  if (event.target.matches(TEXT_CONTROLS)) return handleTextControlKey(event);
  const hasCommandKey = event.ctrlKey || event.metaKey;
  if (event.altKey || (hasCommandKey && event.key.toLowerCase() !== "z")) return;
  const action = ACTIONS[SHORTCUTS[event.key]];
  action?.();
  if (action || moveFocus(event)) event.preventDefault();
});

document.addEventListener("click", (event) => {
  const findTarget = (selector) => event.target.closest(selector);
  const section = findTarget("[data-start]");
  if (section) {
    editor.selectOverlapping(section);
    player.lane = findTarget(".lane") ?? query(".featured");
    player.playInterval(getStart(section), getEnd(section));
  } else if (findTarget(".plot, .axis")) {
    player.playInterval(timeline.getPointerTime(event));
  } else if (findTarget("[data-action]")) {
    ACTIONS[findTarget("[data-action]").dataset.action]();
  } else if (findTarget("[data-column]")) {
    toggleSortOrder(findTarget("[data-column]"));
    saveViewState();
  } else if (findTarget("a[href^='#']") && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    followLink(findTarget("a"), event);
  }
});

article.addEventListener("pointerdown", (event) => {
  if (event.target.matches(".handle") && event.button === 0) editor.startDrag(event);
});
article.addEventListener("dblclick", (event) => {
  if (event.target.closest(".editable.open button")) editor.addBoundary(timeline.getPointerTime(event));
});
article.addEventListener("focusin", ({ target }) => {
  if (target.id === "label") editor.renameGroup = Symbol("rename");
});

document.addEventListener("input", ({ target }) => {
  if (target.id === "position") player.seek(Number(target.value));
  if (target.dataset.setting) player.applySetting(target.dataset.setting, target.value);
  if (target.id === "label") editor.renameSection(target.value);
  if (target.id === "search") songs.applySearch();
  if (target.id === "order") songs.applyOrder();
  if (target.closest("#compare")) renderComparison();
  if (listViewControls().includes(target)) saveViewState();
});

addEventListener("popstate", () => songs.openFromUrl());
addEventListener("resize", () => timeline.renderTicks());
// Another tab changed a correction. A page in the back/forward cache gets no storage events.
addEventListener("storage", renderCorrections);
addEventListener("pageshow", ({ persisted }) => persisted && renderCorrections());
addEventListener("beforeunload", (event) => {
  if (corrections.hasUnsavedFallback) event.preventDefault();
});

restoreViewState();
corrections.renderStatus();
songs.openFromUrl();
