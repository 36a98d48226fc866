// The report's data, and the helpers of every section. Users' text enters the page only as text nodes.
const getElement = (id) => document.getElementById(id);
const report = JSON.parse(getElement("data").textContent);
const { classNames, records, hasLabels, threshold } = report;

const formatNumber = new Intl.NumberFormat("en").format;
const formatPercent = (fraction, digits = 1) => (fraction == null ? "–" : `${(100 * fraction).toFixed(digits)}%`);
const formatImageCount = (count) => `${formatNumber(count)} ${count === 1 ? "image" : "images"}`;
const sumValues = (values) => values.reduce((total, value) => total + value, 0);
const compareText = new Intl.Collator(undefined, { numeric: true }).compare;

function updateElement(element, attributes = {}, ...children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (key === "style") for (const property of Object.entries(value)) element.style.setProperty(...property);
    else if (value != null) element.setAttribute(key, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}
const createHtml = (tag, ...content) => updateElement(document.createElement(tag), ...content);
const createSvg = (tag, ...content) => updateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), ...content);
const createButton = (attributes, ...children) => createHtml("button", { type: "button", ...attributes }, ...children);
const createTruncated = (text, className = "", tag = "span") => createHtml(tag, { class: `truncate ${className}`, title: text }, text);
const createOption = (value, text) => createHtml("option", { value }, text.length > 80 ? `${text.slice(0, 79)}…` : text);
const createMeter = (fraction) => createHtml("div", { class: "meter", style: { width: formatPercent(fraction) } });

// A cell counts the images with one label, prediction and rejection. Those fields are named as in a record, so one
// predicate both counts all images through the cells and filters the records. An "item" is a cell or a record.
const cells = report.cells.map(([label, prediction, isRejected, count]) => ({ label, prediction, isRejected, count }));
for (const record of records) [record.prediction, record.confidence] = record.top[0];
const countImages = (predicate) => sumValues(cells.filter(predicate).map((cell) => cell.count));

const isKnown = (item) => item.label >= 0 && item.label < report.numClasses;
const isOther = (item) => item.label >= report.numClasses;
const getClass = (item) => (hasLabels ? item.label : item.prediction);

function getOutcome(item) {
  if (isOther(item)) return item.isRejected ? "detected" : threshold ? "missed" : "unscored";
  if (isKnown(item) && item.label !== item.prediction) return "wrong";
  return item.isRejected ? "rejected" : isKnown(item) ? "correct" : "unscored";
}
const isMistake = (item) => ["wrong", "missed"].includes(getOutcome(item));

const compareConfidence = (a, b) => b.confidence - a.confidence || (b.labelOdds ?? 0) - (a.labelOdds ?? 0) || a.index - b.index;
const compareRawScore = (a, b) => b.rawScore - a.rawScore || a.index - b.index;
const getPriority = (item) => (isMistake(item) ? 0 : item.isRejected ? 1 : 2);
const comparePriority = (a, b) => getPriority(a) - getPriority(b) || (getPriority(a) === 1 ? compareRawScore : compareConfidence)(a, b);

const sortClasses = (indices) => [...new Set(indices)].sort((a, b) => compareText(classNames[a], classNames[b]));
