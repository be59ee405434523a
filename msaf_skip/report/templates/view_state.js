// The search, the menus and the tables' sort order, kept in sessionStorage to survive a reload.

const VIEW_STATE_KEY = `msaf_skip view ${location.pathname}`;

const listViewControls = () => queryAll("#search, #order, #all-scores, #compare select");
const getValueProperty = (control) => (control.type === "checkbox" ? "checked" : "value");

function saveViewState() {
  const state = {
    controls: Object.fromEntries(
      listViewControls().map((control) => [control.id || control.name, control[getValueProperty(control)]]),
    ),
    sortOrders: Object.fromEntries(queryAll("[aria-sort]").map(({ dataset, ariaSort }) => [dataset.column, ariaSort])),
  };
  try {
    sessionStorage.setItem(VIEW_STATE_KEY, JSON.stringify(state));
  } catch {
    // Without storage, a reload resets the view.
  }
}

function loadViewState() {
  try {
    return JSON.parse(sessionStorage.getItem(VIEW_STATE_KEY));
  } catch {
    return null;
  }
}

// The report may have been rewritten since, with other rows and columns.
function restoreViewState() {
  const { controls = {}, sortOrders = {} } = loadViewState() ?? {};
  for (const control of listViewControls()) {
    const value = controls[control.id || control.name];
    if (value === undefined || (control.options && ![...control.options].some((option) => option.value === value))) continue;
    control[getValueProperty(control)] = value;
  }
  for (const heading of queryAll("[data-column]")) {
    if (heading.dataset.column in sortOrders) sortTable(heading, sortOrders[heading.dataset.column]);
  }
  if (query("#search").value) songs.applySearch();
  if (query("#order")?.selectedIndex) songs.applyOrder();
  if (query("#compare")) renderComparison();
}
