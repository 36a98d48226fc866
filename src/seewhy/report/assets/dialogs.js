// The two dialogs: a subset of the images, and the viewer of one image.
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.onclick = ({ target, clientX: x, clientY: y }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    if (target === dialog && (x < left || x > right || y < top || y > bottom)) dialog.close();
  };
}

function openSubset(title, predicate, { count = countImages(predicate), compare = comparePriority } = {}) {
  getElement("subset-title").textContent = `${title} (${formatNumber(count)})`;
  showCards("subset-list", records.filter(predicate).sort(compare), { count });
  getElement("subset").showModal();
  getElement("subset").scrollTop = 0;
}

const formatOdds = (odds) => (odds >= 1e6 ? "over a million" : formatNumber(Number(odds.toPrecision(2))));

function createProperties(record) {
  const { unknownScore, labelOdds, original } = record;
  const topClasses = record.top.flatMap(([index, probability]) => [
    createHtml("div", { class: "top-class" }, createHtml("bdi", {}, classNames[index]), createHtml("span", {}, formatPercent(probability))),
    createMeter(probability),
  ]);
  const outcome = OUTCOME_ICONS[getOutcome(record)];
  const properties = [
    ["Prediction", record.isRejected ? createHtml("i", {}, "unknown") : createHtml("b", {}, classNames[record.prediction])],
    hasLabels && ["Label", classNames[record.label] + (isOther(record) ? " (not a class of the model)" : "")],
    hasLabels && outcome && ["Outcome", outcome.join(" ")],
    ["Best guesses", topClasses],
    threshold && ["Unknown score", `${unknownScore.toFixed(2)}: ${formatPercent(unknownScore, 0)} of known images look more familiar`],
    labelOdds && ["Suspect label", `${classNames[record.suggestedLabel]} is ${formatOdds(labelOdds)} times more probable`],
    record.isDuplicate && ["Duplicate", `of ${original?.name ?? "a training image"}`],
    ["Size", record.size.join(" × ")],
  ];
  return properties.filter(Boolean).flatMap(([name, value]) => [createHtml("dt", {}, name), createHtml("dd", {}, value)]);
}

function openViewer(list, index) {
  const [record, viewer] = [list[index], getElement("viewer")];
  const createFigure = (image, caption) => createHtml("figure", {}, createFrame(image), createHtml("figcaption", {}, caption));
  getElement("viewer-title").textContent = record.name;
  getElement("viewer-body").replaceChildren(
    createFigure(record, `${formatNumber(index + 1)} of ${formatNumber(list.length)}`),
    ...(record.original ? [createFigure(record.original, `In training as ${record.original.label}`)] : []),
    createHtml("dl", { class: "properties" }, createProperties(record)),
  );
  const moveBy = (offset) => openViewer(list, (index + offset + list.length) % list.length);
  getElement("previous").onclick = () => moveBy(-1);
  getElement("next").onclick = () => moveBy(1);
  viewer.onkeydown = ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") moveBy(key === "ArrowLeft" ? -1 : 1);
  };
  if (!viewer.open) viewer.showModal();
}
