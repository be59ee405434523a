// The song list and routing. The URL fragment is #KEY, or #KEY/lane=NAME&level=LEVEL to highlight a lane.

// Lower case without accents, and with spaces in place of punctuation such as "_" and "-".
const normalizeText = (text) =>
  text.normalize("NFKD").replace(/[\p{M}'’]/gu, "").replace(/\p{P}/gu, " ").toLowerCase();

const songs = {
  links: queryAll("#songs a"),
  current: null, // the open song's link, or null if the URL names no song of this report

  listMatches: () => queryAll("#songs a:not([hidden])"),
  getName: (link) => link.firstChild.textContent,
  getKey: (link) => link.hash.slice(1),

  // `returnTo` is the id of the element that the browser's Back button should scroll to.
  navigate(hash, returnTo = null) {
    history.replaceState({ returnTo }, "");
    history.scrollRestoration = returnTo ? "manual" : "auto";
    history.pushState(null, "", hash);
    history.scrollRestoration = "auto";
    this.openFromUrl();
  },

  // Open the next (1) or previous (-1) song. During a search, this cycles through the matches.
  // A search that matches no other song is cleared.
  openAdjacent(direction) {
    if (this.listMatches().every((link) => link === this.current)) {
      query("#search").value = "";
      this.applySearch();
      saveViewState();
    }
    const links = queryAll("#songs a");
    if (direction < 0) links.reverse();
    const candidates = links.slice(links.indexOf(this.current) + 1);
    if (links.some((link) => link.hidden)) candidates.push(...links);
    const next = candidates.find((link) => !link.hidden);
    if (next) this.navigate(next.hash);
  },

  openFromUrl() {
    const [hash] = location.hash.split("/");
    const link = hash ? this.links.find((candidate) => candidate.hash === hash) : this.links[0];
    if (link === this.current) return this.restoreScrollTarget();
    this.setCurrent(link ?? null);
    player.stop();
    if (!link) {
      const message = "This link is to a song that is not in this report. Choose one from the list.";
      return this.renderError("Unknown song", message);
    }
    const { directory } = document.body.dataset;
    const script = createElement("script", { src: `${directory}/${this.getKey(link)}.js` });
    // A truncated script may load without calling showSong.
    script.onload = script.onerror = () => {
      script.remove();
      if (link !== this.current || article.dataset.key === this.getKey(link)) return;
      this.renderError(this.getName(link), `This song is missing. Keep the directory ${directory} beside this page.`);
    };
    document.head.append(script);
  },

  render(key, html) {
    const hadFocus = article.contains(document.activeElement);
    query("#confirmation").close(); // its question was about the previous song
    player.stop();
    article.innerHTML = html;
    article.dataset.key = key;
    timeline.attach();
    player.attach();
    editor.attach();
    if (hadFocus) article.focus({ preventScroll: true });
    this.restoreScrollTarget();
  },

  renderError(title, message) {
    this.render("", "");
    query("aside").hidden = false;
    article.append(
      createElement("h2", { textContent: title }),
      createElement("p", { className: "note", role: "alert", textContent: message }),
    );
  },

  // This runs after rendering, since the song's height moves everything below it.
  restoreScrollTarget() {
    const parameters = new URLSearchParams(location.hash.split("/")[1]);
    timeline.highlightLane(parameters.get("lane"), parameters.get("level") ?? "structural");
    if (history.state?.returnTo) focusAndScroll(document.getElementById(history.state.returnTo));
  },

  setCurrent(link) {
    this.current?.removeAttribute("aria-current");
    this.current = link;
    setTabStop(link ?? this.links[0], this.links);
    if (!link) return;
    link.setAttribute("aria-current", "true");
    const list = query("#songs");
    const [linkBox, listBox] = [link, list].map((element) => element.getBoundingClientRect());
    list.scrollTop += Math.min(linkBox.top - listBox.top, Math.max(linkBox.bottom - listBox.bottom, 0));
  },

  // A song matches if its name contains every word of the search, in any order.
  applySearch() {
    const words = normalizeText(query("#search").value).split(/\s+/).filter(Boolean);
    for (const link of this.links) {
      const name = normalizeText(this.getName(link));
      link.hidden = !words.every((word) => name.includes(word));
    }
    const matches = this.listMatches();
    setTabStop(matches.includes(this.current) ? this.current : matches[0], this.links);
    query("#match-count").textContent = words.length ? `${matches.length} of ${this.links.length} songs` : "";
  },

  applyOrder() {
    const getScore = (link) => Number(link.dataset.score ?? Number.MAX_VALUE);
    const isWorstFirst = query("#order").value === "worst";
    query("#songs").append(...(isWorstFirst ? this.links.toSorted((a, b) => getScore(a) - getScore(b)) : this.links));
    query("#songs").scrollTop = 0;
  },
};

// Each song's script calls this, with HTML that was escaped when the report was written.
function showSong(key, html) {
  if (songs.current && songs.getKey(songs.current) === key) songs.render(key, html);
}
