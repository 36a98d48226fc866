// The confusion matrix. With many classes it shows the most confused ones, or those around a selected class.
const [MAX_FULL_MATRIX_SIZE, PARTIAL_MATRIX_SIZE] = [30, 16];
const [UNKNOWN, OMITTED] = [-1, -2]; // the columns that are not classes

function setUpMatrix() {
  const [table, classSelect, bestGuessSwitch] = ["matrix", "matrix-class", "matrix-guesses"].map(getElement);
  const usedClasses = sortClasses(cells.flatMap((cell) => [cell.label, cell.prediction]));
  const cellsByLabel = new Map(usedClasses.map((index) => [index, []]));
  for (const cell of cells) cellsByLabel.get(cell.label).push(cell);
  const getOutput = (item) => (item.isRejected && !bestGuessSwitch?.checked ? UNKNOWN : item.prediction);
  const getOutputName = (output) => (output === UNKNOWN ? "unknown" : output === OMITTED ? "any other class" : classNames[output]);
  const formatTitle = (label, output) => `Labeled ${classNames[label]}, predicted ${getOutputName(output)}`;

  // Returns the pairs of label and wrong class, the most frequent first.
  function findConfusions() {
    const confusions = new Map();
    for (const cell of cells.filter((cell) => ![UNKNOWN, cell.label].includes(getOutput(cell)))) {
      const key = `${cell.label} ${cell.prediction}`;
      confusions.set(key, { ...cell, count: cell.count + (confusions.get(key)?.count ?? 0) });
    }
    return [...confusions.values()].sort((a, b) => b.count - a.count || a.label - b.label);
  }

  function selectClasses(confusions) {
    if (usedClasses.length <= MAX_FULL_MATRIX_SIZE) return [...usedClasses].sort((a, b) => (a >= report.numClasses) - (b >= report.numClasses));
    const center = classSelect.value === "" ? [] : [Number(classSelect.value)];
    const pairs = confusions.map(({ label, prediction }) => [label, prediction]).filter((pair) => center.every((index) => pair.includes(index)));
    const selected = [...center, ...pairs.flat()];
    return [...new Set(selected.length ? selected : usedClasses)].slice(0, PARTIAL_MATRIX_SIZE);
  }

  function createCellButton(label, output, count, rowTotal, predicate) {
    const isCorrect = output === (label >= report.numClasses ? UNKNOWN : label);
    // Mistakes are rarer than correct predictions, so their scale starts more steeply. Middle tones are skipped,
    // because no text color is legible on them.
    const fraction = isCorrect ? count / rowTotal : Math.sqrt(count / rowTotal);
    const style = { "--saturation": formatPercent(fraction > 0.6 ? 0.55 + 0.45 * fraction : 0.12 + 0.6 * fraction) };
    const className = `${isCorrect ? "correct" : output === UNKNOWN ? "rejected" : "wrong"} ${fraction > 0.6 ? "saturated" : ""}`;
    const title = `${formatTitle(label, output)}: ${formatImageCount(count)}, ${formatPercent(count / rowTotal, 0)} of the row`;
    const onclick = () => openSubset(formatTitle(label, output), predicate);
    return createButton({ class: className, style, title, "aria-label": title, tabindex: -1, onclick }, formatNumber(count));
  }

  function renderTable(classes) {
    const labels = classes.filter((index) => cellsByLabel.get(index).length);
    const getColumn = (item) => (getOutput(item) === UNKNOWN || classes.includes(item.prediction) ? getOutput(item) : OMITTED);
    const usedColumns = new Set(labels.flatMap((label) => cellsByLabel.get(label).map(getColumn)));
    const columns = [...classes.filter((index) => index < report.numClasses), ...[OMITTED, UNKNOWN].filter((column) => usedColumns.has(column))];
    const rows = labels.map((label) => {
      const counts = columns.map((column) => sumValues(cellsByLabel.get(label).map((cell) => (getColumn(cell) === column ? cell.count : 0))));
      const row = columns.map((column, i) => {
        const predicate = (item) => item.label === label && getColumn(item) === column;
        return createHtml("td", {}, counts[i] ? createCellButton(label, column, counts[i], sumValues(counts), predicate) : createHtml("span"));
      });
      const name = createTruncated(classNames[label], label >= report.numClasses ? "special" : "");
      return createHtml("tr", {}, createHtml("th", { scope: "row" }, name), row);
    });
    const headings = columns.map((column) => createHtml("th", { scope: "col" }, createTruncated(getOutputName(column), column < 0 ? "special" : "")));
    table.className = columns.length <= 6 ? "large-cells" : columns.length <= 12 ? "medium-cells" : "";
    table.replaceChildren(createHtml("thead", {}, createHtml("tr", {}, createHtml("td", { class: "corner" }), headings)), createHtml("tbody", {}, rows));
    table.querySelector("button")?.setAttribute("tabindex", 0);

    const criterion = classSelect.value === "" ? "that are confused most" : "that the selected one is confused with";
    getElement("matrix-note").textContent = [
      classes.length < usedClasses.length && `Of ${formatNumber(usedClasses.length)} classes, these are ${formatNumber(classes.length)} ${criterion}.`,
      labels.some((label) => label >= report.numClasses) && "A row in italics is not a class of the model.",
      "Bold on blue is correct, and orange is wrong; a stronger color is more of the row.",
    ].filter(Boolean).join(" ");
  }

  function renderMatrix() {
    const confusions = findConfusions();
    renderTable(selectClasses(confusions));
    const items = confusions.slice(0, 12).map(({ label, prediction, count }) => {
      const onclick = () => openSubset(formatTitle(label, prediction), (item) => item.label === label && getOutput(item) === prediction);
      const pair = createHtml("span", {}, createTruncated(classNames[label]), createTruncated(`taken for ${classNames[prediction]}`, "muted small"));
      return createHtml("li", {}, createButton({ onclick }, pair, createHtml("b", {}, formatNumber(count))));
    });
    getElement("confusions").replaceChildren(...(items.length ? items : [createHtml("li", { class: "muted" }, "There are none.")]));
  }

  // The matrix is one tab stop. An arrow key moves the focus to the next cell that has images.
  table.onkeydown = (event) => {
    const [rowStep, columnStep] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
    if (rowStep === undefined) return;
    event.preventDefault();
    const getOffset = (button, tag, property) => button.closest(tag)[property] - event.target.closest(tag)[property];
    const [next] = [...table.querySelectorAll("button")]
      .map((button) => ({ button, dy: getOffset(button, "tr", "rowIndex"), dx: getOffset(button, "td", "cellIndex") }))
      .filter(({ dy, dx }) => (rowStep ? dy * rowStep > 0 : dy === 0 && dx * columnStep > 0))
      .sort((a, b) => Math.abs(a.dy) - Math.abs(b.dy) || Math.abs(a.dx) - Math.abs(b.dx));
    if (!next) return;
    [event.target.tabIndex, next.button.tabIndex] = [-1, 0];
    next.button.focus();
  };
  getElement("matrix-picker").hidden = usedClasses.length <= MAX_FULL_MATRIX_SIZE;
  classSelect.append(createOption("", "the most frequent mistakes"), ...usedClasses.map((index) => createOption(index, classNames[index])));
  classSelect.onchange = renderMatrix;
  if (bestGuessSwitch) bestGuessSwitch.onchange = renderMatrix;
  renderMatrix();
}
if (getElement("matrix")) setUpMatrix();
