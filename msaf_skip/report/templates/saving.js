// Export of the corrections as JAMS files in one ZIP archive, since a click may start only one download.

const ARCHIVE_NAME = "corrections";

function formatJams({ sections, duration, draft }) {
  const data = sections.map(({ start, label }, index) => ({
    time: start,
    duration: Number(((sections[index + 1]?.start ?? duration) - start).toFixed(6)),
    value: formatLabel(label, index),
    confidence: null,
  }));
  const annotation_metadata = {
    data_source: `corrected from a draft by ${draft}`,
    annotation_tools: query("meta[name=generator]").content,
  };
  const annotations = [{ namespace: "segment_open", annotation_metadata, time: 0, duration, data, sandbox: {} }];
  return JSON.stringify({ file_metadata: { duration, jams_version: "0.3.4" }, annotations, sandbox: {} }, null, 1);
}

function computeCrc32(bytes) {
  let crc = -1;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}

// `files` holds [name, text] pairs, stored uncompressed. The records follow PKWARE's APPNOTE, section 4.3.
function buildZip(files) {
  const encodeUint16 = (value) => Uint8Array.of(value, value >>> 8);
  const encodeUint32 = (value) => new Blob([encodeUint16(value), encodeUint16(value >>> 16)]);
  const [version, utf8Flag, storedMethod] = [20, 0x800, 0];
  // With MS-DOS (0) as the host system, Info-ZIP's unzip decodes names as code page 437 despite the flag.
  const madeByUnix = (3 << 8) | version;
  const regularFileMode = 0o100644 << 16;
  const now = new Date();
  const time = (now.getHours() << 11) | (now.getMinutes() << 5);
  const date = ((now.getFullYear() - 1980) << 9) | ((now.getMonth() + 1) << 5) | now.getDate();
  const [entries, directory] = [[], []];
  let offset = 0;
  for (const file of files) {
    const [name, body] = file.map((text) => new TextEncoder().encode(text));
    const headerFields = [
      ...[version, utf8Flag, storedMethod, time, date].map(encodeUint16),
      ...[computeCrc32(body), body.length, body.length].map(encodeUint32),
      ...[name.length, 0].map(encodeUint16),
    ];
    // The comment length, the disk number and the internal attributes are 0.
    const attributes = [new Uint8Array(6), encodeUint32(regularFileMode)];
    entries.push(new Blob([encodeUint32(0x04034b50), ...headerFields, name, body]));
    directory.push(encodeUint32(0x02014b50), encodeUint16(madeByUnix), ...headerFields);
    directory.push(...attributes, encodeUint32(offset), name);
    offset += entries.at(-1).size;
  }
  const counts = [0, 0, files.length, files.length].map(encodeUint16);
  const directoryExtent = [new Blob(directory).size, offset].map(encodeUint32);
  const end = [encodeUint32(0x06054b50), ...counts, ...directoryExtent, encodeUint16(0)];
  return new Blob([...entries, ...directory, ...end], { type: "application/zip" });
}

function saveCorrections() {
  const files = corrections
    .listCorrectedLinks()
    .map((link) => [`${ARCHIVE_NAME}/${link.dataset.file}.jams`, formatJams(corrections.get(songs.getKey(link)))]);
  createElement("a", { href: URL.createObjectURL(buildZip(files)), download: `${ARCHIVE_NAME}.zip` }).click();
  corrections.hasUnsavedFallback = false;
  query("#import-instructions").hidden = false;
  query("#import-instructions").scrollIntoView({ block: "nearest" });
}
