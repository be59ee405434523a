// Sorting Table 1, and comparing two of its rows.

const comparisons = JSON.parse(query("#comparisons")?.textContent ?? "[]");

// Three decimals and a sign. A difference that rounds to zero has no sign.
const formatDifference = new Intl.NumberFormat("en", {
  minimumFractionDigits: 3,
  maximumFractionDigits: 3,
  signDisplay: "exceptZero",
}).format;

function toggleSortOrder(heading) {
  const opposites = { ascending: "descending", descending: "ascending" };
  sortTable(heading, opposites[heading.ariaSort] ?? heading.dataset.order);
}

// Rows without a score come last in either order.
function sortTable(heading, order) {
  for (const cell of heading.parentNode.children) cell.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", order);
  const body = heading.closest("table").tBodies[0];
  const sign = order === "ascending" ? 1 : -1;
  const compareRows = (...rows) => {
    const [first, second] = rows.map((row) => row.cells[heading.cellIndex].dataset.value);
    if (!first || !second) return !first - !second;
    return sign * (heading.cellIndex ? first - second : first.localeCompare(second));
  };
  body.append(...[...body.rows].sort(compareRows));
}

function renderComparison() {
  const form = query("#compare");
  const output = query("#comparison");
  const { first, second, score, level } = Object.fromEntries(new FormData(form));
  const pair = comparisons.find(
    (candidate) =>
      candidate.level === level &&
      candidate.score === score &&
      [first, second].includes(candidate.first) &&
      [first, second].includes(candidate.second),
  );
  if (!pair) {
    const message = first === second ? "Choose two different rows." : "One of these rows lacks this score at this level.";
    return output.replaceChildren(createElement("p", { textContent: message }));
  }

  const isSwapped = pair.first !== first;
  const orient = (values) => (isSwapped ? values.toReversed() : values);
  const [mean, low, high] = [pair.mean, ...orient([pair.low, pair.high])].map((difference) =>
    formatDifference(isSwapped ? -difference : difference),
  );
  const [wins, ties, losses] = orient(pair.counts);
  let verdict = pair.better ? `${pair.better} is better.` : "No clear difference.";
  if (!pair.hasEnoughSongs) verdict = `Too few songs for a verdict: at least ${form.dataset.minSongs} are required.`;
  const summary = createElement("p");
  summary.append(
    createElement("b", { textContent: verdict }),
    ` ${first} minus ${second} is ${mean} (95% interval ${low} to ${high}`,
    pair.hasEnoughSongs ? `, corrected p = ${pair.p.toPrecision(2)}).` : ").",
    ` Tracks: ${wins} ahead, ${ties} tied, ${losses} behind.`,
  );
  output.replaceChildren(summary);
  orient(pair.leads).forEach((tracks, sideIndex) => {
    if (!tracks.length) return;
    const leader = sideIndex ? second : first;
    const paragraph = createElement("p", { textContent: `${leader} leads most on: ` });
    for (const [name, difference] of tracks) {
      const link = songs.links.find((candidate) => songs.getName(candidate) === name);
      const href = `${link?.hash}/${new URLSearchParams({ lane: leader, level })}`;
      const textContent = `${name} (${formatDifference(difference)})`;
      paragraph.append(createElement(link ? "a" : "span", { href, textContent }), " ");
    }
    output.append(paragraph);
  });
}
