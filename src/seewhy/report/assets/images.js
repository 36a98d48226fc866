// Images with their overlays, cards, and paginated lists of cards.
const MAP_SIZE = 84;
const OUTCOME_ICONS = {
  correct: ["✓", "Correct"],
  detected: ["✓", "Correctly called unknown"],
  wrong: ["✕", "Wrong"],
  missed: ["✕", "Should be unknown"],
  rejected: ["?", "Called unknown"],
};

// The map is upsampled before the palette is applied. Otherwise its edges would blend two distant colors.
function createMapCanvas({ map, mapWidth }) {
  const values = atob(map);
  const source = createHtml("canvas", { width: mapWidth, height: values.length / mapWidth });
  const sourceData = new ImageData(source.width, source.height);
  for (let i = 0; i < values.length; i++) sourceData.data.set([values.charCodeAt(i), 0, 0, 255], 4 * i);
  source.getContext("2d", { willReadFrequently: true }).putImageData(sourceData, 0, 0);

  const canvas = createHtml("canvas", { width: MAP_SIZE, height: MAP_SIZE });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.drawImage(source, 0, 0, MAP_SIZE, MAP_SIZE);
  const image = context.getImageData(0, 0, MAP_SIZE, MAP_SIZE);
  for (let i = 0; i < image.data.length; i += 4) {
    const offset = 4 * image.data[i];
    for (let channel = 0; channel < 4; channel++) image.data[i + channel] = report.palette[offset + channel];
  }
  context.putImageData(image, 0, 0);
  return canvas;
}

// `image` is a record, or the original of a duplicate.
function createFrame(image) {
  if (!image.webp) return createHtml("span", { class: "frame" }, "The image was left out.");
  const [width, height] = image.size;
  const boxes = (image.boxes ?? []).map(([x0, y0, x1, y1]) => {
    const bounds = { left: x0 / width, top: y0 / height, width: (x1 - x0) / width, height: (y1 - y0) / height };
    const style = Object.fromEntries(Object.entries(bounds).map(([key, fraction]) => [key, formatPercent(fraction, 2)]));
    return createHtml("span", { class: "box", style });
  });
  const layers = [createHtml("img", { src: `data:image/webp;base64,${image.webp}`, alt: "" }), image.map && createMapCanvas(image), ...boxes];
  return createHtml("span", { class: "frame" }, createHtml("span", { class: "layers", style: { "--aspect": width / height } }, layers));
}

function createCaption(image, ...lines) {
  const fileName = createHtml("span", { class: "truncate muted", title: image.name }, image.name.split("/").pop());
  return createHtml("span", { class: "caption" }, lines, fileName);
}

function createDefaultCard(record) {
  const [outcome, bestGuess] = [getOutcome(record), classNames[record.prediction]];
  const [symbol, title] = OUTCOME_ICONS[outcome] ?? [];
  const icon = symbol && createHtml("span", { class: `outcome ${outcome}`, role: "img", "aria-label": title, title }, symbol);
  const prediction = record.isRejected ? createHtml("b", {}, createHtml("i", {}, "unknown")) : createTruncated(bestGuess, "", "b");
  const lines = [
    createHtml("span", { class: "line" }, icon, prediction),
    record.isRejected ? createTruncated(`best guess: ${bestGuess}`) : null,
    hasLabels && createTruncated(`label: ${classNames[record.label]}`),
  ];
  const badge = !record.isRejected && createHtml("span", { class: "badge" }, formatPercent(record.confidence, 0));
  return [createFrame(record), badge, createCaption(record, ...lines)];
}

function createNameOnlyCard(record) {
  const label = hasLabels ? `label: ${classNames[record.label]}, ` : "";
  const prediction = `${record.isRejected ? "unknown, best guess" : "prediction"}: ${classNames[record.prediction]}`;
  return [createTruncated(record.name), createTruncated(`${label}${prediction} ${formatPercent(record.confidence, 0)}`, "muted")];
}

function formatListStatus(shownCount, listedCount, count) {
  if (shownCount === count) return count ? "" : "No image matches.";
  const phrases = [`${formatNumber(shownCount)} shown`];
  if (listedCount > shownCount) phrases.push(`${formatNumber(listedCount - shownCount)} listed by name only`);
  if (count > listedCount) phrases.push(`${formatNumber(count - listedCount)} left out`);
  return `${formatImageCount(count)}: ${phrases.join(", ")}, to keep the file small.`;
}

// Fills the element `id` with cards, a page at a time. `count` includes the matching images that have no record.
function showCards(id, matches, { count = matches.length, firstPageSize = 30, createCard = createDefaultCard, asPairs = false } = {}) {
  const shown = matches.filter((record) => record.webp);
  const ordered = [...shown, ...matches.filter((record) => !record.webp)];
  const grid = createHtml("div", { class: asPairs ? "cards pairs" : "cards" });
  const moreButton = createButton({ class: "more", onclick: () => appendPage(30)?.focus() });
  function appendPage(pageSize) {
    const start = grid.children.length;
    ordered.slice(start, start + pageSize).forEach((record, offset) => {
      const className = !record.webp ? "name-only" : asPairs ? "pair" : "";
      const onclick = () => openViewer(ordered, start + offset);
      grid.append(createButton({ class: `card ${className}`, onclick }, (record.webp ? createCard : createNameOnlyCard)(record)));
    });
    moreButton.hidden = grid.children.length === ordered.length;
    moreButton.textContent = `Show more (${formatNumber(ordered.length - grid.children.length)} to go)`;
    return grid.children[start];
  }
  appendPage(firstPageSize);
  const status = createHtml("p", { class: "status", role: "status" }, formatListStatus(shown.length, matches.length, count));
  getElement(id).replaceChildren(status, grid, moreButton);
}

for (const input of document.querySelectorAll("[data-overlay]")) {
  const { overlay } = input.dataset;
  input.checked = document.body.classList.contains(`show-${overlay}`);
  input.onchange = () => {
    document.body.classList.toggle(`show-${overlay}`, input.checked);
    for (const other of document.querySelectorAll(`[data-overlay=${overlay}]`)) other.checked = input.checked;
  };
}
