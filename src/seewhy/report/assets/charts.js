// The charts and the slider. X coordinates are fractions of the width, so that text keeps its size at any width.
const formatX = (fraction) => formatPercent(fraction, 2);
const createChart = (height, label, ...shapes) => createSvg("svg", { class: "chart", height, role: "img", "aria-label": label }, ...shapes);
const createText = (x, y, text, anchor = "start", className = null) => createSvg("text", { x: formatX(x), y, "text-anchor": anchor, class: className }, text);
const createLine = (className, x1, y1, x2, y2) => createSvg("line", { class: className, x1: formatX(x1), y1, x2: formatX(x2), y2 });

// Returns the bars of `counts`, the tallest being `maxHeight`, and the baseline that they stand on.
function createHistogram(counts, baseline, maxHeight, className) {
  const maxCount = Math.max(...counts, 1);
  const bars = counts.map((count, i) => {
    const height = count && Math.max((maxHeight * count) / maxCount, 2);
    const bounds = { x: formatX((i + 0.08) / counts.length), width: formatX(0.84 / counts.length), y: baseline - height, height };
    return createSvg("rect", { class: className, rx: 1.5, ...bounds }, createSvg("title", {}, formatImageCount(count)));
  });
  return [...bars, createLine("grid", 0, baseline, 1, baseline)];
}

function createRateMetric([name, count, total]) {
  const values = [createHtml("b", {}, formatPercent(count / total)), createHtml("span", {}, `${formatNumber(count)} of ${formatNumber(total)}`)];
  return createHtml("div", {}, createHtml("dt", {}, name), createHtml("dd", {}, values));
}

function setUpSlider() {
  const [slider, { histograms, stops }] = [getElement("rate"), threshold];
  const modelStop = stops.find(({ rate }) => rate === threshold.rate);
  const [known, other, correct] = [isKnown, (cell) => !isKnown(cell), (cell) => cell.label === cell.prediction].map(countImages);
  const reference = ["Images that set the threshold", histograms.reference, "known"];
  const series = [
    known ? ["Images of known classes", histograms.known, "known"] : reference,
    other ? [hasLabels ? "Images of other classes" : "These images", histograms.other, "other"] : reference,
  ].flatMap(([title, counts, className], row) => [
    ...createHistogram(counts, 125 * (row + 1), 92, className),
    createText(0, 125 * row + 20, `${title} (${formatNumber(sumValues(counts))})`, "start", "title"),
  ]);
  const rejectedArea = createSvg("rect", { class: "rejected", y: 0, height: 250 });
  const [modelLine, cutoffLine] = ["guide", "cutoff"].map((className) => createLine(className, modelStop.x, 0, modelStop.x, 250));
  const axisLabels = [createText(0, 268, "← more familiar"), createText(1, 268, "less familiar →", "end")];
  getElement("score-chart").append(createChart(272, "Histograms of the unknown scores", rejectedArea, modelLine, cutoffLine, series, axisLabels));
  const countRejected = (stop) => stop.correct + stop.wrong + stop.other;

  function renderStop() {
    const stop = stops[slider.value];
    const rate = `${Number((100 * stop.rate).toFixed(4))}%`;
    updateElement(rejectedArea, { x: formatX(stop.x), width: formatX(1 - stop.x) });
    updateElement(cutoffLine, { x1: formatX(stop.x), x2: formatX(stop.x) });
    getElement("rate-value").textContent = stop === modelStop ? `${rate} (the model's own)` : rate;
    slider.ariaValueText = rate;
    const metrics = hasLabels
      ? [
          ["Known rejected", stop.correct + stop.wrong, known],
          ["Unknown rejected", stop.other, other],
          ["Correct when accepted", correct - stop.correct, known + other - countRejected(stop)],
        ]
      : [["Called unknown", stop.other, other], ["Labeled", other - stop.other, other]];
    getElement("rate-metrics").replaceChildren(...metrics.filter(([, , total]) => total > 0).map(createRateMetric));

    const count = Math.abs(countRejected(stop) - countRejected(modelStop));
    const title = `At ${rate}, these would ${stop.cutoff < modelStop.cutoff ? "be called unknown" : "get a label"}`;
    const isChanged = (record) => record.rawScore > stop.cutoff !== record.rawScore > modelStop.cutoff;
    Object.assign(getElement("rate-changes"), {
      disabled: !count,
      textContent: count ? `See the ${formatImageCount(count)} that would change` : "No prediction changes",
      onclick: () => openSubset(title, isChanged, { count, compare: compareRawScore }),
    });
    getElement("rate-command").textContent = `seewhy calibrate MODEL DATA -o NEW --method ${threshold.method} --reject-rate ${stop.rate}`;
  }
  Object.assign(slider, { max: stops.length - 1, value: stops.indexOf(modelStop), oninput: renderStop });
  renderStop();
}

function renderConfidenceCharts() {
  const [top, baseline, barHeight] = [34, 184, 138];
  function appendChart(id, title, label, ...shapes) {
    const ticks = [0, 0.25, 0.5, 0.75, 1].map((x) => createText(x, baseline + 17, formatPercent(x, 0), x === 0 ? "start" : x === 1 ? "end" : "middle"));
    const axisLabel = createText(0.5, baseline + 34, "confidence", "middle");
    getElement(id)?.append(createChart(222, label, createText(0, 12, title, "start", "title"), ...shapes, ticks, axisLabel));
  }
  const counts = report.confidenceBins.map((bin) => bin.count);
  const getLabelY = (count) => baseline - 5 - (barHeight * count) / Math.max(...counts);
  const barLabels = counts.map((count, i) => count > 0 && createText((i + 0.5) / counts.length, getLabelY(count), formatNumber(count), "middle"));
  const histogram = createHistogram(counts, baseline, barHeight, "known");
  appendChart("confidence-chart", "Images", `Images by tenths of confidence: ${counts.join(", ")}`, histogram, barLabels);

  const getY = (fraction) => baseline - (baseline - top) * fraction;
  const grid = [0, 0.5, 1].flatMap((y) => [createLine("grid", 0, getY(y), 1, getY(y)), y > 0 && createText(0, getY(y) + 14, formatPercent(y, 0))]);
  const bins = report.confidenceBins.filter((bin) => bin.count);
  const formatBin = (bin) => `${formatPercent(bin.confidence, 0)} confident and ${formatPercent(bin.accuracy, 0)} correct on ${formatImageCount(bin.count)}`;
  const points = bins.flatMap((bin) => [
    createLine("whisker", bin.confidence, getY(bin.interval[0]), bin.confidence, getY(bin.interval[1])),
    createSvg("circle", { class: "known", cx: formatX(bin.confidence), cy: getY(bin.accuracy), r: 4.5 }, createSvg("title", {}, formatBin(bin))),
  ]);
  appendChart("reliability-chart", "Accuracy, with 95% intervals", bins.map(formatBin).join("; "), grid, createLine("guide", 0, baseline, 1, top), points);
}

if (getElement("rate")) setUpSlider();
if (getElement("confidence")) renderConfidenceCharts();
