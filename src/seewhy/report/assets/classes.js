// The table of classes.
function createIntervalGraph(value, [low, high]) {
  const createSegment = (className, start, end) => createSvg("line", { class: className, x1: formatPercent(start), x2: formatPercent(end), y1: 6, y2: 6 });
  const label = `95% interval ${formatPercent(low)} to ${formatPercent(high)}`;
  const shapes = [createSegment("track", 0, 1), createSegment("interval", low, high), createSvg("circle", { cx: formatPercent(value), cy: 6, r: 4 })];
  return createSvg("svg", { class: "range", role: "img", "aria-label": label }, createSvg("title", {}, label), shapes);
}

function computeClassRows() {
  const rows = new Map(report.perClass.map((metrics) => [metrics.index, { ...metrics, total: 0, rejected: 0 }]));
  for (const cell of cells) {
    const index = getClass(cell);
    if (!rows.has(index)) rows.set(index, { index, total: 0, rejected: 0 });
    rows.get(index).total += cell.count;
    rows.get(index).rejected += cell.isRejected * cell.count;
  }
  return [...rows.values()].map((row) => ({ ...row, name: classNames[row.index], accepted: row.total - row.rejected }));
}

// A column has a title, the value that it sorts by, and a function that renders that value.
function createClassColumns(rows) {
  const createColumn = (title, getValue, format, className = "") => ({ title, getValue, className, render: (row) => format(getValue(row), row) });
  const formatRate = (fraction) => formatPercent(fraction);
  const createLink = (name, row) => createButton({ onclick: () => openSubset(name, (item) => getClass(item) === row.index) }, createTruncated(name));
  const createGraph = (value, row) => (value == null ? createTruncated("not a class of the model", "muted name") : createIntervalGraph(value, row.interval));
  const maxAccepted = rows.reduce((max, row) => Math.max(max, row.accepted), 1);
  const columns = hasLabels
    ? [
        createColumn("Images", (row) => row.total, formatNumber),
        createColumn("Accuracy", (row) => row.accuracy, formatRate),
        createColumn("", (row) => row.accuracy, createGraph, "graph wide-only"),
        createColumn("Precision", (row) => row.precision, formatRate, "wide-only"),
        createColumn("F1", (row) => row.f1, formatRate, "wide-only"),
        threshold && createColumn("Unknown", (row) => row.rejected / row.total, formatRate, "wide-only"),
        createColumn("Most often confused with", (row) => classNames[row.confusedWith], (name) => createTruncated(name ?? ""), "name wide-only"),
      ]
    : [
        createColumn("Labeled", (row) => row.accepted, formatNumber),
        createColumn("", (row) => row.accepted / maxAccepted, createMeter, "graph"),
        threshold && createColumn("Unknown, with this best guess", (row) => row.rejected, formatNumber, "wide-only"),
      ];
  return [createColumn("Class", (row) => row.name, createLink, "name"), ...columns.filter(Boolean)];
}

function setUpClasses() {
  const [rows, search, moreButton, body] = [computeClassRows(), getElement("class-search"), getElement("class-more"), createHtml("tbody")];
  const columns = createClassColumns(rows);
  let [sortColumn, direction] = hasLabels ? [columns[2], 1] : [columns[1], -1];
  let limit = rows.length <= 14 ? 14 : 10;

  function compareRows(first, second) {
    const [a, b] = [sortColumn.getValue(first), sortColumn.getValue(second)];
    if (a == null || b == null) return (a == null) - (b == null);
    return direction * (typeof a === "string" ? compareText(a, b) : a - b) || second.total - first.total;
  }
  const headings = columns.map((column) => {
    const onclick = () => {
      [sortColumn, direction] = [column, column === sortColumn ? -direction : 1];
      renderRows();
    };
    return createHtml("th", { class: column.className, scope: "col" }, column.title && createButton({ onclick }, column.title));
  });
  function renderRows() {
    const query = search.value.trim().toLowerCase();
    const matches = rows.filter((row) => row.name.toLowerCase().includes(query)).sort(compareRows);
    const createCells = (row) => columns.map((column, i) => createHtml(i ? "td" : "th", { class: column.className }, column.render(row)));
    body.replaceChildren(...matches.slice(0, limit).map((row) => createHtml("tr", {}, createCells(row))));
    headings.forEach((heading, i) => (heading.ariaSort = columns[i] !== sortColumn ? null : direction > 0 ? "ascending" : "descending"));
    moreButton.hidden = matches.length <= limit;
    moreButton.textContent = `Show more (${formatNumber(matches.length - limit)} to go)`;
  }
  moreButton.onclick = () => {
    limit += 100;
    renderRows();
  };
  search.oninput = renderRows;
  getElement("class-controls").hidden = rows.length <= 30;
  getElement("class-table").append(createHtml("thead", {}, createHtml("tr", {}, headings)), body);
  renderRows();
}
if (getElement("classes")) setUpClasses();
