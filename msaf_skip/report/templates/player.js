// Playback of a song, a section or a boundary. Native audio controls would consume the shortcut keys.

const BOUNDARY_CONTEXT_SECONDS = 3;
const TICK_MS = 15;
// After a seek, currentTime may be this much before the requested time.
const SEEK_TOLERANCE_SECONDS = 0.002;
const PARTIAL_CONTENT = 206;

// Seeking needs range requests. From a server without them, such as Python's, download the whole file.
async function getSeekableUrl(url, signal) {
  if (location.protocol === "file:") return url;
  const response = await fetch(url, { headers: { Range: "bytes=0-0" }, signal });
  return response.status === PARTIAL_CONTENT ? url : URL.createObjectURL(await response.blob());
}

const player = {
  audio: null,
  abortController: null,
  lane: null, // the lane whose boundaries trigger the beep and are stepped through
  stopTime: Infinity,
  lastBoundary: null, // the time of the boundary that was played last; any other seek resets it
  previousTime: 0,
  intervalId: 0,
  audioContext: null,
  settings: { volume: 1, playbackRate: 1 },

  attach() {
    const audio = (this.audio = query("audio", article));
    this.lane = query(".featured", article);
    this.previousTime = 0;
    this.stopTime = Infinity;
    this.lastBoundary = null;
    if (!audio) return;
    for (const [name, value] of Object.entries(this.settings)) query(`[data-setting=${name}]`).value = value;
    const { signal } = (this.abortController = new AbortController());
    const addListener = (type, listener) => audio.addEventListener(type, listener, { signal });
    addListener("play", () => this.renderPlaybackState());
    addListener("pause", () => this.renderPlaybackState());
    addListener("error", () => this.handleError());
    getSeekableUrl(audio.dataset.src, signal).then(
      (url) => this.loadSource(audio, url),
      () => signal.aborted || this.handleError(),
    );
  },

  loadSource(audio, url) {
    // A section may have been clicked during the download.
    const { paused, currentTime } = audio;
    audio.src = url;
    Object.assign(audio, this.settings, { currentTime });
    if (!paused) this.resume();
  },

  handleError() {
    this.audio.pause();
    query(".audio-error").hidden = false;
  },

  stop() {
    clearInterval(this.intervalId);
    this.abortController?.abort();
    if (!this.audio) return;
    this.audio.pause();
    URL.revokeObjectURL(this.audio.src);
    this.audio = null;
  },

  renderPlaybackState() {
    const { paused } = this.audio;
    query("[data-action=toggle]").textContent = paused ? "Play" : "Pause";
    clearInterval(this.intervalId);
    if (!paused) this.intervalId = setInterval(() => this.handleTick(), TICK_MS);
    this.audioContext ??= new AudioContext();
  },

  applySetting(name, value) {
    this.audio[name] = this.settings[name] = Number(value);
  },

  getTime() {
    return this.audio?.currentTime ?? 0;
  },

  seek(time) {
    this.audio.currentTime = clamp(time, 0, timeline.duration);
    this.previousTime = time + SEEK_TOLERANCE_SECONDS;
    this.stopTime = Infinity;
    this.lastBoundary = null;
    this.renderPosition();
  },

  resume() {
    this.audio.play().catch(() => {}); // rejects if pause() is called before playback starts
  },

  playInterval(start, end = Infinity) {
    if (!this.audio) return;
    this.seek(start);
    this.stopTime = end;
    this.resume();
  },

  togglePlayback() {
    if (!this.audio?.paused) return this.audio?.pause();
    if (this.audio.ended || this.getTime() >= timeline.duration - SEEK_TOLERANCE_SECONDS) return this.playInterval(0);
    if (this.stopTime === Infinity) this.lastBoundary = null;
    this.resume();
  },

  listBoundaries() {
    return queryAll("[data-start]", this.lane).slice(1).map(getStart);
  },

  playBoundary(time) {
    if (time === undefined) return;
    this.playInterval(time - BOUNDARY_CONTEXT_SECONDS, time + BOUNDARY_CONTEXT_SECONDS);
    this.lastBoundary = time;
    editor.selectBoundary(time, BOUNDARY_CONTEXT_SECONDS);
    if (!timeline.isVisible(time)) timeline.scrollToTime(time);
  },

  playNextBoundary() {
    if (!this.audio) return;
    const times = this.listBoundaries();
    const after = this.lastBoundary ?? this.getTime() - SEEK_TOLERANCE_SECONDS;
    this.playBoundary(times.find((time) => time > after) ?? times[0]);
  },

  playPreviousBoundary() {
    if (!this.audio) return;
    const times = this.listBoundaries();
    const before = this.lastBoundary ?? this.getTime() + SEEK_TOLERANCE_SECONDS;
    this.playBoundary(times.findLast((time) => time < before) ?? times[0]);
  },

  handleTick() {
    if (this.audio.seeking) return;
    const now = this.getTime() + SEEK_TOLERANCE_SECONDS;
    if (now >= this.stopTime) return this.finishInterval();
    const hasCrossedBoundary = this.listBoundaries().some((time) => this.previousTime < time && time <= now);
    if (hasCrossedBoundary && query("#beeps").checked) this.playBeep();
    // Scroll when the playhead leaves the viewport, but not if the user scrolled away from it.
    const hasLeftViewport = timeline.isVisible(this.previousTime) && !timeline.isVisible(now);
    if (hasLeftViewport && editor.dragTime === null) timeline.scrollToTime(now);
    this.previousTime = now;
    this.renderPosition();
  },

  // Seek to the interval's exact end. After an overshoot, the boundary there would not be the next one.
  finishInterval() {
    const { lastBoundary } = this;
    this.audio.pause();
    this.seek(this.stopTime);
    this.lastBoundary = lastBoundary;
  },

  playBeep() {
    const { audioContext } = this;
    const oscillator = new OscillatorNode(audioContext, { frequency: 1760 });
    const envelope = new GainNode(audioContext);
    envelope.gain.setValueAtTime(0.35 * this.audio.volume, audioContext.currentTime);
    envelope.gain.setTargetAtTime(0, audioContext.currentTime, 0.03);
    oscillator.connect(envelope).connect(audioContext.destination);
    oscillator.start();
    oscillator.stop(audioContext.currentTime + 0.2);
  },

  renderPosition() {
    const now = this.getTime() + SEEK_TOLERANCE_SECONDS;
    query("#position").value = now;
    query("#elapsed").textContent = formatTime(now);
    timeline.renderPlayhead(now);
  },
};
