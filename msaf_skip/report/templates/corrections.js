// Corrections in localStorage, and this tab's undo history.
//
// A correction is {sections, duration, draft}. Each section is {id, start, label}, and `draft` names
// the lane that the correction was copied from. Tabs share localStorage, so the selection and the
// undo history refer to a section by its id, never by its index.

// The prefix, the song key and the fields `times`, `labels` and `draft` are a stored format.
const STORAGE_PREFIX = "msaf_skip corrections 1 ";
const MIN_SECTION_SECONDS = 0.25;

const isEqual = (first, second) => JSON.stringify(first) === JSON.stringify(second);

// The default id is the start time, so that all tabs derive the same ids from one draft.
const createSection = (start, label, id = String(start)) => ({ id, start, label });

// An unnamed section has an empty label, so that its number follows its index.
const formatLabel = (label, index) => label || `section ${index + 1}`;

function serializeCorrection({ sections, duration, draft }) {
  return JSON.stringify({
    times: [...sections.map(({ start }) => start), duration],
    labels: sections.map(({ label }) => label),
    ids: sections.map(({ id }) => id),
    draft,
  });
}

// Earlier releases stored no `ids`.
function parseCorrection(json) {
  const { times, labels, ids, draft } = JSON.parse(json);
  const sections = labels.map((label, index) => createSection(times[index], label, ids?.[index]));
  return { sections, duration: times.at(-1), draft };
}

// Three-way merge: apply the change from `base` to `target` to `current`. A conflict returns null.
function mergeCorrections(base, target, current) {
  let hasConflict = false;
  const mergeValues = (baseValue, targetValue, currentValue) => {
    if (isEqual(baseValue, targetValue)) return currentValue;
    hasConflict ||= !isEqual(currentValue, baseValue) && !isEqual(currentValue, targetValue);
    return targetValue;
  };
  const mergeField = (versions, field) => mergeValues(...versions.map((version) => version[field]));
  const versions = [base, target, current];
  const ids = new Set(versions.flatMap(({ sections }) => sections.map(({ id }) => id)));
  const sections = [...ids]
    .map((id) => {
      const copies = versions.map((version) => version.sections.find((section) => section.id === id));
      if (copies.includes(undefined)) return mergeValues(...copies);
      return createSection(mergeField(copies, "start"), mergeField(copies, "label"), id);
    })
    .filter(Boolean)
    .sort((a, b) => a.start - b.start);
  const draft = mergeField(versions, "draft");

  // Two sections conflict if the merge swaps them, or is the first to bring them too close.
  for (const [index, section] of sections.slice(1).entries()) {
    const previous = sections[index];
    const gaps = [target, current].map((version) => {
      const findStart = ({ id }) => version.sections.find((candidate) => candidate.id === id)?.start;
      return findStart(section) - findStart(previous);
    });
    const gap = section.start - previous.start;
    hasConflict ||= !gaps.includes(gap) && (gap < MIN_SECTION_SECONDS || gaps.some((value) => value < 0));
  }
  return hasConflict ? null : { sections, duration: current.duration, draft };
}

const corrections = {
  memoryFallback: new Map(), // the corrections that localStorage rejected
  hasUnsavedFallback: false,
  histories: new Map(),

  // Return null for a song without a correction.
  get(key) {
    if (this.memoryFallback.has(key)) return this.memoryFallback.get(key);
    try {
      const json = localStorage.getItem(STORAGE_PREFIX + key);
      return json && parseCorrection(json);
    } catch {
      return null;
    }
  },

  // A null `correction` deletes the song's.
  set(key, correction) {
    try {
      if (correction) localStorage.setItem(STORAGE_PREFIX + key, serializeCorrection(correction));
      else localStorage.removeItem(STORAGE_PREFIX + key);
      this.memoryFallback.delete(key);
    } catch {
      this.memoryFallback.set(key, correction);
    }
    this.hasUnsavedFallback = this.memoryFallback.size > 0;
    this.renderStatus();
  },

  getHistory(key) {
    if (!this.histories.has(key)) this.histories.set(key, { undo: [], redo: [] });
    return this.histories.get(key);
  },

  // Store an edit as an undo step. Consecutive edits with the same `group` become one step.
  commit(key, after, group = null) {
    const before = this.get(key);
    if (isEqual(before, after)) return;
    const stacks = this.getHistory(key);
    const lastStep = stacks.undo.at(-1);
    if (group && lastStep?.group === group && isEqual(lastStep.after, before)) lastStep.after = after;
    else stacks.undo.push({ before, after, group });
    stacks.redo = [];
    this.set(key, after);
  },

  // Revert the last step of the stack "undo" or "redo", and keep what other tabs changed since.
  // `draft` stands in for a null correction. A step that conflicts is dropped, and returns false.
  revertStep(key, stackName, draft) {
    const stacks = this.getHistory(key);
    if (!stacks[stackName].length) return true;
    const { before, after } = stacks[stackName].pop();
    const current = this.get(key);
    let reverted = before;
    if (!isEqual(current, after)) {
      const merged = mergeCorrections(after ?? draft, before ?? draft, current ?? draft);
      if (!merged) return false;
      reverted = isEqual(merged, draft) ? null : merged;
    }
    stacks[stackName === "undo" ? "redo" : "undo"].push({ before: current, after: reverted });
    this.set(key, reverted);
    return true;
  },

  // Revert the latest steps of `group`, and leave nothing to redo.
  cancelGroup(key, group, draft) {
    const stacks = this.getHistory(key);
    while (stacks.undo.at(-1)?.group === group) {
      this.revertStep(key, "undo", draft);
      stacks.redo = [];
    }
  },

  listCorrectedLinks() {
    return songs.links.filter((link) => this.get(songs.getKey(link)));
  },

  renderStatus() {
    const corrected = new Set(this.listCorrectedLinks());
    for (const link of songs.links) link.classList.toggle("corrected", corrected.has(link));
    const text = `Save ${corrected.size} corrected song${corrected.size > 1 ? "s" : ""}`;
    Object.assign(query("header [data-action=save]"), { hidden: !corrected.size, textContent: text });
    query("#storage-warning").hidden = !this.memoryFallback.size;
    query("#import-instructions").hidden = true;
  },
};
